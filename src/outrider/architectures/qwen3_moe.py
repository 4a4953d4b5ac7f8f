"""Qwen3-MoE: Qwen 3 with many small experts, in all of its layers or in some."""

from outrider.architectures.experts import MOST_EXPERTS, Experts
from outrider.architectures.listing import Listing
from outrider.architectures.protocol import Weight
from outrider.architectures.qwen2 import Qwen2
from outrider.architectures.qwen3 import Qwen3
from outrider.models.config import Config
from outrider.models.gguf.settings import GgufFamily


class Qwen3Moe(Qwen3):
    GGUF = GgufFamily("qwen3moe")
    DEFAULTS = Qwen2.DEFAULTS

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        super().__init__(config, max_context)
        count = config.count("num_experts", config.get("num_local_experts", 128), MOST_EXPERTS)
        self.experts = Experts(
            "mlp",
            ("gate_proj", "up_proj", "down_proj"),
            count,
            chosen=config.count("num_experts_per_tok", 8, count),
            inner=config.count("moe_intermediate_size", 768, 1 << 23),
            normalise=bool(config.get("norm_topk_prob")),
        )
        step = config.count("decoder_sparse_step", 1)
        self._sparse = set(range(step - 1, self.attention.layers, step))
        self._sparse -= set(config.token_ids("mlp_only_layers"))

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
