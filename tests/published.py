"""Tiny checkpoints in the form in which their makers publish them, as other tools expect it."""

import io
import json
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import tiny

VOCAB = 768
TEXTS = [
    "The type's NAME isn't 1234567, (or 12.5) in camelCase.\n\n  Objects  are\tvalues: naïve 漢 🙂",
    "user\nx = (a + b)[10:200]  # 'quoted' TypeError\n",
]
_CORPUS = [*topics["types"][:6000].split("\n\n"), *(text[:-4] for text in TEXTS * 30)]

# As the makers' tokenizer.json files have them. Ollama knows some by these very characters.
_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SYMBOLS, _SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_LLAMA3 = _CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS
_MARKED = _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
_WORDS = {  # by llama.cpp's name
    "gpt-2": None,
    "llama-bpe": _LLAMA3,
    "lfm2": _LLAMA3,
    "qwen2": (_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS),
    "qwen35": (_CONTRACTION, *_MARKED),
    "tekken": (*_CASED, r"\p{N}", _SLASHES),
    "gpt-4o": (*(f"{word}{_CONTRACTION}?" for word in _CASED), r"\p{N}{1,3}", _SLASHES),
}
_OPENS = ("llama-bpe", "lfm2", "tekken", "gemma4")  # with a begin token
_SPECIAL = ["<bos>", "<eos>", "<unk>"]


def save_tokenizer(kind, folder):
    """Return a function that encodes as the maker's tokenizer does, with any begin token."""
    config = {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"}
    config["chat_template"] = "{{ bos_token }}" * (kind in _OPENS) + tiny.TEMPLATE
    config["tokenizer_class"] = "GPT2Tokenizer" if kind == "gpt-4o" else "PreTrainedTokenizerFast"
    if kind.startswith("qwen"):
        config["pad_token"] = "<eos>"  # or transformers adds a token
    if kind != "llama-bpe":  # Llama 3 says it only in tokenizer.json
        config["add_bos_token"] = kind in _OPENS or kind.startswith("sentencepiece")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if kind.startswith("sentencepiece"):
        return _sentencepiece(folder, pads_first_word=kind != "sentencepiece of Gemma")
    tokenizer = _gemma4() if kind == "gemma4" else _byte_level(kind)
    if kind in _OPENS:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<bos> $A", pair="<bos> $A <bos> $B", special_tokens=[("<bos>", 0)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


def _byte_level(kind):
    tokenizer = tokenizers.Tokenizer(models.BPE(ignore_merges=kind in _OPENS))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not _WORDS[kind])]
    if words := _WORDS[kind]:
        pattern = tokenizers.Regex("|".join([*words, _BLANKS]))
        steps.insert(0, pre_tokenizers.Split(pattern, "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    markers = ["<|start_header_id|>", "<|eot_id|>"] if kind == "llama-bpe" else []
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=_SPECIAL + markers,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def _gemma4():
    """BPE on characters, with a sign for the space, and bytes for whatever has no piece."""
    tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"\n+|\u2581?\w+"), "isolated")
    lone_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=_SPECIAL + lone_bytes, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    spec = json.loads(tokenizer.to_str())
    spec |= {"added_tokens": spec["added_tokens"][: len(_SPECIAL)], "pre_tokenizer": None}
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _sentencepiece(folder, pads_first_word):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=VOCAB,
        byte_fallback=True,
        add_dummy_prefix=pads_first_word,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
        **{f"{role}_id": token for token, role in enumerate(("bos", "eos", "unk"))},
        **{f"{role}_piece": f"<{role}>" for role in ("bos", "eos", "unk")},
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    spellings = [{"id": n, "content": piece, "special": True} for n, piece in enumerate(_SPECIAL)]
    # Converters read only the special tokens from this file, where the other one exists.
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": spellings, "model": {}}))
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return lambda text: processor.encode(text, add_bos=True)


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_WRAPPERS = {
    "gemma3": {"vision_config": _VISION, "mm_tokens_per_image": 4},
    "gemma4": {},
    "gemma4_unified": {},
    "mistral3": {"vision_config": _VISION | {"head_dim": 8}},
    "qwen3_5": {"vision_config": _QWEN_VISION | {"out_hidden_size": 64}},
    "qwen3_5_moe": {"vision_config": _QWEN_VISION | {"out_hidden_size": 64}},
}


def wrapped(text_model, wrapper):
    """Put a language model into one that also sees images."""
    tied = text_model.config.tie_word_embeddings
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text_model.config, tie_word_embeddings=tied, **_WRAPPERS[wrapper]
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    model.model.language_model, model.lm_head = text_model.model, text_model.lm_head
    return model.eval()


def save_model(model, folder, fp8=False, **config):
    """Save in bfloat16, and change the model to what was saved. `config` adds to config.json."""
    for buffer in (b for name, b in model.named_buffers() if name.endswith(("_bias", "_scalar"))):
        buffer.copy_(buffer.bfloat16())
    tiny.rounded(model).save_pretrained(folder)
    tensors = {n: t.bfloat16() for n, t in load_file(folder / "model.safetensors").items()}
    if model.config.model_type == "gpt_oss":
        to_mxfp4(model, tensors)
        config["quantization_config"] = {"quant_method": "mxfp4"}
    if fp8:
        to_fp8(model, tensors)
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    # transformers 4 kept RoPE's settings under other keys, and Ollama reads only those.
    saved = json.loads((folder / "config.json").read_text())
    if "rope_theta" in (rope := saved.get("rope_parameters") or {}):
        saved |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if rope["rope_type"] != "default":
            saved["rope_scaling"] = rope | {"type": rope["rope_type"]}
    saved.get("text_config", saved).update(config)
    (folder / "config.json").write_text(json.dumps(saved))


def to_fp8(model, tensors):
    """Round the layers' matrices to FP8, with a scale for each, as Ministral 3 has them."""
    for number, (name, weight) in enumerate(model.named_parameters()):
        if "_proj" in name:
            scale = torch.tensor(2.0 ** -(5 + number % 4))
            tensors[name] = (weight.data / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale
            weight.data = tensors[name].float() * scale


def to_mxfp4(model, tensors):
    """Give gpt-oss random experts in MXFP4: among `tensors`, and as floats in the model."""
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), generator=random).byte()
            scales = torch.randint(120, 124, shape, generator=random).byte()
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
