"""From GGUF's metadata to a checkpoint's config."""

from collections.abc import Callable, Collection
from typing import Any

from outrider.architectures import ARCHITECTURES, NOT_NATIVE
from outrider.architectures.gguf_family import KEYS, GgufFamily
from outrider.errors import Unsupported
from outrider.files.config import Config, damaged

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_YARN_KEYS = {
    "rope.scaling.factor": "factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "rope.scaling.attn_factor": "further_factor",
}
# The keys beside a family's own that we understand. A file that sets any other is refused.
_OTHER_KEYS = {
    *("vocab_size", "attention.value_length", "attention.causal", "rope.dimension_count"),
    *("rope.scaling.type", "rope.scaling.finetuned", *_YARN_KEYS),
    "rope.scaling.yarn_ext_factor",  # which neither transformers nor llama.cpp reads
}
STILL = 1e30  # as a divisor of RoPE's frequency, it marks a pair that does not turn


def family_of(metadata: Config) -> tuple[str, GgufFamily]:
    """Return a file's model_type and family. Of those that share a name, the first is taken."""
    name = metadata.get("general.architecture")
    for model_type, architecture in ARCHITECTURES.items():
        if architecture.GGUF.name == name:
            return model_type, architecture.GGUF
    raise Unsupported(
        f"{metadata.path} has the architecture {str(name)[:40]!r}, which the native backend lacks."
    )


def outline_of(metadata: Config, why: Unsupported) -> Config:
    """Return the little that is read of a file which only llama.cpp can run."""
    name = metadata.get("general.architecture")
    if not isinstance(name, str):
        raise damaged(metadata.path, "it names no architecture")
    tokens = metadata.get("tokenizer.ggml.tokens")
    values = {
        "model_type": name,
        "max_position_embeddings": metadata.get(f"{name}.context_length") or None,
        "hidden_size": metadata.get(f"{name}.embedding_length"),
        "vocab_size": len(tokens) if isinstance(tokens, list) else None,
    }
    return Config(metadata.path, values | {NOT_NATIVE: str(why)})


def config_of(
    metadata: Config, tensors: Collection[str], vector: Callable[[str], list[float]]
) -> Config:
    model_type, family = family_of(metadata)
    path, prefix, keys = metadata.path, f"{family.name}.", family.keys
    items = metadata.values.items()
    own = Config(path, {k.removeprefix(prefix): v for k, v in items if k.startswith(prefix)})
    for key in sorted(own.values.keys() - KEYS.keys() - keys.keys() - _OTHER_KEYS):
        if own.get(key) and not key.startswith(("vision.", "audio.", "mm.")):
            raise Unsupported(f"{path} sets {prefix}{key[:80]}, which the native backend lacks.")
    if any(key.startswith("prism.hadamard.") for key in metadata.values):
        raise Unsupported(
            f"{path} has rotated weights (prism.hadamard), which the native backend lacks."
        )

    width = own.count("embedding_length") // own.count("attention.head_count")
    size = own.count("attention.key_length", width)
    if own.count("attention.value_length", size) != size:
        raise Unsupported(
            f"{path} has values and keys of two lengths, which the native backend lacks."
        )
    values = {name: own.get(key) for key, name in keys.items() if key in own.values}
    tokens = metadata.get("tokenizer.ggml.tokens")
    values["vocab_size"] = own.get("vocab_size", len(tokens) if isinstance(tokens, list) else None)
    values.setdefault("num_key_value_heads", own.get("attention.head_count"))
    values |= {
        "model_type": model_type,
        "head_dim": size,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "norm_topk_prob": True,
        "partial_rotary_factor": own.count("rope.dimension_count", size) / size,
        "rope_scaling": _rope_scaling(own, {n: vector(n) for n in ROPE_TENSORS if n in tensors}),
    }
    return Config(path, values | family.implied(Config(path, values), tensors))


def _rope_scaling(own: Config, factors: dict[str, list[float]]) -> dict[str, Any]:
    kind = own.get("rope.scaling.type", "none")
    if factors and kind in ("none", "longrope"):
        always, short, long = map(factors.get, ROPE_TENSORS)
        turning = always.count(1) if always else 0
        if always and turning < len(always) and min(always[turning:]) > STILL / 2:
            share = (turning + 0.5) / len(always)  # the half survives rounding down to whole pairs
            return {"rope_type": "proportional", "partial_rotary_factor": share}
        return {
            "rope_type": "longrope",
            "short_factor": always or short,
            "long_factor": always or long,
            "attention_factor": own.get("rope.scaling.attn_factor", 1),
        }
    if kind == "yarn":
        given = {name: own.get(key) for key, name in _YARN_KEYS.items() if key in own.values}
        # The converter writes two settings to one key. transformers' `attention_factor` is the
        # whole magnitude, which YaRN never takes below 1. DeepSeek's `attn_factor` is below 1,
        # and neither transformers nor llama.cpp applies it.
        if own.number("rope.scaling.yarn_attn_factor", 1, 0, 1e3) < 1:
            del given["attention_factor"]
        return given | {"rope_type": kind, "mscale": 1}
    return {
        "rope_type": "default" if kind == "none" else kind,
        "factor": own.get("rope.scaling.factor"),
    }
