"""gpt-oss: attention sinks, a window in every other layer, YaRN, and experts in MXFP4."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from outrider.architectures.experts import MOST_EXPERTS, Experts
from outrider.architectures.gguf_family import GgufFamily, weight_names
from outrider.architectures.listing import Listing
from outrider.architectures.llama import Llama, defaults
from outrider.architectures.rope import rope_settings
from outrider.architectures.weight import Slice, Weight, parameter
from outrider.errors import Unsupported
from outrider.files.config import Config

_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_GGUF_NAMES = weight_names(
    {"post_attention_layernorm": "post_attention_norm", "mlp.router": "ffn_gate_inp"}
)
_GGUF_NAMES |= {"self_attn.sinks": "attn_sinks.weight", "mlp.router.bias": "ffn_gate_inp.bias"}


def _implied_in_gguf(config: Config, tensors: Collection[str]) -> dict[str, Any]:
    """Older files have no key for YaRN's `truncate`."""
    return {"rope_scaling": {"truncate": False} | config.section("rope_scaling").values}


class _InterleavedExperts(Experts):
    """The rows of gate and up alternate. Matrices of floats are stored as (inputs, outputs)."""

    def expert_weights(self, n: int, hidden: int) -> dict[str, Weight]:
        weights = {}
        for name, weight in super().expert_weights(n, hidden).items():
            step, slices, biases = len(weight.parts), {}, {}
            for first, (part, usual) in enumerate(weight.slices.items()):
                rows = range(first, weight.outputs, step)
                slices[part] = usual._replace(rows=rows, transposed=True)
                biases[part] = Slice(f"{usual.fused}_bias", usual.shape[:2], rows, n)
            weights[name] = replace(weight, slices=slices)
            weights[f"{name}.bias"] = Weight(weight.parts, suffix=".bias", slices=biases)
        return weights


class GptOss(Llama):
    GGUF = GgufFamily("gpt-oss", implied=_implied_in_gguf, names=_GGUF_NAMES)
    DEFAULTS = defaults(
        head_dim=64,
        num_key_value_heads=8,
        sliding_window=128,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_theta=150_000.0,
        attention_bias=True,
    )

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        super().__init__(config, max_context)
        count = config.count("num_local_experts", config.get("num_experts", 128), MOST_EXPERTS)
        self.experts = _InterleavedExperts(
            "mlp.experts",
            "mlp.router",
            ("gate_proj", "up_proj", "down_proj"),
            count,
            chosen=config.count("num_experts_per_tok", 4, count),
            inner=config.count("moe_intermediate_size", self.inner, 1 << 23),
            clamp=(
                config.number("swiglu_alpha", 1.702, 0, 1e3),
                config.number("swiglu_limit", 7, 1e-3, 1e9),
            ),
            biased=True,
        )
        self._mxfp4 = config.section("quantization_config").get("quant_method") == "mxfp4"
        if self._mxfp4 and (self.hidden_size % 32 or self.experts.inner % 32):
            raise Unsupported(f"{config.path} has MXFP4 weights whose rows are no multiple of 32.")

    def rope(self, layer: int) -> Config:
        return rope_settings(self.config, _ROPE)

    def window(self, layer: int) -> int:
        period = self.config.count("sliding_window_pattern", 2)
        return self.window_if(layer, (layer + 1) % period != 0)

    def biased(self) -> list[str]:
        return ["qkv", "out", "router"] if self.config.get("attention_bias") else ["router"]

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        weights = self.experts.replace(super().layer_weights(layer), self.hidden_size)
        for name, weight in weights.items():
            if self._mxfp4 and weight.slices and weight.inputs:
                weights[name] = replace(weight, own_format="mxfp4")
        return weights | {"sinks": parameter("self_attn.sinks", self.attention.heads)}

    def mix_tokens(self, p: Listing, layer: int) -> int:
        qkv = self.project(p, layer, p.normed)
        return self.attend(p, layer, qkv, p.weights.vector(f"{layer}.sinks"))

    def feed_forward(self, p: Listing, layer: int) -> None:
        self.experts.feed_forward(p, layer)
