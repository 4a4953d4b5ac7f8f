"""From GGUF's tokenizer to a tokenizer.json, and back."""

import json
from pathlib import Path
from typing import Any

from gguf import TokenType

from outrider.errors import OutriderError
from outrider.models.config import Config, damaged

PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n%s]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+%s|{_LEAD}{_UPPER}+{_LOWER}*%s"
_LLAMA3 = _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}" + _REST % ""
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_DIGITS = "digits"

# A file only names its pre-tokenizer. Each is a pattern, or GPT-2's own after nothing or digits.
_SPLITS = {
    "gpt-2": None,
    "smollm": _DIGITS,
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "dbrx": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": _CASED % ("", "") + r"|\p{N}" + _REST % "/",
    "gpt-4o": _CASED % ((_CONTRACTION + "?",) * 2) + r"|\p{N}{1,3}" + _REST % "/",
}
_WHOLE_WORDS = ("llama-bpe", "llama3", "llama-v3", "tekken")  # which also open with a token
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token"}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)


def end_tokens(metadata: Config) -> list[int]:
    keys = (f"{PREFIX}{role}_token_id" for role in ("eos", "eot", "eom"))
    named = [token for key in keys for token in metadata.token_ids(key)]
    return named + [t for t, piece in enumerate(_list(metadata, "tokens", str)) if piece in _ENDS]


def tokenizer_files(metadata: Config) -> dict[str, dict[str, Any]]:
    """Return the content of each file, with tokenizer.json last."""
    pieces, kind = _list(metadata, "tokens", str), metadata.get(f"{PREFIX}model")
    types = _list(metadata, "token_type", int, len(pieces)) or [TokenType.NORMAL] * len(pieces)
    ids: dict[str, int] = {}
    for token, piece in enumerate(pieces):
        ids[f"[same as {ids[piece]}: {token}]" if piece in ids else piece] = token
    roles = {
        role: pieces[token]
        for key, role in _ROLES.items()
        for token in metadata.token_ids(f"{PREFIX}{key}_token_id")
        if token < len(pieces)
    }
    if kind not in ("gpt2", "llama"):
        raise OutriderError(
            f"{metadata.path} has a tokenizer of the kind {str(kind)[:40]!r}, which is not read. "
            "Name a tokenizer.json with tokenizer."
        )
    spec = _byte_level(metadata) if kind == "gpt2" else _sentencepiece(metadata, ids, len(pieces))
    spec["model"] |= {"type": "BPE", "vocab": ids}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec["added_tokens"] = [
        {"id": token, "content": piece, "special": types[token] in _SPECIAL, **plain}
        for piece, token in ids.items()
        if types[token] in (*_SPECIAL, TokenType.USER_DEFINED)
    ]
    usual = kind == "llama" or metadata.get(f"{PREFIX}pre") in _WHOLE_WORDS
    if metadata.get(f"{PREFIX}add_bos_token", usual) and (first := roles.get("bos_token")):
        steps = [{"SpecialToken": {"id": first, "type_id": 0}}]
        steps += [{"Sequence": {"id": "A", "type_id": 0}}]
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": steps,
            "pair": steps,
            "special_tokens": {first: {"id": first, "ids": [ids[first]], "tokens": [first]}},
        }
    config = roles | {"chat_template": metadata.get("tokenizer.chat_template")}
    return {"tokenizer_config.json": config, "tokenizer.json": spec}


def _byte_level(metadata: Config) -> dict[str, Any]:
    if (name := str(metadata.get(f"{PREFIX}pre"))) not in _SPLITS:
        raise OutriderError(
            f"{metadata.path} has the unknown pre-tokenizer {name[:40]!r}. "
            "Name the model's tokenizer.json with tokenizer."
        )
    split = _SPLITS[name]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps: list[dict[str, Any]] = [to_bytes | {"use_regex": split in (None, _DIGITS)}]
    if split == _DIGITS:
        steps.insert(0, {"type": "Digits", "individual_digits": True})
    elif split:
        isolated = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps.insert(0, isolated | {"pattern": {"Regex": split}})
    merges = [merge.split(" ", 1) for merge in _list(metadata, "merges", str)]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": to_bytes,
        "model": {"merges": merges, "ignore_merges": name in _WHOLE_WORDS},
    }


def _sentencepiece(metadata: Config, ids: dict[str, int], size: int) -> dict[str, Any]:
    """SentencePiece joins the neighbours that make the best piece, so any split is a merge."""
    scores = _list(metadata, "scores", float, size) or [0.0] * size
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ids, key=lambda piece: -scores[ids[piece]])
        for cut in range(1, min(len(piece), 256))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    normalizers: list[object] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[object] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if metadata.get(f"{PREFIX}add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True},
    }


def _list(metadata: Config, key: str, kind: type, length: int | None = None) -> list[Any]:
    items = metadata.get(PREFIX + key, [])
    fits = isinstance(items, list) and all(isinstance(item, kind) for item in items)
    if not fits or (items and length not in (None, len(items))):
        raise damaged(metadata.path, f"{PREFIX}{key} has the wrong type or length")
    return list(items)


def metadata_of(path: Path, size: int, pads_first_word: bool) -> dict[str, Any]:
    """Describe a tokenizer.json for a model with `size` rows, by the keys after PREFIX."""
    spec = Config.read(path)
    model, added = spec.section("model"), spec.get("added_tokens", [])
    byte_level = "ByteLevel" in json.dumps(spec.get("decoder"))
    if model.get("type", "BPE") != "BPE" or not (byte_level or model.get("byte_fallback")):
        raise OutriderError(
            f"{path} is not byte-level or SentencePiece BPE, so GGUF cannot hold it."
        )
    pieces, types = [f"[PAD{token}]" for token in range(size)], [TokenType.UNUSED] * size
    entries = [(token, piece, TokenType.NORMAL) for piece, token in model.get("vocab").items()]
    for each in added:
        kind = TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
        entries.append((each["id"], each["content"], kind))
    for token, piece, kind in entries:
        if token < size:
            lone_byte = not byte_level and len(piece) == 6 and piece.startswith("<0x")
            pieces[token], types[token] = piece, TokenType.BYTE if lone_byte else kind
    merges = [m.split(" ", 1) if isinstance(m, str) else m for m in model.get("merges")]
    values: dict[str, Any] = {"tokens": pieces, "token_type": list(map(int, types))}
    if byte_level:
        name = _split_name(spec, bool(model.get("ignore_merges")))
        return values | {"model": "gpt2", "pre": name, "merges": list(map(" ".join, merges))}
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(piece, len(merges))) for piece in pieces]
    return values | {"model": "llama", "scores": scores, "add_space_prefix": pads_first_word}


def _split_name(spec: Config, whole_words: bool) -> str:
    first = spec.section("pre_tokenizer").values
    first = (first.get("pretokenizers") or [first])[0]
    kind, pattern = first.get("type"), first.get("pattern", {}).get("Regex", "")
    split = None if kind == "ByteLevel" else _DIGITS if kind == "Digits" else pattern
    names = [name for name, known in _SPLITS.items() if known == split]
    if not names:
        raise OutriderError(f"{spec.path} has a pre-tokenizer that we know no GGUF name for.")
    return min(names, key=lambda name: (name in _WHOLE_WORDS) != whole_words)
