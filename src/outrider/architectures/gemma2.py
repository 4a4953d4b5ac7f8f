"""Gemma 2: a norm on both sides of each block, soft caps, and a window in every other layer."""

import math
from collections.abc import Collection
from typing import Any

from outrider.architectures.gguf_family import GgufFamily
from outrider.architectures.listing import Listing
from outrider.architectures.llama import Llama, defaults
from outrider.architectures.protocol import Rule
from outrider.architectures.rope import FULL, SLIDING
from outrider.architectures.weight import Weight
from outrider.files.config import Config


def gemma_in_gguf(name: str, layers_of_largest: int) -> GgufFamily:
    def implied(config: Config, tensors: Collection[str]) -> dict[str, Any]:
        """GGUF has no key for the scale of scores, and only the largest model's is unusual."""
        width = config.count("hidden_size") // config.count("num_attention_heads")
        largest = config.get("num_hidden_layers") == layers_of_largest
        values = {"query_pre_attn_scalar": width if largest else config.get("head_dim")}
        if isinstance(config.get("sliding_window_pattern"), list):  # a flag for each layer
            slides = config.per_layer("sliding_window_pattern", config.count("num_hidden_layers"))
            values["layer_types"] = [SLIDING if flag else FULL for flag in slides]
            values["sliding_window_pattern"] = None
        return values

    return GgufFamily(name, norm_offset=1, implied=implied)


class Gemma2(Llama):
    GGUF = gemma_in_gguf("gemma2", layers_of_largest=46)
    DEFAULTS = defaults(
        head_dim=256,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        sliding_window=4096,
        attn_logit_softcapping=50,
        final_logit_softcapping=30,
    )
    ACTIVATION = ("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    NORM_OFFSET = 1
    post_norms = True

    def rule(self, layer: int, context: int) -> Rule:
        self.only("use_bidirectional_attention", False)
        scale = 1 / math.sqrt(self.config.number("query_pre_attn_scalar", 256, 1e-3, 1e9))
        cap = self.config.number("attn_logit_softcapping", 0, 0, 1e9)
        return super().rule(layer, context)._replace(scale=scale, cap=cap)

    def window(self, layer: int) -> int:
        return self.window_if(layer, layer % 2 == 0)

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        return super().layer_weights(layer) | {
            "out.norm": Weight({"post_attention_layernorm": self.hidden_size}),
            "mlp_norm": Weight({"pre_feedforward_layernorm": self.hidden_size}),
            "down.norm": Weight({"post_feedforward_layernorm": self.hidden_size}),
        }

    def embed(self, p: Listing) -> None:
        super().embed(p)
        p.program.scale(p.residual, math.sqrt(self.hidden_size))

    def logits(self, p: Listing) -> int:
        logits = super().logits(p)
        if cap := self.config.number("final_logit_softcapping", 0, 0, 1e9):
            p.program.soft_cap(logits, cap)
        return logits
