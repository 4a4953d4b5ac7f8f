"""An architecture and its sampling defaults, as GGUF's metadata."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np

from outrider.architectures import ARCHITECTURES
from outrider.architectures.llama import Llama
from outrider.architectures.protocol import Architecture
from outrider.architectures.rope import rope_of, yarn_magnitude, yarn_stretch
from outrider.chat.model_defaults import model_defaults
from outrider.errors import OutriderError
from outrider.files.config import Config
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf import generation, settings

Factors = dict[str, list[float]]  # RoPE's divisors, which GGUF stores as tensors


def model_metadata(
    checkpoint: Checkpoint, model: Architecture, tensors: Collection[str], with_mtp: bool
) -> tuple[dict[str, Any], Factors]:
    """`tensors` names those that the file will have."""
    shape, name = model.attention, model.GGUF.name
    own: dict[str, Any] = {
        "block_count": shape.layers + with_mtp,
        "nextn_predict_layers": 1 if with_mtp else None,
        "context_length": model.max_context,
        "embedding_length": model.hidden_size,
        "feed_forward_length": model.inner,
        "attention.head_count": shape.heads,
    }
    factors: Factors = {}
    if isinstance(model, Llama):
        own |= {key: value or None for key, value in _llama(model).items()}
        own |= _rope(model, factors) | model.further_gguf_keys()
    else:
        own["attention.layer_norm_epsilon"] = model.epsilon
    if with_mtp:  # llama.cpp wants an entry for that layer too
        own["attention.recurrent_layers"].append(False)
    metadata = {f"{name}.{key}": value for key, value in own.items() if value is not None}
    metadata |= {"general.architecture": name, f"{name}.vocab_size": model.vocab_size}
    _check_reads_back(checkpoint, model, metadata, factors, tensors)
    return metadata, factors


def _llama(model: Llama) -> dict[str, Any]:
    shape, config = model.attention, model.config
    own = {
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": model.epsilon,
        "attention.sliding_window": max(rule.window for rule in model.rules),
        "attn_logit_softcapping": model.rules[0].cap,
        "final_logit_softcapping": config.number("final_logit_softcapping", 0, 0, 1e9),
    }
    if experts := getattr(model, "experts", None):
        own["expert_count"], own["expert_used_count"] = experts.count, experts.chosen
        own["expert_feed_forward_length"] = experts.inner
    return own


def _rope(model: Llama, factors: Factors) -> dict[str, Any]:
    windows = [rule.window for rule in model.rules]
    layer = windows.index(min(windows))
    rope, rule = model.rope(layer), model.rules[layer]
    theta, kind = float(rope.get("rope_theta", 10_000)), rope.get("rope_type")
    own = {"rope.freq_base": theta, "rope.dimension_count": 2 * len(rule.frequencies) or None}
    if kind == "linear":
        return own | {"rope.scaling.type": kind, "rope.scaling.factor": float(rope.get("factor"))}
    if kind == "yarn":
        return own | _yarn(rope, rule.magnitude)
    always, short, long = settings.ROPE_TENSORS
    if kind == "proportional":
        factors[always] = [1.0 if frequency else settings.STILL for frequency in rule.frequencies]
    elif kind == "llama3":
        unscaled = Config(rope.path, rope.values | {"rope_type": "default"})
        plain = rope_of(unscaled, model.attention.head_size, 1).frequencies
        factors[always] = np.divide(plain, rule.frequencies).tolist()
    elif kind != "default":
        factors |= {short: rope.get("short_factor"), long: rope.get("long_factor")}
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        own["rope.scaling.attn_factor"] = rule.magnitude
    return own


def _yarn(rope: Config, magnitude: float) -> dict[str, Any]:
    original, factor = yarn_stretch(rope)
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": magnitude / yarn_magnitude(factor),
        "rope.scaling.yarn_beta_fast": float(rope.get("beta_fast") or 32),
        "rope.scaling.yarn_beta_slow": float(rope.get("beta_slow") or 1),
        "rope.scaling.yarn_truncate": bool(rope.get("truncate", True)),
    }


def _check_reads_back(
    checkpoint: Checkpoint,
    model: Architecture,
    metadata: dict[str, Any],
    factors: Factors,
    tensors: Collection[str],
) -> None:
    """GGUF has no key for some of a config's choices, and would silently give another model."""
    described = Config(checkpoint.config.path, metadata)
    config = settings.config_of(described, {*factors, *tensors}, factors.__getitem__)
    again = ARCHITECTURES[config.get("model_type")](config, None)
    ours, theirs = (
        np.concatenate([np.hstack(rule) for rule in each.rules]) for each in (model, again)
    )
    same_rules = len(ours) == len(theirs) and np.allclose(ours, theirs, atol=0)
    ours_routed, theirs_routed = (
        (getattr(each, "experts", None), [name for name in each.weights() if "router" in name])
        for each in (model, again)
    )
    if not same_rules or ours_routed != theirs_routed:
        what = "experts" if same_rules else "windows, RoPE or scale of attention"
        raise OutriderError(f"GGUF cannot express the {what} of {checkpoint.short_name}.")


def sampling_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    defaults = vars(model_defaults(checkpoint.generation))
    values = {generation.PREFIX + key: defaults[name] for key, name in generation.KEYS.items()}
    others = {
        name: value
        for name, value in defaults.items()
        if value is not None and name not in generation.KEYS.values()
    }
    values[generation.OTHERS_KEY] = json.dumps(others) if others else None
    values[generation.SUPPRESS_KEY] = checkpoint.generation.token_ids("suppress_tokens") or None
    return {key: value for key, value in values.items() if value is not None}
