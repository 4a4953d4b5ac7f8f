"""`outrider serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from outrider.cli import flags
from outrider.cli.terminal import Display
from outrider.errors import OutriderError, needs_extra, whole_number


def serve(
    model: flags.ModelName,
    *,
    host: Annotated[str, Option(help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any that is free.")] = 8000,
    name: Annotated[str | None, Option(help="The model's name in the API.")] = None,
    api_key: Annotated[
        str | None, Option(envvar="OUTRIDER_API_KEY", help="Require this bearer token.")
    ] = None,
    cors: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let this site's pages call. Repeatable.")
    ] = None,
    max_queue: Annotated[int, Option(help="Sequences that may wait; more get a 429.")] = 128,
    drain_seconds: Annotated[int, Option(help="How long answers may go on after SIGTERM.")] = 300,
    ray: flags.Ray = None,
    replicas: Annotated[int | None, Option(help="With --ray: how many engines.")] = None,
    drafters: flags.Drafters = "auto",
    memory_flags: flags.MemoryFlags,
    engine_flags: flags.EngineFlags,
) -> None:
    """Serve OpenAI's API, and a playground that shows the guessing."""
    with needs_extra("server", "Serving"):
        from outrider.server import process
        from outrider.server.app import Settings, make_app
    if api_key is not None and not (api_key.isascii() and api_key and api_key == api_key.strip()):
        raise OutriderError("The API key must be ASCII text, with no blanks around it.")
    names = [name] if name else [model, Path(model).name]
    most = engine_flags.max_sequences + whole_number("max_queue", max_queue, 0)
    settings = Settings(names, most, api_key, cors or ())
    whole_number("drain_seconds", drain_seconds, 1)
    flags.check_ray(ray, "replicas", replicas, memory_flags)
    with process.bound_socket(host, whole_number("port", port, 0, 65535)) as listener:
        engine_flags.check_template(model)
        if ray is not None:
            from outrider.cluster.serving import deployed

            with deployed(ray, engine_flags.recipe(model, drafters), replicas, settings) as front:
                return process.run(front, listener, drain_seconds)
        engine = engine_flags.engine(model, drafters)
        memory_flags.load(engine)
        Display(engine, show_guesses=False).introduce()
        try:
            process.run(make_app(engine, settings), listener, drain_seconds)
        finally:
            memory_flags.save(engine)
