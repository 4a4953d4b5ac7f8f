"""Qwen 3: each head's query and key are normalised before RoPE."""

from outrider.architectures.gguf_family import GgufFamily
from outrider.architectures.llama import defaults
from outrider.architectures.protocol import AttentionShape
from outrider.architectures.qwen2 import Qwen2
from outrider.architectures.weight import Weight


class Qwen3(Qwen2):
    GGUF = GgufFamily("qwen3")
    DEFAULTS = defaults(Qwen2.DEFAULTS, head_dim=128)
    normalises_heads = True

    def biased(self) -> list[str]:
        return ["qkv", "out"] if self.config.get("attention_bias") else []

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        return super().layer_weights(layer) | head_norms(self.attention)


def head_norms(shape: AttentionShape, module: str = "norm") -> dict[str, Weight]:
    return {f"{x}_norm": Weight({f"self_attn.{x}_{module}": shape.head_size}) for x in "qk"}
