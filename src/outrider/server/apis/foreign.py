"""Fields that clients send because other engines have them: Ollama, llama.cpp, vLLM and others."""

from typing import Any

from outrider.server.errors import ApiError, Json

# Samplers and switches that we lack, each with the values at which it does nothing.
_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "typical", "typ_p", "tfs_z", "tfs", "length_penalty"), (1,)),
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "top_a", "dry_multiplier"), (0,)),
    **dict.fromkeys(("xtc_probability", "dynatemp_range", "smoothing_factor", "n_probs"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "n_indent"), (0,)),
    **dict.fromkeys(("top_n_sigma", "nsigma", "t_max_predict_ms", "min_keep"), (0, -1)),
    **dict.fromkeys(("use_beam_search", "early_stopping", "dynamic_temperature"), (False,)),
    **dict.fromkeys(
        ("include_stop_str_in_output", "return_tokens", "post_sampling_probs"), (False,)
    ),
    **dict.fromkeys(("grammar", "guided_grammar", "guided_regex", "negative_prompt"), ("",)),
    **dict.fromkeys(("guided_choice", "bad_words", "lora", "logits_processors"), ([],)),
    "parse_tool_calls": (True,),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
}
_CANNOT_AFFECT_THE_ANSWER = {
    *("metadata", "store", "service_tier", "verbosity", "usage"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control"),
    *("keep_alive", "timings_per_token", "id_slot", "n_keep", "request_id"),
    *("priority", "provider", "transforms", "extra_body", "extra_headers", "timeout", "ttl"),
    *("promptCacheKey", "reasoningSummary", "textVerbosity", "client_metadata", "session_id"),
    *("spaces_between_special_tokens", "n_cache_reuse", "backend_sampling", "penalize_newline"),
    # How Ollama loads a model. A prompt that does not fit our context gets an error.
    *("num_ctx", "num_batch", "num_gpu", "num_thread", "num_keep", "main_gpu", "low_vram"),
    *("use_mmap", "use_mlock", "numa", "f16_kv"),
    # The settings of samplers that must be off.
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "dry_base"),
    *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
}
_LIMITS = ("n_predict", "num_predict", "max_new_tokens")  # where any negative number is no limit
_OUR_NAMES = {"random_seed": "seed", "min_new_tokens": "min_tokens", "stop_sequences": "stop"}
_SCHEMAS = ("format", "json_schema", "guided_json")


def refuse_what_we_lack(values: Json) -> None:
    """Take out the fields of what we lack, unless one would change the answer."""
    for name in _OFF.keys() & values.keys():
        if (value := values.pop(name)) is not None and value not in _OFF[name]:
            off = f", or set it to {_OFF[name][0]!r}".lower() if _OFF[name] else ""
            message = f"{name} is not supported, and would change the answer. Leave it out{off}."
            raise ApiError(message, name, code="unsupported_parameter")


def rename_as_openais(values: Json) -> None:
    """Give the fields of a completion the names that we know. A field with that name wins."""
    if not isinstance(options := values.pop("options", None), dict | None):
        raise ApiError("options must be an object.", "options")
    renamed = dict(options or {})
    for name, value in list((renamed | values).items()):
        if name in _LIMITS and value is not None:
            if values.get("max_completion_tokens") is None:
                renamed["max_tokens"] = -1 if isinstance(value, int) and value < 0 else value
        elif name in _OUR_NAMES:
            renamed[_OUR_NAMES[name]] = value
        elif name in _SCHEMAS and value not in ("", None):
            if not (isinstance(value, dict) or value == "json"):
                raise ApiError(f'{name} must be a JSON schema, or "json".', name)
            described = {"type": "json_schema", "json_schema": {"schema": value}}
            renamed["response_format"] = {"type": "json_object"} if value == "json" else described
    values |= {name: value for name, value in renamed.items() if values.get(name) is None}
    for name in (*_LIMITS, *_OUR_NAMES, *_SCHEMAS, *_CANNOT_AFFECT_THE_ANSWER):
        values.pop(name, None)
