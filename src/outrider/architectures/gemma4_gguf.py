"""How GGUF stores Gemma 4."""

import re
from collections.abc import Collection
from typing import Any

from outrider.architectures.gguf_family import KEYS, GgufFamily, weight_names
from outrider.architectures.rope import FULL, SLIDING, sections_in_gguf
from outrider.files.config import Config

_KEYS = KEYS | {
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "attention.key_length_swa": "sliding_head_dim",
    "attention.value_length_swa": "sliding_value_dim",  # unread: it must equal the keys' size
    "rope.dimension_count_swa": "sliding_rope_dim",
    "expert_used_count": "top_k_experts",
    "expert_count": "num_experts",
}
_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
} | weight_names(
    {
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
    }
)


def _implied(config: Config, tensors: Collection[str]) -> dict[str, Any]:
    layers = config.count("num_hidden_layers", most=1024)
    slides = config.per_layer("sliding_window_pattern", layers)
    kv_heads = config.per_layer("num_key_value_heads", layers)
    inner = config.per_layer("intermediate_size", layers)
    sizes = config.count("head_dim"), config.count("sliding_head_dim")
    rope = sections_in_gguf(config)
    rope[SLIDING]["partial_rotary_factor"] = config.count("sliding_rope_dim", sizes[1]) / sizes[1]
    first_full = slides.index(0) if 0 in slides else 0
    return {
        "layer_types": [SLIDING if flag else FULL for flag in slides],
        "head_dim": sizes[1],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(n): {"head_dim": sizes[bool(slides[n])], "num_key_value_heads": kv_heads[n]}
            for n in range(layers)
        },
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in tensors,
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
        "vocab_size_per_layer_input": config.get("vocab_size"),
        "rope_parameters": rope,
        "rope_scaling": None,
    }


def _unused(config: Config, tensor: str) -> bool:
    """Layers that share keys and values may still have the weights for their own."""
    found = re.fullmatch(r"blk\.(\d{1,4})\.attn_(k|v|k_norm)\.weight", tensor)
    first_shared = config.count("num_hidden_layers") - config.get("num_kv_shared_layers", 0)
    return bool(found and int(found[1]) >= first_shared)


GEMMA4 = GgufFamily("gemma4", keys=_KEYS, implied=_implied, names=_NAMES, unused=_unused)
