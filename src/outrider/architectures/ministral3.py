"""Ministral 3: Mistral with YaRN, and scores that grow past the original context."""

from typing import Any

from outrider.architectures.gguf_family import KEYS, GgufFamily
from outrider.architectures.llama import defaults
from outrider.architectures.mistral import Mistral
from outrider.architectures.protocol import Rule
from outrider.architectures.rope import rope_settings
from outrider.files.config import Config

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3(Mistral):
    GGUF = GgufFamily(
        "mistral3",
        interleaves_rope=True,
        keys=KEYS | {"attention.temperature_scale": "llama_4_scaling_beta"},
    )
    DEFAULTS = defaults(
        head_dim=128, num_key_value_heads=8, max_position_embeddings=262_144, rms_norm_eps=1e-5
    )

    def rope(self, layer: int) -> Config:
        return rope_settings(self.config, _ROPE)

    def rule(self, layer: int, context: int) -> Rule:
        rule, rope = super().rule(layer, context), self.rope(layer)
        if not (growth := rope.number("llama_4_scaling_beta", 0, 0, 1e3)):
            return rule
        period = rope.count("original_max_position_embeddings")
        return rule._replace(growth=growth, growth_period=period)

    def further_gguf_keys(self) -> dict[str, Any]:
        return {"attention.temperature_scale": self.rules[0].growth or None}
