"""`outrider serve`."""

import os
from typing import Annotated

from typer import Argument, Option

from outrider.cli import flags
from outrider.cli.terminal import Display, note
from outrider.errors import OutriderError, needs_extra, optional_number, whole_number


def serve(
    models: Annotated[
        list[str] | None, Argument(metavar="[MODEL]...", help="By default, all that `list` shows.")
    ] = None,
    *,
    host: Annotated[str, Option(help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any that is free.")] = 8000,
    name: Annotated[str | None, Option(help="The model's name in the API.")] = None,
    api_key: Annotated[
        list[str] | None,
        Option(help="Require this key, or OUTRIDER_API_KEY. Repeatable, for several clients."),
    ] = None,
    cors: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let this site's pages call. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="With no key, also answer to this host name. Repeatable."),
    ] = None,
    max_queue: Annotated[int, Option(help="Sequences that may wait; more get a 429.")] = 128,
    drain_seconds: Annotated[int, Option(help="How long answers may go on after SIGTERM.")] = 300,
    weights_memory: Annotated[
        int | None, Option(help="Bytes for the weights of several models. By default, half.")
    ] = None,
    keep_alive: Annotated[
        str, Option(help="How long a model that was not named stays loaded while idle.")
    ] = "5m",
    ray: flags.Ray = None,
    replicas: Annotated[int | None, Option(help="With --ray: how many engines.")] = None,
    drafters: flags.Drafters = "auto",
    memory_flags: flags.MemoryFlags,
    engine_flags: flags.EngineFlags,
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a playground that shows the guessing."""
    with needs_extra("server", "Serving"):
        from outrider.cli.offered import names_of, on_demand
        from outrider.server import process
        from outrider.server.apis.ollama.answers import seconds_of
        from outrider.server.app import Settings, make_app
        from outrider.server.models import Models
    keys, engine_flags = _keys(api_key), engine_flags.keeping_system_prompts()
    models = list(dict.fromkeys(models or ()))
    if len(models) != 1 and (name or ray or memory_flags.memory or memory_flags.observe):
        raise OutriderError("--name, --ray, --memory and --observe serve one model. Name only one.")
    own = (engine_flags.adapter, engine_flags.tokenizer, engine_flags.chat_template)
    if not models and any((*own, engine_flags.revision)):
        raise OutriderError("--adapter, --tokenizer, --chat-template and --revision need a model.")
    try:
        idle_seconds = seconds_of(keep_alive)
    except ValueError as error:
        raise OutriderError(f"--keep-alive is {keep_alive!r}, but {error}.") from error
    most = engine_flags.max_sequences + whole_number("max_queue", max_queue, 0)
    whole_number("drain_seconds", drain_seconds, 1)
    optional_number("weights_memory", weights_memory, 1)
    flags.check_ray(ray, "replicas", replicas, memory_flags)
    with process.bound_socket(host, whole_number("port", port, 0, 65535)) as listener:
        is_open = not keys and process.is_loopback(listener)
        hosts = {each.lower() for each in (host, *(allow_host or ()))} if is_open else None
        settings = Settings(most, keys, cors or (), hosts)
        if len(models) != 1 or engine_flags.checkpoint(models[0]).purpose != "completion":
            if ray is not None:
                raise OutriderError("--ray serves only a model that writes text. Drop it.")
            offered = on_demand(models, drafters, engine_flags, weights_memory, idle_seconds, name)
            note(f"Offering {', '.join(entry.names[0] for entry in offered.entries) or 'nothing'}.")
            app = make_app(offered, settings)
            return process.run(app, listener, drain_seconds, app.state.give_up)
        model, names = models[0], names_of(models, engine_flags, name)[0]
        engine_flags.check_template(model)
        if ray is not None:
            from outrider.cluster.serving import deployed

            recipe = engine_flags.recipe(model, drafters)
            with deployed(ray, recipe, replicas, names, settings) as front:
                return process.run(front, listener, drain_seconds, front.give_up)
        engine = engine_flags.engine(model, drafters)
        memory_flags.load(engine)
        Display(engine).introduce()
        try:
            app = make_app(Models.of(engine, names, engine_flags.model(model)), settings)
            process.run(app, listener, drain_seconds, app.state.give_up)
        finally:
            memory_flags.save(engine)


def _keys(given: list[str] | None) -> list[str]:
    """The variable is read here, as Typer would split it at each blank into several short keys."""
    from_environment = os.environ.get("OUTRIDER_API_KEY")
    keys = given or ([from_environment] if from_environment else [])
    if not all(key and key.isascii() and key == key.strip() for key in keys):
        raise OutriderError("The API key must be ASCII text, with no blanks around it.")
    return keys
