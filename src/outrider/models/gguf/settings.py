"""From GGUF's metadata to a checkpoint's config."""

from collections.abc import Callable, Collection
from typing import Any

from outrider.errors import OutriderError
from outrider.models.config import Config

FAMILIES = {  # GGUF's architecture for each model_type; in the other direction, the first
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma3": "gemma3",
    "phi3": "phi3",
    "smollm3": "smollm3",
    "gpt2": "gpt2",
}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
GPT2_KEYS = {
    "block_count": "n_layer",
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_READ_APART = {"vocab_size", "attention.value_length", "rope.dimension_count", "rope.scaling.type"}
_READ_APART |= {"rope.scaling.factor", "rope.scaling.attn_factor", "rope.scaling.finetuned"}
_LARGEST_GEMMA = {"gemma2": 46, "gemma3": 62}  # its layers. It alone scales scores otherwise.


def config_of(
    metadata: Config, tensors: Collection[str], vector: Callable[[str], list[float]]
) -> Config:
    architecture, path = metadata.get("general.architecture"), metadata.path
    family = next((ours for ours, name in FAMILIES.items() if name == architecture), None)
    if family is None:
        known = ", ".join(dict.fromkeys(FAMILIES.values()))
        raise OutriderError(
            f"{path} has the architecture {str(architecture)[:40]!r}. From GGUF we run: {known}."
        )
    prefix, keys = f"{architecture}.", GPT2_KEYS if family == "gpt2" else KEYS
    items = metadata.values.items()
    own = Config(path, {k.removeprefix(prefix): v for k, v in items if k.startswith(prefix)})
    for key in sorted(own.values.keys() - KEYS.keys() - keys.keys() - _READ_APART):
        if own.get(key) and not key.startswith(("vision.", "mm.")):
            raise OutriderError(f"{path} sets {prefix}{key[:80]}, which is not run.")

    width = own.count("embedding_length") // own.count("attention.head_count")
    size = own.count("attention.key_length", width)
    if own.count("attention.value_length", size) != size:
        raise OutriderError(f"{path} has values and keys of different lengths, which is not run.")
    values = {name: own.get(key) for key, name in keys.items() if key in own.values}
    tokens = metadata.get("tokenizer.ggml.tokens")
    values["vocab_size"] = own.get("vocab_size", len(tokens) if isinstance(tokens, list) else None)
    values.setdefault("num_key_value_heads", own.get("attention.head_count"))
    if family == "llama" and (own.get("expert_count") or own.get("attention.sliding_window")):
        family = "mixtral" if own.get("expert_count") else "mistral"
    if architecture in _LARGEST_GEMMA:
        largest = own.get("block_count") == _LARGEST_GEMMA[architecture]
        values["query_pre_attn_scalar"] = width if largest else size
    values |= {
        "model_type": family,
        "head_dim": size,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "norm_topk_prob": True,
        "partial_rotary_factor": own.count("rope.dimension_count", size) / size,
        "rope_scaling": _rope_scaling(own, {n: vector(n) for n in ROPE_TENSORS if n in tensors}),
    }
    return Config(path, values)


def _rope_scaling(own: Config, factors: dict[str, list[float]]) -> dict[str, Any] | None:
    kind = own.get("rope.scaling.type", "none")
    if factors and kind in ("none", "longrope"):
        always, short, long = map(factors.get, ROPE_TENSORS)
        return {
            "rope_type": "longrope",
            "short_factor": always or short,
            "long_factor": always or long,
            "attention_factor": own.get("rope.scaling.attn_factor", 1),
        }
    return None if kind == "none" else {"rope_type": kind, "factor": own.get("rope.scaling.factor")}
