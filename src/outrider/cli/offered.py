"""The models that `serve` offers: those that were named, or else all on this machine."""

import dataclasses
import functools
import os
from collections import Counter
from pathlib import Path

from outrider.cli import flags
from outrider.cli.models.inventory import stored_models
from outrider.cli.terminal import note
from outrider.embedding.models import EncoderModel
from outrider.engine.active_drafters import listed
from outrider.engine.engine import Engine
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf import llama_library
from outrider.models.hub.short_names import shortened
from outrider.models.model import SHARE_OF_16_BITS, cache_folder
from outrider.models.ollama_store import OllamaModel
from outrider.runners.machine import usable_memory
from outrider.server.description import Description
from outrider.server.models import MOST_ENGINES, Entry, Models

_GPU_SHARE = 0.7  # of its free memory, for weights


def on_demand(
    sources: list[str],
    drafters: str,
    engine_flags: flags.EngineFlags,
    weights_memory: int | None,
    keep_alive: float,
    name: str | None = None,
) -> Models:
    """Half of the free memory is for weights, and the models share the other half for caches."""
    listed(drafters)
    half, on_gpu = usable_memory() // 2, _gpu_memory(engine_flags)
    own = engine_flags
    if not (own.kv_memory or on_gpu):  # a GPU's cache takes what is left there
        own = dataclasses.replace(own, kv_memory=half // (len(sources) or MOST_ENGINES))
    memory = weights_memory or int(_GPU_SHARE * on_gpu) or half

    def entry(source: str, names: list[str], ollama: OllamaModel | None) -> Entry:
        load = functools.partial(_load, own, source, drafters)
        estimate = functools.partial(_estimate, own, source)
        return Entry(names, load, estimate, None, own.model(source), ollama, stays=bool(sources))

    def list_all() -> list[Entry]:
        found = stored_models(cache_folder(own.cache_dir))
        found = [
            each for each in found if each.download or each.ollama or os.path.exists(each.name)
        ]
        names = names_of([each.name for each in found], own)
        return [
            entry(each.name, _shortest_first(own_names, each.name), each.ollama)
            for each, own_names in zip(found, names, strict=True)
        ]

    if not sources:
        return Models(list_all(), memory, list_all, keep_alive)
    named = zip(sources, [[name]] if name else names_of(sources, own), strict=True)
    entries = [entry(s, names, Description(own.model(s), None).ollama) for s, names in named]
    return Models(entries, memory)


def names_of(sources: list[str], engine_flags: flags.EngineFlags) -> list[list[str]]:
    """Each model answers to the name that it was given, and to its others that no model shares."""
    in_full = [engine_flags.model(source).name for source in sources]
    others = [{full, Path(full).name, shortened(full)} for full in in_full]
    owners = Counter(name for names in others for name in set(map(str.casefold, names)))
    return [
        [source, *sorted(name for name in names if owners[name.casefold()] == 1)]
        for source, names in zip(sources, others, strict=True)
    ]


def _shortest_first(names: list[str], full: str) -> list[str]:
    """A model is listed by its short name, or by a file's name without its folder."""
    first = Path(full).name if os.path.isabs(full) else shortened(full)
    return sorted(dict.fromkeys(names), key=lambda name: name != first)


def _load(own: flags.EngineFlags, source: str, drafters: str) -> Engine | EncoderModel:
    note(f"Loading {source}.")
    return own.loaded(source, drafters, asks=False)


def _estimate(own: flags.EngineFlags, source: str) -> int:
    checkpoint = Checkpoint.find(own.model(source), own.offline)
    is_converted = not checkpoint.gguf and checkpoint.purpose == "completion"
    share = SHARE_OF_16_BITS[own.weights or "q8"] if is_converted else 1
    return int(share * checkpoint.weights_size())


def _gpu_memory(own: flags.EngineFlags) -> int:
    """Return the free bytes of the GPUs that llama.cpp would use."""
    if own.device == "cpu" or own.backend not in (None, "llama.cpp"):
        return 0
    return sum(map(llama_library.free_memory, llama_library.gpus_at_hand()))
