"""Gemma 4: per-layer embeddings, shared keys and values, two head sizes, and maybe experts."""

import math
from dataclasses import replace
from typing import Any

from outrider.architectures.caches import LayerCache, SharedKeyValues
from outrider.architectures.experts import MOST_EXPERTS, Experts
from outrider.architectures.gemma2 import Gemma2
from outrider.architectures.gemma4_gguf import GEMMA4
from outrider.architectures.listing import Listing
from outrider.architectures.llama import Llama, defaults
from outrider.architectures.protocol import AttentionShape, Rule
from outrider.architectures.qwen3 import head_norms
from outrider.architectures.rope import FULL, SLIDING, rope_of_layer_type
from outrider.architectures.weight import Weight, parameter
from outrider.errors import Unsupported
from outrider.files.config import Config

_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4(Gemma2):
    GGUF = GEMMA4
    DEFAULTS = defaults(
        vocab_size=262_144,
        head_dim=256,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=131_072,
        tie_word_embeddings=True,
        sliding_window=512,
        hidden_size_per_layer_input=256,
    )
    NORM_OFFSET = 0

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        layers = config.count("num_hidden_layers", most=1024)
        self._first_shared = layers - int(config.number("num_kv_shared_layers", 0, 0, layers))
        super().__init__(config, max_context)
        config = self.config
        self.only("use_bidirectional_attention", "vision", False)  # text is always causal
        self.sees_images_whole = config.get("use_bidirectional_attention") == "vision"
        self.only("attention_bias", False)
        self._input_size = int(config.number("hidden_size_per_layer_input", 0, 0, 1 << 14))
        self._input_tokens = int(config.number("vocab_size_per_layer_input", 262_144, 0, 1 << 24))
        if self._input_size % 8 or (self._input_size and self._input_tokens < self.vocab_size):
            raise Unsupported(
                f"In {config.path}, hidden_size_per_layer_input must be a multiple of 8, and "
                "vocab_size_per_layer_input at least vocab_size."
            )
        self.experts: Experts | None = None
        if config.get("enable_moe_block"):
            count = config.count("num_experts", most=MOST_EXPERTS)
            names = "experts", "router.proj", ("gate_proj", "up_proj", "down_proj")
            chosen = config.count("top_k_experts", most=count)
            inner = config.count("moe_intermediate_size", most=1 << 23)
            self.experts = Experts(*names, count, chosen, inner, gelu=True)

    def kind(self, layer: int) -> str:
        if layer == self.attention.layers - 1:  # transformers forces this
            return FULL
        return self.layer_type(layer, SLIDING if (layer + 1) % 6 else FULL)

    def window(self, layer: int) -> int:
        return self.config.count("sliding_window") if self.kind(layer) == SLIDING else 0

    def rope(self, layer: int) -> Config:
        return rope_of_layer_type(self.config, self.kind(layer), _ROPE)

    def rule(self, layer: int, context: int) -> Rule:
        whole_images = self.kind(layer) == SLIDING
        return Llama.rule(self, layer, context)._replace(scale=1.0, whole_images=whole_images)

    def shape(self, layer: int) -> AttentionShape:
        usual, own = self.attention, self._own_settings(layer)
        kv_heads = own.count("num_key_value_heads", usual.kv_heads)
        size = own.count("head_dim", usual.head_size, 1024)
        unknown = own.values.keys() - {"num_key_value_heads", "head_dim"}
        if unknown or size % 8 or usual.heads % kv_heads:
            raise Unsupported(
                f"{own.path} has a per_layer_config or global heads that are not run."
            )
        return replace(usual, kv_heads=kv_heads, head_size=size)

    def _own_settings(self, layer: int) -> Config:
        config = self.config
        if "per_layer_config" in config.values:
            by_layer = config.section("per_layer_config")
            keys = (key for key in by_layer.values if key.lstrip("0") == str(layer).lstrip("0"))
            return by_layer.section(next(keys, ""))
        if self.kind(layer) == SLIDING:
            return Config(config.path, {})
        values = {"head_dim": config.get("global_head_dim", 512)}
        if config.get("attention_k_eq_v"):
            values["num_key_value_heads"] = config.get("num_global_key_value_heads")
        return Config(config.path, values)

    def cache(self, layer: int) -> LayerCache:
        if layer < self._first_shared:
            return super().cache(layer)
        alike = [n for n in range(self._first_shared) if self.kind(n) == self.kind(layer)]
        if not alike or self.shape(alike[-1]) != self.shape(layer):
            raise Unsupported(
                f"In {self.config.path}, layer {layer} has no earlier one to share keys with."
            )
        return SharedKeyValues(alike[-1])

    def _keys_are_values(self, layer: int) -> bool:
        return bool(self.config.get("attention_k_eq_v")) and self.kind(layer) == FULL

    def _inner_of(self, layer: int) -> int:
        doubled = layer >= self._first_shared and self.config.get("use_double_wide_mlp")
        return 2 * self.inner if doubled else self.inner

    def further_gguf_keys(self) -> dict[str, Any]:
        layers = range(self.attention.layers)
        sliding = next((n for n in layers if self.kind(n) == SLIDING), 0)
        sizes = {"": self.shape(layers[-1]).head_size, "_swa": self.shape(sliding).head_size}
        stems = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return {stem + ending: size for stem in stems for ending, size in sizes.items()} | {
            "feed_forward_length": list(map(self._inner_of, layers)),
            "attention.head_count_kv": [self.shape(n).kv_heads for n in layers],
            "attention.sliding_window_pattern": [self.kind(n) == SLIDING for n in layers],
            "attention.shared_kv_layers": len(layers) - self._first_shared,
            "embedding_length_per_layer_input": self._input_size,
            "rope.freq_base_swa": float(self.rope(sliding).get("rope_theta", 10_000)),
        }

    def biased(self) -> list[str]:
        return []

    def weights(self) -> dict[str, Weight]:
        if not (width := self.attention.layers * self._input_size):
            return super().weights()
        return super().weights() | {
            "inputs_embedding": Weight(
                {"model.embed_tokens_per_layer.weight": self._input_tokens}, width
            ),
            "inputs": Weight(
                {"model.per_layer_model_projection.weight": width}, self.hidden_size, sensitive=True
            ),
            "inputs_norm": Weight({"model.per_layer_projection_norm.weight": self._input_size}),
        }

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        hidden, inner = self.hidden_size, self._inner_of(layer)
        weights = super().layer_weights(layer) | head_norms(self.shape(layer))
        weights |= {
            "gate_up": Weight({"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden),
            "down": Weight({"mlp.down_proj": hidden}, inner),
            "scalar": parameter("layer_scalar", 1),
        }
        projections = list(weights["qkv"].parts.items())
        if layer >= self._first_shared:
            del weights["k_norm"], projections[1:]
        elif self._keys_are_values(layer):
            del projections[2]
        weights["qkv"] = Weight(dict(projections), hidden)
        if self._input_size:
            weights |= {
                "input_gate": Weight({"per_layer_input_gate": self._input_size}, hidden),
                "input": Weight({"per_layer_projection": hidden}, self._input_size),
                "input.norm": Weight({"post_per_layer_input_norm": hidden}),
            }
        if self.experts:
            weights |= self.experts.weights(hidden) | {
                "router_norm": parameter("router.scale", hidden),
                "expert_scales": parameter("router.per_expert_scale", self.experts.count),
                "experts_norm": Weight({"pre_feedforward_layernorm_2": hidden}),
                "dense.norm": Weight({"post_feedforward_layernorm_1": hidden}),
                "sparse.norm": Weight({"post_feedforward_layernorm_2": hidden}),
            }
        return weights

    def embed(self, p: Listing) -> None:
        if self._input_size:
            self._make_layer_inputs(p)
            p.program.end_prologue()  # as a pass may begin at any layer
        super().embed(p)

    def _make_layer_inputs(self, p: Listing) -> None:
        program, layers, size = p.program, self.attention.layers, self._input_size
        # The embedding's factor of sqrt(hidden_size) and the projection's divisor cancel.
        embedded = p.buffer("embedded", self.hidden_size)
        program.embed(p.weights.matrix("embedding"), embedded)
        program.place_images(1 / math.sqrt(self.hidden_size), embedded)
        inputs = p.linear(embedded, "inputs", p.buffer("layer_inputs", layers * size))
        program.rms_norm_heads(inputs, size, self.gains(p, "inputs_norm") * layers, self.epsilon)
        own = p.buffer("own_inputs", layers * size)
        program.embed(p.weights.matrix("inputs_embedding"), own)
        program.scale(own, math.sqrt(size))
        program.add(own, inputs)
        program.scale(inputs, math.sqrt(0.5))
        p.carried.append(inputs)

    def layer(self, p: Listing, layer: int) -> None:
        super().layer(p, layer)
        if size := self._input_size:
            inputs = p.buffer("layer_inputs", self.attention.layers * size)
            p.program.gelu(gate := p.linear(p.residual, f"{layer}.input_gate"))
            own = p.columns(inputs, range(layer * size, (layer + 1) * size), "layer_input")
            p.program.times(own, gate)
            self.add_to_residual(p, gate, f"{layer}.input")
        p.program.scale(p.residual, p.weights.vector(f"{layer}.scalar")[0])

    def project(self, p: Listing, layer: int, x: int) -> int:
        shape, projected = self.shape(layer), super().project(p, layer, x)
        if layer >= self._first_shared:
            gains = self.gains(p, f"{layer}.q_norm") * shape.heads
            p.program.rms_norm_heads(projected, shape.head_size, gains, self.epsilon)
            return projected
        if self._keys_are_values(layer):
            queries = shape.heads * shape.head_size
            keys = range(queries, queries + shape.kv_heads * shape.head_size)
            projected = p.columns(projected, [*range(keys.stop), *keys], "with_values")
        return self.normalise_heads(p, layer, projected, values=True)

    def feed_forward(self, p: Listing, layer: int) -> None:
        if self.experts is None:
            return super().feed_forward(p, layer)
        dense = p.linear(self.gated(p, f"{layer}.gate_up"), f"{layer}.down")
        self.norm(p, f"{layer}.dense.norm", dense, dense)

        mixture = self.experts.mixture(p, layer, p.weights.vector(f"{layer}.expert_scales"))
        root = math.sqrt(self.hidden_size)
        gains = [gain / root for gain in self.gains(p, f"{layer}.router_norm")]
        p.program.rms_norm(p.residual, gains, self.epsilon, p.normed)
        routes, sparse = p.linear(p.normed, f"{layer}.router"), p.buffer("sparse", self.hidden_size)
        self.norm(p, f"{layer}.experts_norm", p.residual, p.normed)
        p.program.mix(p.normed, routes, mixture, sparse, False)
        self.norm(p, f"{layer}.sparse.norm", sparse, sparse)
        p.program.add(sparse, dense)
        self.add_normed(p, dense, f"{layer}.down.norm")


class Gemma4Unified(Gemma4):
    DEFAULTS = defaults(
        Gemma4.DEFAULTS,
        max_position_embeddings=262_144,
        sliding_window=1024,
        use_bidirectional_attention="vision",
        hidden_size_per_layer_input=0,
    )
