"""Phi-3: projections that are stored joined, and a RoPE with a factor for each frequency."""

from outrider.architectures.gguf_family import GgufFamily
from outrider.architectures.llama import defaults
from outrider.architectures.mistral import Mistral
from outrider.architectures.weight import Weight


class Phi3(Mistral):
    GGUF = GgufFamily("phi3")
    DEFAULTS = defaults(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    PARTIAL_ROPE = True

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        weights = super().layer_weights(layer)
        for name, joined in (("qkv", "self_attn.qkv_proj"), ("gate_up", "mlp.gate_up_proj")):
            weights[name] = Weight({joined: weights[name].outputs}, self.hidden_size)
        return weights
