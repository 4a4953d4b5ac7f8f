"""`outrider serve`."""

import dataclasses
import functools
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from outrider.cli import flags
from outrider.cli.terminal import Display, note
from outrider.engine.active_drafters import listed
from outrider.engine.engine import Engine
from outrider.errors import OutriderError, needs_extra, optional_number, whole_number
from outrider.models.checkpoint import Checkpoint
from outrider.models.hub.short_names import shortened
from outrider.models.model import SHARE_OF_16_BITS
from outrider.runners.machine import usable_memory

if TYPE_CHECKING:
    from outrider.server.models import Models


def serve(
    models: flags.ModelNames,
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
    ray: flags.Ray = None,
    replicas: Annotated[int | None, Option(help="With --ray: how many engines.")] = None,
    drafters: flags.Drafters = "auto",
    memory_flags: flags.MemoryFlags,
    engine_flags: flags.EngineFlags,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a playground that shows the guessing."""
    with needs_extra("server", "Serving"):
        from outrider.server import process
        from outrider.server.app import Settings, make_app
        from outrider.server.models import Models
    keys, engine_flags = _keys(api_key), engine_flags.keeping_system_prompts()
    model, *others = models = list(dict.fromkeys(models))
    if others and (name or ray or memory_flags.memory or memory_flags.observe):
        raise OutriderError("--name, --ray, --memory and --observe serve one model. Name only one.")
    most = engine_flags.max_sequences + whole_number("max_queue", max_queue, 0)
    whole_number("drain_seconds", drain_seconds, 1)
    optional_number("weights_memory", weights_memory, 1)
    flags.check_ray(ray, "replicas", replicas, memory_flags)
    names = [name] if name else _names(models, engine_flags)[0]
    with process.bound_socket(host, whole_number("port", port, 0, 65535)) as listener:
        is_open = not keys and process.is_loopback(listener)
        hosts = {each.lower() for each in (host, *(allow_host or ()))} if is_open else None
        settings = Settings(most, keys, cors or (), hosts)
        if others:
            app = make_app(_on_demand(models, drafters, engine_flags, weights_memory), settings)
            return process.run(app, listener, drain_seconds, app.state.give_up)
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
            app = make_app(Models.of(engine, names), settings)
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


def _on_demand(
    sources: list[str], drafters: str, engine_flags: flags.EngineFlags, weights_memory: int | None
) -> "Models":
    """Half of the free memory is for weights, and the models share the other half for caches."""
    from outrider.server.models import Entry, Models

    listed(drafters)
    half = usable_memory() // 2
    own = dataclasses.replace(
        engine_flags, kv_memory=engine_flags.kv_memory or half // len(sources)
    )

    def load(source: str) -> Engine:
        note(f"Loading {source}.")
        Display(engine := own.recipe(source, drafters)()).introduce()
        return engine

    def estimate(source: str) -> int:
        checkpoint = Checkpoint.find(own.model(source), own.offline)
        share = 1 if checkpoint.gguf else SHARE_OF_16_BITS[own.weights or "q8"]
        return int(share * checkpoint.weights_size())

    entries = [
        Entry(names, functools.partial(load, source), functools.partial(estimate, source))
        for source, names in zip(sources, _names(sources, own), strict=True)
    ]
    return Models(entries, weights_memory or half)


def _names(sources: list[str], engine_flags: flags.EngineFlags) -> list[list[str]]:
    """Each model answers to the name that it was given, and to its others that no model shares."""
    in_full = [engine_flags.model(source).name for source in sources]
    others = [{full, Path(full).name, shortened(full)} for full in in_full]
    owners = Counter(name for names in others for name in set(map(str.casefold, names)))
    return [
        [source, *sorted(name for name in names if owners[name.casefold()] == 1)]
        for source, names in zip(sources, others, strict=True)
    ]
