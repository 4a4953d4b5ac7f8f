"""The model families that the native backend runs, by the `model_type` of their config."""

import re
from collections.abc import Callable

from outrider.backends.native.architectures.gpt2 import Gpt2
from outrider.backends.native.architectures.llama import Llama
from outrider.backends.native.architectures.protocol import Architecture
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.config import Config

ARCHITECTURES: dict[str, Callable[[Config], Architecture]] = {"gpt2": Gpt2, "llama": Llama}


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    family = str(checkpoint.config.get("model_type"))
    if family not in ARCHITECTURES:
        raise OutriderError(
            f"{checkpoint.short_name} has the architecture {family!r}, which is not supported. "
            f"Choose a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    classes = str(checkpoint.config.get("architectures", ""))
    if task := re.search(r"For(?!CausalLM)\w+", classes):
        raise OutriderError(
            f"{checkpoint.short_name} is made {task[0]}, so it is no causal language model."
        )
    if checkpoint.config.get("quantization_config"):
        raise OutriderError(
            f"{checkpoint.short_name} is already quantised. Name its bf16, f16 or f32 original."
        )
    return ARCHITECTURES[family](checkpoint.config)
