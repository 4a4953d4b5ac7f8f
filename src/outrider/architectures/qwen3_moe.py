"""Qwen3-MoE: Qwen 3 with many small experts, in all of its layers or in some."""

from outrider.architectures.experts import MOST_EXPERTS, Experts
from outrider.architectures.gguf_family import GgufFamily
from outrider.architectures.listing import Listing
from outrider.architectures.qwen2 import Qwen2
from outrider.architectures.qwen3 import Qwen3
from outrider.architectures.weight import Weight
from outrider.files.config import Config


def qwen_experts(config: Config, count: int = 128, chosen: int = 8, inner: int = 768) -> Experts:
    """The numbers are the family's defaults."""
    count = config.count("num_experts", config.get("num_local_experts", count), MOST_EXPERTS)
    return Experts(
        "mlp.experts",
        "mlp.gate",
        ("gate_proj", "up_proj", "down_proj"),
        count,
        chosen=config.count("num_experts_per_tok", chosen, count),
        inner=config.count("moe_intermediate_size", inner, 1 << 23),
        normalise=bool(config.get("norm_topk_prob")),
    )


def sparse_layers(config: Config) -> set[int]:
    step = config.count("decoder_sparse_step", 1)
    layers = range(step - 1, config.count("num_hidden_layers"), step)
    return set(layers) - set(config.token_ids("mlp_only_layers"))


class Qwen3Moe(Qwen3):
    GGUF = GgufFamily("qwen3moe")
    DEFAULTS = Qwen2.DEFAULTS

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        super().__init__(config, max_context)
        self.experts, self._sparse = qwen_experts(self.config), sparse_layers(self.config)

    def window(self, layer: int) -> int:
        return self.window_if(layer, True) if self.config.get("use_sliding_window") else 0

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        dense = super().layer_weights(layer)
        return self.experts.replace(dense, self.hidden_size) if layer in self._sparse else dense

    def feed_forward(self, p: Listing, layer: int) -> None:
        if layer in self._sparse:
            self.experts.feed_forward(p, layer)
        else:
            super().feed_forward(p, layer)
