"""Gemma 4's assistant: a few Gemma 4 layers that attend to the target's keys and values."""

from collections.abc import Sequence

from outrider import _core
from outrider.architectures.caches import Caches, KeyValues, LayerCache
from outrider.architectures.drafters.protocol import MadeFor, StepPorts
from outrider.architectures.gemma4 import Gemma4
from outrider.architectures.llama import Llama
from outrider.architectures.protocol import Rule, Weights
from outrider.architectures.weight import Slice, Weight
from outrider.errors import OutriderError
from outrider.files.config import Config

ORDERING = "masked_embedding.token_ordering"


class Gemma4Assistant(Gemma4):
    def __init__(self, config: Config) -> None:
        if config.get("model_type") not in ("gemma4_assistant", "gemma4_unified_assistant"):
            raise OutriderError(f"{config.path} is not for one of Gemma 4's assistants.")
        own = config.section("text_config")
        shared = {"num_kv_shared_layers": own.get("num_hidden_layers")}
        super().__init__(
            Config(config.path, own.values | shared | {"hidden_size_per_layer_input": 0})
        )
        self.target_hidden_size = config.count("backbone_hidden_size")
        self.made_for = MadeFor(self.target_hidden_size, self.vocab_size)
        self.head = "model.embed_tokens" if config.get("tie_word_embeddings", True) else "lm_head"
        self.clusters = (
            config.count("num_centroids", 2048) if config.get("use_ordered_embeddings") else 0
        )
        self.top_clusters = min(config.count("centroid_intermediate_top_k", 32), self.clusters)
        if self.clusters and self.vocab_size % (self.clusters * _core.TILE):
            raise OutriderError(
                f"In {config.path}, a cluster must have a multiple of {_core.TILE} tokens."
            )

    def rule(self, layer: int, context: int) -> Rule:
        """A row attends from the place of the target's last token, but RoPE sees it one later."""
        rule = super().rule(layer, context)
        return rule._replace(shift=1, window=rule.window and rule.window + 1)

    def cache(self, layer: int) -> LayerCache:
        return Llama.cache(self, layer)

    def sources(self, target: Gemma4) -> list[int]:
        """Return, for each layer, the last of the target's that stores keys of the same kind."""
        storing = {
            target.kind(n): (n, cache)
            for n, cache in enumerate(target.caches.layers)
            if isinstance(cache, KeyValues)
        }
        layers = []
        for layer in range(self.attention.layers):
            shape, (source, cache) = self.shape(layer), storing.get(self.kind(layer), (0, None))
            if cache != (shape.kv_heads, shape.head_size, self.window(layer)):
                raise OutriderError(
                    f"{self.config.path} was made for a target with other heads or another "
                    f"window in its layers of {self.kind(layer)}."
                )
            layers.append(source)
        return layers

    def read_from(self, caches: Caches, sources: Sequence[int]) -> None:
        self.caches.places = [caches.places[source] for source in sources]

    def ordered_weights(self, ordering: Sequence[int]) -> dict[str, Weight]:
        """If the head has clusters, `ordering` lists the tokens cluster by cluster."""
        hidden, outer, size = self.hidden_size, self.target_hidden_size, self.vocab_size
        weights = {
            "pre_projection": Weight({"pre_projection": hidden}, 2 * outer),
            "post_projection": Weight({"post_projection": outer}, hidden),
            "norm": Weight({"model.norm": hidden}),
            "head": Weight({self.head: size}, hidden, sensitive=True),
        }
        if self.clusters:
            # The head's rows are stored cluster by cluster, so that each cluster is one matrix.
            ordered = {"ordered": Slice(f"{self.head}.weight", (size, hidden), ordering)}
            weights["head"] = Weight({"ordered": size}, hidden, sensitive=True, slices=ordered)
            weights["centroids"] = Weight(
                {"masked_embedding.centroids": self.clusters}, hidden, exact=True
            )
        weights = {name: weight.under("") for name, weight in weights.items()}
        for layer in range(self.attention.layers):
            weights |= self.layer_weights_under(f"model.layers.{layer}.", layer)
        return weights

    def list_operations(self, program: _core.Program, weights: Weights) -> StepPorts:
        p = self.listing(program, weights)
        joined = p.buffer("joined", 2 * self.target_hidden_size)
        program.multiply(joined, weights.stack("pre_projection"), p.residual)
        for layer in range(self.attention.layers):
            self.layer(p, layer)
        self.norm(p, "norm", p.residual, p.normed)
        return StepPorts(joined, p.linear(p.normed, "post_projection"), p.normed)
