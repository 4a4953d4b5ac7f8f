"""Finding a model's LoRA adapter, and the tensors that it changes."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from outrider.architectures import Configured, architecture_of, text_config
from outrider.architectures.weight import Weight
from outrider.errors import OutriderError
from outrider.files.config import Config
from outrider.models.file_names import ADAPTER_CONFIG
from outrider.models.location import Location, locate
from outrider.models.model import PathName
from outrider.models.weights import lora
from outrider.models.weights.lora import Adapter, Change, Rows

_PEFT_WEIGHTS = "adapter_model.safetensors"


def find_adapter(source: PathName, cache: Path, offline: bool) -> Adapter:
    """Find it by its folder, its hub name, one of PEFT's files, or its GGUF file."""
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if not path.is_file():
        return adapter_in(locate(source, None, cache, offline))
    if path.suffix in (".safetensors", ".json"):
        return adapter_in(Location(path.parent))
    return Adapter(path, is_gguf=True)


def adapter_in(location: Location) -> Adapter:
    if location.gguf_parts:
        return Adapter(location.fetch(location.gguf_parts[:1])[0], is_gguf=True)
    for needed in (ADAPTER_CONFIG, _PEFT_WEIGHTS):
        if not location.first_of([needed]):
            raise OutriderError(
                f"{location.hub.name if location.hub else location.folder} has no {needed}. "
                "An adapter is PEFT's folder, with safetensors, or a GGUF file."
            )
    return Adapter(location.fetch([_PEFT_WEIGHTS])[0], is_gguf=False)


def base_of(folder: Path) -> str:
    """Return the name of the model that the adapter in this folder was made for."""
    base = Config.read(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise OutriderError(
            f"{folder} is an adapter that names no base model. Name that, and give this as adapter."
        )
    return base


def changed_tensors(
    adapter: Adapter, base: Configured, base_is_gguf: bool
) -> dict[str, tuple[Change, Rows]]:
    """Find each change's tensor among a model's weights, and refuse one that does not fit."""
    from outrider.models.gguf.names import Naming  # slow to import

    architecture, changes, name = architecture_of(base), adapter.changes(), base.short_name
    attention = architecture.attention
    naming = Naming(architecture.GGUF, attention.layers, attention.head_size)

    def places(part: str, weight: Weight) -> Iterator[tuple[str, tuple[int, ...], ArrayLike]]:
        """Yield each name that a tensor may have in the adapter, with its shape and rows there."""
        rows = weight.parts[part]
        if adapter.is_gguf:
            yield naming.place(part)[0], weight.shape(part), naming.rows(part, 0, rows)
            return
        yield lora.plain_name(part), weight.shape(part), range(rows)
        if (within := weight.slices.get(part)) and within.expert is None:
            yield lora.plain_name(within.fused), within.shape, within.rows

    is_tied = architecture.head == architecture.embedding
    is_tied |= bool(text_config(base.config).get("tie_word_embeddings"))
    lora.check_untied(changes.values(), is_tied, name)
    found, used = {}, set()
    for weight in architecture.weights().values():
        for part in weight.parts:
            for key, shape, rows in places(part, weight):
                if change := changes.get(key):
                    change.check(shape, name)
                    found[part] = change, np.asarray(rows, np.intp)
                    used.add(key)
    lora.check_all_used(changes, used, name)
    if adapter.is_gguf != base_is_gguf and any(".linear_attn." in part for part in found):
        raise OutriderError(  # GGUF orders those layers' heads in another way
            "This adapter changes recurrent layers, so it must be GGUF if the model is, and "
            "otherwise PEFT's."
        )
    return found
