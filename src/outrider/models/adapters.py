"""Finding a model's LoRA adapter, and the tensors that it changes."""

import os
from collections.abc import Iterator
from pathlib import Path

from outrider.architectures import Configured, architecture_of, text_config
from outrider.architectures.weight import Weight
from outrider.errors import OutriderError
from outrider.files.config import Config
from outrider.models.file_names import ADAPTER_CONFIG
from outrider.models.gguf.names import Naming
from outrider.models.hub.client import Repository
from outrider.models.weights import lora
from outrider.models.weights.lora import WEIGHTS_FILE, Adapter, Change, Rows


def adapter_in(folder: Path, hub: Repository | None, gguf_parts: list[str]) -> Adapter:
    """The arguments are what `locate` returns."""
    name = gguf_parts[0] if gguf_parts else WEIGHTS_FILE
    if hub and hub.has(name):
        hub.fetch([name])
    for needed in [name] if gguf_parts else [ADAPTER_CONFIG, name]:
        if not os.path.exists(folder / needed):
            raise OutriderError(
                f"{hub.name if hub else folder} has no {needed}. An adapter is PEFT's folder, "
                "with safetensors, or a GGUF file."
            )
    return Adapter(folder / name, bool(gguf_parts))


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
    architecture, changes, name = architecture_of(base), adapter.changes(), base.short_name
    attention = architecture.attention
    naming = Naming(architecture.GGUF, attention.layers, attention.head_size)

    def in_gguf(part: str, weight: Weight) -> Iterator[tuple[str, tuple[int, ...], Rows]]:
        yield naming.place(part)[0], weight.shape(part), naming.rows(part, 0, weight.parts[part])

    weights = architecture.weights()
    is_tied = architecture.head == architecture.embedding
    is_tied |= bool(text_config(base.config).get("tie_word_embeddings"))
    lora.check_untied(changes.values(), is_tied, name)
    found = lora.matched(
        changes, weights.values(), in_gguf if adapter.is_gguf else lora.in_peft, name
    )
    if adapter.is_gguf != base_is_gguf and any(".linear_attn." in part for part in found):
        raise OutriderError(  # GGUF orders those layers' heads in another way
            "This adapter changes recurrent layers, so it must be GGUF if the model is, and "
            "otherwise PEFT's."
        )
    return found
