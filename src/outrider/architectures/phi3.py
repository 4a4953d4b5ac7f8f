"""Phi-3: projections that are stored joined, and a RoPE with a factor for each frequency."""

import math

from outrider.architectures.llama import defaults
from outrider.architectures.mistral import Mistral
from outrider.architectures.protocol import Rule, Weight
from outrider.architectures.rope import rope_of
from outrider.models.gguf.settings import GgufFamily


class Phi3(Mistral):
    GGUF = GgufFamily("phi3")
    DEFAULTS = defaults(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )

    def rule(self, layer: int) -> Rule:
        size = self.attention.head_size
        rope = rope_of(self.rope(layer), size, self.context, partial=True)
        return Rule(*rope, 1 / math.sqrt(size), self.window(layer))

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        weights = super().layer_weights(layer)
        for name, joined in (("qkv", "self_attn.qkv_proj"), ("gate_up", "mlp.gate_up_proj")):
            weights[name] = Weight({joined: weights[name].outputs}, self.hidden_size)
        return weights
