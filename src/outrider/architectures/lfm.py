"""LFM2, its variant with experts, and LFM3: most layers mix tokens by a short convolution."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from outrider import _core
from outrider.architectures.caches import LayerCache, Recurrence
from outrider.architectures.experts import MOST_EXPERTS, Experts
from outrider.architectures.gguf_family import KEYS, GgufFamily, weight_names
from outrider.architectures.listing import Listing
from outrider.architectures.llama import Llama, defaults
from outrider.architectures.qwen3 import head_norms
from outrider.architectures.rope import FULL, SLIDING, rope_of_layer_type, sections_in_gguf
from outrider.architectures.weight import Slice, Weight, parameter
from outrider.errors import Unsupported
from outrider.files.config import Config

_CONV = "conv"
_SIGMOID = 2  # GGUF's number for that kind of routing
_LFM3_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}
_GGUF_KEYS = KEYS | {
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "shortconv.l_cache": "conv_L_cache",
    "leading_dense_block_count": "num_dense_layers",
    "expert_count": "num_experts",
    "expert_gating_func": "expert_gating_func",
    "expert_weights_scale": "routed_scaling_factor",
}
_GGUF_MODULES = {
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.gate_proj": "attn_gate",
    "feed_forward.gate": "ffn_gate_inp",
    **{f"conv.{module}": f"shortconv.{module}" for module in ("conv", "in_proj", "out_proj")},
}


def _in_gguf(name: str, final_norm: str) -> GgufFamily:
    def implied(config: Config, tensors: Collection[str]) -> dict[str, Any]:
        """A layer with no KV heads is a convolution."""
        layers = config.count("num_hidden_layers", most=1024)
        kv_heads = config.per_layer("num_key_value_heads", layers)
        has_window = bool(config.get("sliding_window"))
        slides = config.per_layer("sliding_window_pattern", layers, has_window)
        roles = {tensor.split(".", 2)[-1] for tensor in tensors}
        values = {
            "layer_types": [
                _CONV if not heads else SLIDING if flag else FULL
                for heads, flag in zip(kv_heads, slides, strict=True)
            ],
            "num_key_value_heads": max(kv_heads),
            "block_auto_adjust_ff_dim": False,
            "num_dense_layers": config.get("num_dense_layers", 0),
            "routed_scaling_factor": config.get("routed_scaling_factor") or 1,  # 0 means none
            "use_expert_bias": "exp_probs_b.bias" in roles,
            "use_attention_gate": "attn_gate.weight" in roles,
            "use_sandwich_norm": "post_ffw_norm.weight" in roles,
        }
        if name == "lfm3":
            values |= {"rope_parameters": sections_in_gguf(config), "rope_scaling": None}
        return values

    names = weight_names(_GGUF_MODULES | {"embedding_norm": final_norm})
    names["feed_forward.expert_bias"] = "exp_probs_b.bias"
    return GgufFamily(name, keys=_GGUF_KEYS, implied=implied, names=names)


class Lfm2(Llama):
    GGUF = _in_gguf("lfm2", "token_embd_norm")
    DEFAULTS = defaults(
        rope_theta=1e6,
        intermediate_size=12288,
        num_key_value_heads=8,
        max_position_embeddings=128_000,
        tie_word_embeddings=True,
        conv_L_cache=3,
    )
    FINAL_NORM = "model.embedding_norm"
    LAYER_TYPES: tuple[str, ...] = (_CONV, FULL)
    normalises_heads = True

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        config = Config(config.path, {**self.DEFAULTS, **config.values})
        usual_names = {
            "rms_norm_eps": config.number("norm_eps", 1e-5, 0, 1),
            "tie_word_embeddings": config.get("tie_embedding", config.get("tie_word_embeddings")),
            "intermediate_size": self.inner_of(config),
        }
        self.taps = config.count("conv_L_cache")
        if not 2 <= self.taps <= _core.MOST_TAPS:
            raise Unsupported(f"conv_L_cache in {config.path} is not from 2 to {_core.MOST_TAPS}.")
        super().__init__(Config(config.path, config.values | usual_names), max_context)
        self.only("conv_bias", False)
        self.only("attention_bias", False)

    def inner_of(self, config: Config) -> int:
        inner = config.count("block_ff_dim", config.get("intermediate_size"))
        if not config.get("block_auto_adjust_ff_dim", True):
            return inner
        inner = int(2 * inner / 3)
        if config.values.get("block_ffn_dim_multiplier", 1) is None:
            return inner
        inner = int(config.number("block_ffn_dim_multiplier", 1, 0, 1e3) * inner)
        return inner + -inner % config.count("block_multiple_of", 256)

    def usual_kind(self, layer: int) -> str:
        listed = self.config.get("full_attn_idxs") is not None
        return _CONV if listed and layer not in self.config.token_ids("full_attn_idxs") else FULL

    def kind(self, layer: int) -> str:
        return self.layer_type(layer, self.usual_kind(layer), self.LAYER_TYPES)

    def cache(self, layer: int) -> LayerCache:
        if self.kind(layer) == _CONV:
            return Recurrence(self.hidden_size, self.taps)
        return super().cache(layer)

    def biased(self) -> list[str]:
        return []

    def further_gguf_keys(self) -> dict[str, Any]:
        kinds = map(self.kind, range(self.attention.layers))
        kv_heads = [0 if kind == _CONV else self.attention.kv_heads for kind in kinds]
        return {"attention.head_count_kv": kv_heads, "shortconv.l_cache": self.taps}

    def attention_weights(self, usual: dict[str, Weight]) -> dict[str, Weight]:
        out = replace(usual["out"], parts={"self_attn.out_proj": self.hidden_size})
        return {"qkv": usual["qkv"], "out": out} | head_norms(self.attention, "layernorm")

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        hidden, inner = self.hidden_size, self.inner
        weights = {
            "attention_norm": Weight({"operator_norm": hidden}),
            "mlp_norm": Weight({"ffn_norm": hidden}),
            "gate_up": Weight({"feed_forward.w1": inner, "feed_forward.w3": inner}, hidden),
            "down": Weight({"feed_forward.w2": hidden}, inner),
        }
        if self.kind(layer) != _CONV:
            return self.attention_weights(super().layer_weights(layer)) | weights
        return weights | {
            "projections": Weight({"conv.in_proj": 3 * hidden}, hidden),
            "conv": Weight({"conv.conv": hidden}, self.taps, floats=True),
            "out": Weight({"conv.out_proj": hidden}, hidden),
        }

    def mix_tokens(self, p: Listing, layer: int) -> int:
        if self.kind(layer) != _CONV:
            return super().mix_tokens(p, layer)
        hidden, projected = self.hidden_size, p.linear(p.normed, f"{layer}.projections")
        gate_before, gate_after, x = (
            p.columns(projected, range(n * hidden, (n + 1) * hidden), f"conv_part_{n}")
            for n in range(3)
        )
        p.program.times(gate_before, x)
        convolved = p.convolve(x, f"{layer}.conv", layer, self.taps)
        p.program.times(gate_after, convolved)
        return convolved


class Lfm2Moe(Lfm2):
    GGUF = _in_gguf("lfm2moe", "token_embd_norm")

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        super().__init__(config, max_context)
        self.only("expert_gating_func", _SIGMOID)
        count = config.count("num_experts", 32, MOST_EXPERTS)
        self.experts = Experts(
            "feed_forward.experts",
            "feed_forward.gate",
            ("w1", "w3", "w2"),
            count,
            chosen=config.count("num_experts_per_tok", 4, count),
            inner=config.count("moe_intermediate_size", 1792, 1 << 23),
            normalise=bool(config.get("norm_topk_prob", True)),
            sigmoid=True,
            scale=config.number("routed_scaling_factor", 1, 0, 1e3),
        )
        self._dense_layers = int(config.number("num_dense_layers", 2, 0, 1024))
        self._has_preferences = bool(config.get("use_expert_bias", True))

    def inner_of(self, config: Config) -> int:
        return config.count("intermediate_size")

    def further_gguf_keys(self) -> dict[str, Any]:
        own = {"leading_dense_block_count": self._dense_layers, "expert_gating_func": _SIGMOID}
        return super().further_gguf_keys() | own

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        weights = super().layer_weights(layer)
        if layer < self._dense_layers:
            return weights
        if self._has_preferences:
            weights["preferences"] = parameter("feed_forward.expert_bias", self.experts.count)
        return self.experts.replace(weights, self.hidden_size)

    def feed_forward(self, p: Listing, layer: int) -> None:
        if layer < self._dense_layers:
            return super().feed_forward(p, layer)
        preferences = p.weights.vector(f"{layer}.preferences") if self._has_preferences else []
        self.experts.feed_forward(p, layer, preferences)


class Lfm3(Lfm2):
    """It adds sliding layers, a norm after each block, and a gate on each head."""

    GGUF = _in_gguf("lfm3", "output_norm")
    DEFAULTS = defaults(
        Lfm2.DEFAULTS, num_key_value_heads=4, conv_L_cache=7, head_dim=128, sliding_window=256
    )
    LAYER_TYPES = (_CONV, FULL, SLIDING)

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        super().__init__(config, max_context)
        self.post_norms = bool(config.get("use_sandwich_norm", True))
        self._has_gates = bool(config.get("use_attention_gate", True))

    def inner_of(self, config: Config) -> int:
        return config.count("intermediate_size")

    def usual_kind(self, layer: int) -> str:
        return FULL if layer % 4 == 2 else SLIDING if layer and layer % 4 == 0 else _CONV

    def window(self, layer: int) -> int:
        return self.config.count("sliding_window") if self.kind(layer) == SLIDING else 0

    def rope(self, layer: int) -> Config:
        return rope_of_layer_type(self.config, SLIDING if self.window(layer) else FULL, _LFM3_ROPE)

    def further_gguf_keys(self) -> dict[str, Any]:
        sliding = rope_of_layer_type(self.config, SLIDING, _LFM3_ROPE)
        return super().further_gguf_keys() | {
            "attention.sliding_window": self.config.count("sliding_window", 1),
            "attention.sliding_window_pattern": [bool(rule.window) for rule in self.rules],
            "rope.freq_base_swa": float(sliding.get("rope_theta", 10_000)),
        }

    def attention_weights(self, usual: dict[str, Weight]) -> dict[str, Weight]:
        weights = {name: usual[name] for name in ("qkv", "out")} | head_norms(self.attention)
        if self._has_gates:
            name, shape = "self_attn.gate_proj", (self.attention.heads, self.hidden_size)
            renamed = {name: Slice("self_attn.g_proj.weight", shape, range(shape[0]))}
            weights["gates"] = Weight({name: shape[0]}, shape[1], sensitive=True, slices=renamed)
        return weights

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        weights = super().layer_weights(layer)
        if self.post_norms:
            weights["out.norm"] = Weight({"post_operator_norm": self.hidden_size})
            weights["down.norm"] = Weight({"post_ffn_norm": self.hidden_size})
        return weights

    def mix_tokens(self, p: Listing, layer: int) -> int:
        mixed = super().mix_tokens(p, layer)
        if self._has_gates and self.kind(layer) != _CONV:
            p.program.times_sigmoid(p.linear(p.normed, f"{layer}.gates"), mixed)
        return mixed
