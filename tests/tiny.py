"""Tiny random checkpoints, written by `transformers` and `tokenizers`."""

import copy
import functools
import json
import re
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

torch.set_num_threads(1)  # two workers share the cores

VOCAB = 320
END = 1
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_level_tokenizer(topic="types"):
    return tokenizers.Tokenizer.from_str(_trained_on(topic))


@functools.cache
def _trained_on(topic):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([topics[topic][:4000]], trainer)
    return tokenizer.to_str()


def sentencepiece_tokenizer():
    """Built as Llama 2's is: a sign for the space, and bytes for whatever has no piece."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "a", "\u2581a"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("\u2581", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


def random_model(family, noise=0.0, **overrides):
    """Weights, norms and biases are all random. With noise, the model is a near copy."""
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "rope_theta": 500.0,
        "bos_token_id": 0,
        "eos_token_id": END,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomised(model, noise)


random_llama = functools.partial(random_model, "llama")


def random_gpt2(**overrides):
    settings = {"vocab_size": VOCAB, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
    config = transformers.GPT2Config(**settings | overrides, bos_token_id=0, eos_token_id=END)
    return randomised(transformers.GPT2LMHeadModel(config))


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
PHI3_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 3.0, 4.0, 5.0, 6.0],
}
_GEMMA = {"head_dim": 32, "sliding_window": 20, "query_pre_attn_scalar": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 64}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 20,
    "final_logit_softcapping": 4.0,
}
_LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
QUIRKS = {  # each family with all that sets it apart
    "llama": {"rope_scaling": LLAMA3_ROPE},
    "mistral": {"sliding_window": 20},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA
    | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT,
    "gemma4_text": _GEMMA4
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "lfm2": _LFM | {"block_multiple_of": 32},
    "lfm2_moe": _LFM | _EXPERTS | {"num_dense_layers": 1},
    "lfm3": _LFM
    | {
        "layer_types": ["conv", "full_attention", "sliding_attention"],
        "head_dim": 32,
        "sliding_window": 20,
    },
    "gpt_oss": {
        "head_dim": 32,
        "num_local_experts": 6,
        "sliding_window": 20,
        "rope_parameters": YARN | {"truncate": False},
    },
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "smollm3": {"num_hidden_layers": 4},
    "phi3": {
        "rope_scaling": PHI3_ROPE,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 64,
    },
}
RANDOM_MODELS = {"gpt2": random_gpt2} | {
    family: functools.partial(random_model, family, **quirks) for family, quirks in QUIRKS.items()
}


_DRAWN_APART = {  # by the end of a name: a mean and a spread
    "A_log": (-2.5, 1.5),  # so that some heads forget at once, and some hardly ever
    "dt_bias": (0, 1),
    "conv1d.weight": (0, 0.5),
    "conv.conv.weight": (0, 0.5),
    "linear_attn.norm.weight": (1, 0.12),
    "sinks": (1, 1),
    "scale": (1, 0.12),
    "layer_scalar": (1, 0.12),
}


def _usual_draw(name, family):
    is_gain = "norm" in name or bool(re.search(r"ln_.\.weight", name))
    adds_one = family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
    return is_gain and not adds_one, 0.3 if "embed" in name or "head" in name else 0.12


def randomised(model, noise=0.0):
    values, changes = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    buffers = [pair for pair in model.named_buffers() if pair[0].endswith(("_bias", "_scalar"))]
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *buffers]:
            drawn = torch.randn(weight.shape, generator=values)
            drawn += noise * torch.randn(weight.shape, generator=changes)
            apart = [draw for end, draw in _DRAWN_APART.items() if name.endswith(end)]
            has_own = apart and "mamba" not in model.config.model_type
            mean, spread = apart[0] if has_own else _usual_draw(name, model.config.model_type)
            weight.copy_(drawn * spread + mean)
    return model.eval()


def rounded(model):
    """Keep float32 arithmetic, but on weights that bfloat16 holds exactly."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model


def save(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def shuffled(source, folder):
    """Save a copy of a checkpoint with other token ids, and its embeddings moved to match."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    new_id = torch.randperm(model.config.vocab_size, generator=torch.Generator().manual_seed(0))
    for table in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        table.data = table.data[new_id.argsort()]
    new_id = new_id.tolist()
    for config in (model.config, model.generation_config):
        config.bos_token_id, config.eos_token_id = (
            new_id[config.bos_token_id],
            new_id[config.eos_token_id],
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    spec["model"]["vocab"] = {piece: new_id[old] for piece, old in spec["model"]["vocab"].items()}
    for added in spec["added_tokens"]:
        added["id"] = new_id[added["id"]]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
