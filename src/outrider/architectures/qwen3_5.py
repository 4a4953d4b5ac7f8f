"""Qwen3.5 to 3.8, and Qwen3-Next: three layers of Gated DeltaNet to one of gated attention."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from outrider.architectures.caches import LayerCache
from outrider.architectures.delta_net import DeltaNet
from outrider.architectures.gguf_family import KEYS, GgufFamily, weight_names
from outrider.architectures.listing import Listing
from outrider.architectures.llama import Llama, defaults
from outrider.architectures.protocol import Rule
from outrider.architectures.qwen3 import head_norms
from outrider.architectures.qwen3_moe import qwen_experts, sparse_layers
from outrider.architectures.rope import FULL
from outrider.architectures.weight import Weight
from outrider.errors import Unsupported
from outrider.files.config import Config

_LINEAR = "linear_attention"
_SECTIONS = (11, 11, 10)  # the frequencies for time, height and width, unless the config says
_GGUF_KEYS = KEYS | {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": "linear_value_width",
    "attention.recurrent_layers": "recurrent_layers",
    "full_attention_interval": "full_attention_interval",
    "nextn_predict_layers": "mtp_num_hidden_layers",
    "rope.dimension_sections": "mrope_section",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_GGUF_NAMES = {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"} | weight_names(
    {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.gate": "ffn_gate_inp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    }
)


def _in_gguf(name: str, tiled: bool) -> GgufFamily:
    def implied(config: Config, tensors: Collection[str]) -> dict[str, Any]:
        """GGUF's block_count includes the MTP layers, which come last."""
        drafting = int(config.number("mtp_num_hidden_layers", 0, 0, 1024))
        layers = config.count("num_hidden_layers", most=1024) - drafting
        size = config.count("linear_value_width") // config.count("linear_num_value_heads")
        values = {
            "num_hidden_layers": layers,
            "linear_value_head_dim": size,
            "tiled_value_heads": tiled,
        }
        if not config.get("recurrent_layers"):
            return values
        recurrent = config.per_layer("recurrent_layers", layers)
        return values | {"layer_types": [_LINEAR if flag else FULL for flag in recurrent]}

    def unused(config: Config, tensor: str) -> bool:
        layers, drafting = config.count("num_hidden_layers"), config.get("mtp_num_hidden_layers", 0)
        found = re.match(r"blk\.(\d{1,4})\.", tensor)
        return bool(found and layers <= int(found[1]) < layers + drafting)

    return GgufFamily(
        name, norm_offset=1, keys=_GGUF_KEYS, implied=implied, names=_GGUF_NAMES, unused=unused
    )


class Qwen35(Llama):
    GGUF = _in_gguf("qwen35", tiled=True)
    DEFAULTS = defaults(
        head_dim=256,
        num_attention_heads=16,
        num_key_value_heads=4,
        intermediate_size=12288,
        max_position_embeddings=32768,
        partial_rotary_factor=0.25,
    )
    NORM_OFFSET = 1
    PARTIAL_ROPE = True
    FUSED = False  # whether DeltaNet's projections are stored joined, as Qwen3-Next's are

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        self.delta_net = DeltaNet(config, self.FUSED)
        super().__init__(config, max_context)
        self.only("attention_bias", False)
        self.only("attn_output_gate", True)
        self.only("output_gate_type", "swish", "silu")

    def rule(self, layer: int, context: int) -> Rule:
        """In an image, frequencies take turns to follow time, height and width."""
        rule = super().rule(layer, context)
        counts, pairs = self._sections(), range(len(rule.frequencies))
        return rule._replace(axes=[n % 3 if n < 3 * counts[n % 3] else 0 for n in pairs])

    def _sections(self) -> list[int]:
        """Count the frequencies for time, height and width. GGUF adds an unused fourth count."""
        return [*(self.rope(0).token_ids("mrope_section") or _SECTIONS), 0, 0, 0][:4]

    def is_linear(self, layer: int) -> bool:
        usual = _LINEAR if (layer + 1) % self.config.count("full_attention_interval", 4) else FULL
        return self.layer_type(layer, usual, (_LINEAR, FULL)) == _LINEAR

    def cache(self, layer: int) -> LayerCache:
        return self.delta_net.shape if self.is_linear(layer) else super().cache(layer)

    def biased(self) -> list[str]:
        return []

    def further_gguf_keys(self) -> dict[str, Any]:
        shape = self.delta_net.shape
        return {
            "ssm.conv_kernel": shape.taps,
            "ssm.state_size": shape.key_size,
            "ssm.group_count": shape.key_heads,
            "ssm.time_step_rank": shape.value_heads,
            "ssm.inner_size": shape.value_heads * shape.value_size,
            "attention.recurrent_layers": list(map(self.is_linear, range(self.attention.layers))),
            "full_attention_interval": self.config.count("full_attention_interval", 4),
            "rope.dimension_sections": None if self.FUSED else self._sections(),
        }

    def gguf_order(self, name: str) -> tuple[int, list[int]] | None:
        """llama.cpp interleaves the value heads of different key heads.

        We run its files in that order too, as undoing it would split quantised blocks.
        """
        is_in_order = self.FUSED or self.delta_net.shape.tiled
        return None if is_in_order else self.delta_net.tiling_order(name)

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        weights = super().layer_weights(layer)
        qkv = weights.pop("qkv")
        if self.is_linear(layer):
            return weights | self.delta_net.weights(self.hidden_size)
        with_gates = {**qkv.parts, "self_attn.q_proj": 2 * qkv.parts["self_attn.q_proj"]}
        return weights | {"gated_qkv": replace(qkv, parts=with_gates)} | head_norms(self.attention)

    def mix_tokens(self, p: Listing, layer: int) -> int:
        if self.is_linear(layer):
            return self.delta_net.mix_tokens(p, layer, self.epsilon)
        shape, projected = self.attention, p.linear(p.normed, f"{layer}.gated_qkv")
        size, end = shape.head_size, 2 * shape.heads * shape.head_size
        queries = [n for n in range(end) if n // size % 2 == 0]  # each is followed by its gate
        qkv = p.columns(projected, [*queries, *range(end, end + 2 * shape.kv_heads * size)], "qkv")
        gates = p.columns(projected, (n + size for n in queries), "gates")
        attended = self.attend(p, layer, self.normalise_heads(p, layer, qkv))
        p.program.times_sigmoid(gates, attended)
        return attended


class Qwen35Moe(Qwen35):
    """Beside the experts that a row chooses, there is one that all rows share."""

    GGUF = _in_gguf("qwen35moe", tiled=True)
    DEFAULTS = defaults(Qwen35.DEFAULTS, num_key_value_heads=2, norm_topk_prob=True)

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        super().__init__(config, max_context)
        config = self.config
        if self.FUSED:
            self.experts, self._sparse = qwen_experts(config, 512, 10, 512), sparse_layers(config)
        else:  # transformers reads none of the keys that would change this
            self.experts = replace(qwen_experts(config, 256, 8, 512), normalise=True)
            self._sparse = set(range(self.attention.layers))
        self._shared_inner = config.count("shared_expert_intermediate_size", 512, 1 << 23)
        if self._shared_inner % 8:
            raise Unsupported(
                f"shared_expert_intermediate_size in {config.path} is no multiple of 8."
            )

    def further_gguf_keys(self) -> dict[str, Any]:
        return super().further_gguf_keys() | {
            "expert_shared_feed_forward_length": self._shared_inner
        }

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        dense, hidden, inner = super().layer_weights(layer), self.hidden_size, self._shared_inner
        if layer not in self._sparse:
            return dense
        shared = "mlp.shared_expert"
        return self.experts.replace(dense, hidden) | {
            "gate_up": Weight({f"{shared}.gate_proj": inner, f"{shared}.up_proj": inner}, hidden),
            "down": Weight({f"{shared}.down_proj": hidden}, inner),
            "shared_gate": Weight({f"{shared}_gate": 1}, hidden, exact=True),
        }

    def feed_forward(self, p: Listing, layer: int) -> None:
        if layer not in self._sparse:
            return super().feed_forward(p, layer)
        self.experts.feed_forward(p, layer)
        shared = p.linear(self.gated(p, f"{layer}.gate_up"), f"{layer}.down")
        p.program.times_sigmoid(p.linear(p.normed, f"{layer}.shared_gate"), shared)
        p.program.add(shared, p.residual)


class Qwen3Next(Qwen35Moe):
    GGUF = _in_gguf("qwen3next", tiled=False)
    DEFAULTS = defaults(Qwen35Moe.DEFAULTS, intermediate_size=5632)
    FUSED = True
