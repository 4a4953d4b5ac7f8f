"""How an architecture describes the way that GGUF files store it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from outrider.files.config import Config

KEYS = {  # GGUF's keys that most families have, each with its name in config.json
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


@dataclass(frozen=True)
class GgufFamily:
    """How GGUF stores one family. Each architecture has one as its `GGUF`."""

    name: str  # the value of general.architecture
    interleaves_rope: bool = False  # whether the rows of queries and keys are reordered
    norm_offset: int = 0  # what has been added to the weights of norms
    keys: Mapping[str, str] = field(default_factory=lambda: KEYS)
    # Returns the settings that GGUF has no key for, from the other settings and the tensors' names.
    implied: Callable[[Config, Collection[str]], dict[str, Any]] = lambda config, tensors: {}
    # Maps a checkpoint's tensor names, without "model." or "model.layers.N.", to GGUF's. Where it
    # is given, any tensor that it lacks is named as the `gguf` package names it for Qwen 3.
    names: Mapping[str, str] = field(default_factory=dict)
    # Tells whether a file may hold this tensor although the model never reads it.
    unused: Callable[[Config, str], bool] = lambda config, tensor: False


def weight_names(names: Mapping[str, str]) -> dict[str, str]:
    """From the names of modules, in a checkpoint and in GGUF, to those of their weights."""
    return {f"{module}.weight": f"{stored}.weight" for module, stored in names.items()}
