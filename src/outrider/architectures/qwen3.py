"""Qwen 3: each head's query and key are normalised before they turn."""

from outrider.architectures.listing import Listing
from outrider.architectures.llama import defaults
from outrider.architectures.protocol import AttentionShape, Weight
from outrider.architectures.qwen2 import Qwen2
from outrider.models.gguf.settings import GgufFamily


class Qwen3(Qwen2):
    GGUF = GgufFamily("qwen3")
    DEFAULTS = defaults(**Qwen2.DEFAULTS, head_dim=128)

    def biased(self) -> list[str]:
        return ["qkv", "out"] if self.config.get("attention_bias") else []

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        return super().layer_weights(layer) | head_norms(self.attention)

    def project(self, p: Listing, layer: int) -> None:
        super().project(p, layer)
        p.program.rms_norm_heads(p.qkv, head_gains(p, layer, self.attention), self.epsilon)


def head_norms(shape: AttentionShape) -> dict[str, Weight]:
    return {name: Weight({f"self_attn.{name}": shape.head_size}) for name in ("q_norm", "k_norm")}


def head_gains(p: Listing, layer: int, shape: AttentionShape) -> list[float]:
    queries, keys = p.weights.vector(f"{layer}.q_norm"), p.weights.vector(f"{layer}.k_norm")
    return queries * shape.heads + keys * shape.kv_heads
