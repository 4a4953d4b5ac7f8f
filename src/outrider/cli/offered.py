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
from outrider.engine.engine import Engine
from outrider.models.gguf import llama_library
from outrider.models.hub.short_names import shortened
from outrider.models.model import SHARE_OF_16_BITS, cache_folder
from outrider.models.ollama_store import OllamaModel
from outrider.runners.hardware.machine import usable_memory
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
    half, on_gpu = usable_memory() // 2, _gpu_memory(engine_flags)
    if not (engine_flags.kv_memory or on_gpu):  # a GPU's cache takes what is left there
        share = half // (len(sources) or MOST_ENGINES)
        engine_flags = dataclasses.replace(engine_flags, kv_memory=share)
    memory = weights_memory or int(_GPU_SHARE * on_gpu) or half

    def entry(source: str, names: list[str], ollama: OllamaModel | None) -> Entry:
        def load() -> Engine | EncoderModel:
            note(f"Loading {source}.")
            return engine_flags.loaded(source, drafters, asks=False)

        model, estimate = engine_flags.model(source), functools.partial(_size, engine_flags, source)
        return Entry(names, load, estimate, None, model, ollama, stays=bool(sources))

    def list_all() -> list[Entry]:
        stored = stored_models(cache_folder(engine_flags.cache_dir))
        found = [
            each for each in stored if each.download or each.ollama or os.path.exists(each.name)
        ]
        all_names = names_of([each.name for each in found], engine_flags)
        return [
            entry(each.name, _shortest_first(names, each.name), each.ollama)
            for each, names in zip(found, all_names, strict=True)
        ]

    if not sources:
        return Models(list_all(), memory, list_all, keep_alive)
    entries = [
        entry(source, names, Description(engine_flags.model(source), None).ollama)
        for source, names in zip(sources, names_of(sources, engine_flags, name), strict=True)
    ]
    return Models(entries, memory)


def names_of(
    sources: list[str], engine_flags: flags.EngineFlags, only_name: str | None = None
) -> list[list[str]]:
    """Each model answers to the name that it was given, and to its others that no model shares."""
    if only_name:  # from --name, which is for one model
        return [[only_name]]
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


def _size(engine_flags: flags.EngineFlags, source: str) -> int:
    """Estimate the bytes of a model's weights once it is loaded."""
    checkpoint = engine_flags.checkpoint(source)
    is_converted = not checkpoint.gguf and checkpoint.purpose == "completion"
    share = SHARE_OF_16_BITS[engine_flags.weights or "q8"] if is_converted else 1
    return int(share * checkpoint.weights_size())


def _gpu_memory(engine_flags: flags.EngineFlags) -> int:
    """Return the free bytes of the GPUs that llama.cpp would use."""
    if engine_flags.device == "cpu" or engine_flags.backend not in (None, "llama.cpp"):
        return 0
    return sum(map(llama_library.free_memory, llama_library.gpus_at_hand()))
