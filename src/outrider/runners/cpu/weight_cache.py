"""From a checkpoint to weights that the core can use: mapped from the cache, or converted first."""

import contextlib
import functools
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from outrider import stored
from outrider.architectures.weight import Weight, uniform
from outrider.errors import OutriderError, Unsupported, size_text
from outrider.models.checkpoint import Checkpoint
from outrider.models.last_use import note_use
from outrider.models.weights.tensors import check_shapes
from outrider.runners.cpu.fit import format_that_fits
from outrider.runners.cpu.weights import Layout, MappedWeights
from outrider.runners.runtime import Runtime

log = logging.getLogger("outrider")


def format_name(checkpoint: Checkpoint, format: str | None) -> str:
    """Without a format, a GGUF file keeps its own types, and any other checkpoint gets q8."""
    return format or ("gguf" if checkpoint.gguf else "q8")


def weights_path(checkpoint: Checkpoint, format: str, cache: Path) -> Path:
    return stored.WEIGHTS.path(cache, f"{checkpoint.label}.{checkpoint.prefix}{format}")


def cached_weights(
    checkpoint: Checkpoint,
    wanted: Mapping[str, Weight],
    format: str | None,
    cache: Path,
    runtime: Runtime,
) -> MappedWeights:
    layout = _layout(checkpoint, wanted, format)
    is_widened = checkpoint.gguf and not format and not runtime.has_room(layout.size)
    if is_widened and runtime.has_room(checkpoint.weights_size()):
        raise Unsupported(
            f"The native backend would widen {checkpoint.short_name} to "
            f"{size_text(layout.size)}, which is more than is free."
        )
    format = format_name(checkpoint, format)
    advice = functools.partial(format_that_fits, wanted, is_gguf=bool(checkpoint.gguf))
    runtime.check_room(checkpoint, layout.size, format, advice)
    stored.tidy(cache)
    note_use(cache, checkpoint)
    path = weights_path(checkpoint, format, cache)
    weights = MappedWeights.open(path, layout, checkpoint.version(), runtime.threads)
    if weights is None:
        from outrider.runners.cpu.conversion import convert  # slow to import, and seldom needed

        _remove_stale_formats(checkpoint, wanted, path)
        weights = convert(checkpoint, layout, path, runtime.threads)
        if checkpoint.has_changed():  # so the file may hold other weights than its stamp says
            path.unlink(missing_ok=True)
            raise OutriderError(
                f"The files of {checkpoint.short_name} changed while they were read. Try again."
            )
    runtime.add_weights(weights, layout.size)
    return weights


def _remove_stale_formats(checkpoint: Checkpoint, wanted: Mapping[str, Weight], path: Path) -> None:
    """Remove the model's stale files in other formats, which nothing else might ever replace."""
    for format in ("q8", "q5", "q4", "bf16", None):
        if (other := path.with_suffix(f".{format or 'gguf'}")) == path:
            continue
        with contextlib.suppress(OSError, OutriderError), other.open("rb") as file:
            stamp = _layout(checkpoint, wanted, format, quiet=True).stamp(checkpoint.version())
            file.seek(-len(stamp), os.SEEK_END)
            if file.read() != stamp:
                other.unlink()


def _layout(
    checkpoint: Checkpoint, weights: Mapping[str, Weight], format: str | None, quiet: bool = False
) -> Layout:
    adapted = checkpoint.adapted
    if (file := checkpoint.gguf) is None:
        return Layout(weights, uniform(format_name(checkpoint, format)))
    check_shapes(file, weights.values())
    if format:
        return Layout(weights, uniform(format), file.WEIGHTS_VERSION)
    converted: dict[str, set[str]] = {}  # GGUF's types, by the format that they get

    def format_of(weight: Weight, part: str) -> str:
        if part in adapted:  # with fewer bits, rounding would swamp the adapter's small changes
            return uniform("q8")(weight, part)
        if own := file.own_format(part):
            return own
        if weight.exact:
            return "bf16"
        nearest = file.nearest_format(part)
        converted.setdefault(nearest, set()).add(file.type_of(part).name)
        return nearest

    layout = Layout(weights, format_of, file.WEIGHTS_VERSION)
    if quiet:
        return layout
    for target in sorted(converted):
        types = " and ".join(sorted(converted[target]))
        log.warning(
            "%s has tensors in %s, which are converted to %s.", checkpoint.short_name, types, target
        )
    return layout
