"""Qwen 3: each head's query and key are normalised before they turn."""

from outrider.architectures.listing import Listing
from outrider.architectures.llama import Llama, defaults
from outrider.architectures.protocol import AttentionShape
from outrider.architectures.qwen2 import Qwen2
from outrider.models.gguf.settings import GgufFamily
from outrider.models.weights.weight import Weight


class Qwen3(Qwen2):
    GGUF = GgufFamily("qwen3")
    DEFAULTS = defaults(**Qwen2.DEFAULTS, head_dim=128)

    def biased(self) -> list[str]:
        return ["qkv", "out"] if self.config.get("attention_bias") else []

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        return super().layer_weights(layer) | head_norms(self.attention)

    def project(self, p: Listing, layer: int) -> int:
        return normalise_heads(self, p, layer, super().project(p, layer))


def head_norms(shape: AttentionShape, module: str = "norm") -> dict[str, Weight]:
    return {f"{x}_norm": Weight({f"self_attn.{x}_{module}": shape.head_size}) for x in "qk"}


def normalise_heads(model: Llama, p: Listing, layer: int, qkv: int, values: bool = False) -> int:
    """Values, if they are normalised at all, have no weights."""
    shape = model.shape(layer)
    gains = model.gains(p, f"{layer}.q_norm") * shape.heads
    gains += model.gains(p, f"{layer}.k_norm") * shape.kv_heads
    gains += [1.0] * (shape.kv_heads * shape.head_size if values else 0)
    p.program.rms_norm_heads(qkv, shape.head_size, gains, model.epsilon)
    return qkv
