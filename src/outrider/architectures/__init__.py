"""The model families that the native backend runs, by the `model_type` of their config."""

import re
from typing import Protocol

from outrider.architectures.gemma2 import Gemma2
from outrider.architectures.gemma3 import Gemma3
from outrider.architectures.gemma4 import Gemma4, Gemma4Unified
from outrider.architectures.gpt2 import Gpt2
from outrider.architectures.gpt_oss import GptOss
from outrider.architectures.lfm import Lfm2, Lfm2Moe, Lfm3
from outrider.architectures.llama import Llama
from outrider.architectures.ministral3 import Ministral3
from outrider.architectures.mistral import Mistral
from outrider.architectures.mixtral import Mixtral
from outrider.architectures.phi3 import Phi3
from outrider.architectures.protocol import Architecture
from outrider.architectures.qwen2 import Qwen2
from outrider.architectures.qwen3 import Qwen3
from outrider.architectures.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from outrider.architectures.qwen3_moe import Qwen3Moe
from outrider.architectures.smollm3 import SmolLm3
from outrider.errors import OutriderError, Unsupported
from outrider.files.config import Config

ARCHITECTURES: dict[str, type[Architecture]] = {
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "lfm3": Lfm3,
    "llama": Llama,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "smollm3": SmolLm3,
}
NOT_NATIVE = "outrider_not_native"  # in the config of a GGUF file: why it cannot run here
WRAPPERS = {  # models that also see images, and their text model unless its section names another
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "smolvlm": "llama",
}


class Configured(Protocol):
    """What `architecture_of` reads of a checkpoint."""

    @property
    def config(self) -> Config: ...

    @property
    def short_name(self) -> str: ...


def architecture_of(checkpoint: Configured, max_context: int | None = None) -> Architecture:
    if why := checkpoint.config.get(NOT_NATIVE):
        raise Unsupported(why)
    classes = str(checkpoint.config.get("architectures", ""))
    if task := re.search(r"For(?!CausalLM|ConditionalGeneration)\w+", classes):
        raise OutriderError(
            f"{checkpoint.short_name} is made {task[0]}, so it is no causal language model."
        )
    config = text_config(checkpoint.config)
    family = str(config.get("model_type"))
    if family not in ARCHITECTURES:
        raise Unsupported(
            f"{checkpoint.short_name} has the architecture {family!r}, which the native backend "
            "lacks."
        )
    quantised = config.section("quantization_config")
    method = quantised.get("quant_method")
    if quantised.values and method != "fp8" and (method, family) != ("mxfp4", "gpt_oss"):
        raise Unsupported(
            f"{checkpoint.short_name} is already quantised, in a form that is not ours."
        )
    return ARCHITECTURES[family](config, max_context)


def text_config(config: Config) -> Config:
    """Return the config of the language model inside a wrapper, or any other config as it is."""
    if (usual := WRAPPERS.get(str(config.get("model_type")))) is None:
        return config
    own = config.section("text_config")
    family = str(own.get("model_type", usual))
    values = (own.values or config.values) | {"model_type": WRAPPERS.get(family, family)}
    values["quantization_config"] = config.get(
        "quantization_config", own.get("quantization_config")
    )
    tied = config.get("tie_word_embeddings")
    if tied and own.get("tie_word_embeddings") is False:
        values["tied_unless_head_is_stored"] = True  # as transformers decides it
    elif tied is not None:
        values["tie_word_embeddings"] = tied
    return Config(config.path, values)
