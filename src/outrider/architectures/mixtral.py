"""Mixtral: Mistral with experts in every layer."""

from outrider.architectures.experts import MOST_EXPERTS, Experts
from outrider.architectures.listing import Listing
from outrider.architectures.llama import defaults
from outrider.architectures.mistral import Mistral
from outrider.architectures.weight import Weight
from outrider.files.config import Config


class Mixtral(Mistral):
    DEFAULTS = defaults(
        rope_theta=1e6, rms_norm_eps=1e-5, num_key_value_heads=8, max_position_embeddings=131072
    )

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        super().__init__(config, max_context)
        count = config.count("num_local_experts", 8, MOST_EXPERTS)
        chosen = config.count("num_experts_per_tok", 2, count)
        names = "block_sparse_moe.experts", "block_sparse_moe.gate", ("w1", "w3", "w2")
        self.experts = Experts(*names, count, chosen, self.inner)

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        return self.experts.replace(super().layer_weights(layer), self.hidden_size)

    def feed_forward(self, p: Listing, layer: int) -> None:
        self.experts.feed_forward(p, layer)
