"""The model families that the native backend runs, by the `model_type` of their config."""

import re

from outrider.architectures.gemma2 import Gemma2
from outrider.architectures.gemma3 import Gemma3
from outrider.architectures.gpt2 import Gpt2
from outrider.architectures.llama import Llama
from outrider.architectures.mistral import Mistral
from outrider.architectures.mixtral import Mixtral
from outrider.architectures.phi3 import Phi3
from outrider.architectures.protocol import Architecture
from outrider.architectures.qwen2 import Qwen2
from outrider.architectures.qwen3 import Qwen3
from outrider.architectures.qwen3_moe import Qwen3Moe
from outrider.architectures.smollm3 import SmolLm3
from outrider.errors import NotNative, OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf.settings import FAMILIES

ARCHITECTURES: dict[str, type[Architecture]] = {
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma3": Gemma3,
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLm3,
}
# Of those that GGUF stores under one name, it is read back as the first.
FAMILIES.update({name: kind.GGUF for name, kind in ARCHITECTURES.items()})


def architecture_of(checkpoint: Checkpoint, max_context: int | None = None) -> Architecture:
    classes = str(checkpoint.config.get("architectures", ""))
    if task := re.search(r"For(?!CausalLM|ConditionalGeneration)\w+", classes):
        raise OutriderError(
            f"{checkpoint.short_name} is made {task[0]}, so it is no causal language model."
        )
    family = str(checkpoint.config.get("model_type"))
    if family not in ARCHITECTURES:
        raise NotNative(
            f"{checkpoint.short_name} has the architecture {family!r}, which the native backend "
            "lacks."
        )
    if checkpoint.config.get("quantization_config"):
        raise NotNative(
            f"{checkpoint.short_name} is already quantised, in a form that is not ours."
        )
    return ARCHITECTURES[family](checkpoint.config, max_context)
