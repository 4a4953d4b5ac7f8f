"""Finding the MTP layer that was published with a model: in its own files, or beside them."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from outrider import stored
from outrider.architectures.drafters import mtp
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.file_names import files_in, mtp_files, plain_name
from outrider.models.location import Location
from outrider.models.model import Model

PREFIX = mtp.PREFIX
_FIRST_TENSOR = "mtp.fc.weight"
# The starts of the model_types that are always published with the layer, and only sometimes.
_ALWAYS, _SOMETIMES = "qwen3_5", "qwen3_next"


def has_mtp(checkpoint: Checkpoint) -> bool:
    if checkpoint.gguf and checkpoint.gguf.has_mtp_layer:
        return True
    with contextlib.suppress(OutriderError):  # a model that the user has loaded has no files
        return checkpoint.has_tensor(_FIRST_TENSOR)
    return False


def may_have_mtp(checkpoint: Checkpoint) -> bool:
    is_ours = str(checkpoint.config.get("model_type")).startswith((_ALWAYS, _SOMETIMES))
    return is_ours or bool(checkpoint.gguf and checkpoint.gguf.has_mtp_layer)


def is_published_with_mtp(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.config.get("model_type")).startswith(_ALWAYS)


def own_mtp(target: Checkpoint, cache: Path) -> Checkpoint | None:
    """Return the files that hold the target's layer. Nothing is downloaded yet."""
    if not may_have_mtp(target):
        return None
    if has_mtp(target):
        return target
    return _beside(target, cache) if target.gguf else None


def comes_with_mtp(target: Checkpoint, cache: Path) -> bool:
    """Tell without a download. If there is no header or index to read, trust the config."""
    if not may_have_mtp(target):
        return False
    if target.gguf or target.location.index or target.is_downloaded():
        return own_mtp(target, cache) is not None
    return bool(target.config.text_model().get("mtp_num_hidden_layers"))


def how_to_get_mtp(target: Checkpoint) -> str:
    ways = ["give the drafter mtp:NAME, with the hub name of Qwen's original"]
    if target.gguf:
        ways.append(f"put its layer beside it as mtp-{plain_name(target.short_name)}-Q8_0.gguf")
    return (
        f"{target.short_name} was saved without its MTP layer, which would make it faster. "
        f"To get it, {', or '.join(ways)}."
    )


def _beside(target: Checkpoint, cache: Path) -> Checkpoint | None:
    hub, folder = target.hub, target.location.folder
    own = {plain_name(name) for name in target.origins}

    def best(names: Iterable[str]) -> str | None:
        return next((name for name in mtp_files(names) if plain_name(name) in own), None)

    if hub is None:
        with contextlib.suppress(OSError):
            if name := best(os.listdir(folder)):
                return Checkpoint.find(Model(folder / name, cache_dir=cache), offline=True)
        return None
    name = best(files_in(folder))
    # An empty file records that the repository has none, so that later starts need not ask.
    lacking = stored.SNAPSHOTS.path(cache, f"{target.label}.no-mtp")
    if name is None and not lacking.exists() and hub.listing:
        name = best(hub.listing)
        if name is None:
            stored.SNAPSHOTS.write(lacking, b"")
    if name is None:
        return None
    model = Model(f"{hub.name}:{name}", cache_dir=cache)
    return Checkpoint.from_gguf(model, Location(folder, hub, [name]))
