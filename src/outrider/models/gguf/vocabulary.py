"""From a GGUF file's tokenizer to a tokenizer.json, as llama.cpp would read it."""

import logging
import re
from typing import Any

from gguf import TokenType

from outrider.errors import OutriderError
from outrider.files.config import Config, damaged
from outrider.models.gguf.pretokenizers import PRE_TOKENIZERS, PreTokenizer

log = logging.getLogger("outrider")

PREFIX = "tokenizer.ggml."
STRIP_KEY = "tokenizer.outrider.{}_token_ids"  # ours: the tokens that have lstrip, or rstrip
SPACE = "\u2581"
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")

_LEFT_TO_LLAMA_CPP = PreTokenizer((), whole_words=True)  # see llama_splitter.py
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file names none
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>",
}
# Tokens that end a fill-in-the-middle answer. If the file names none, these spellings count.
_FILL_IN_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}


def end_tokens(metadata: Config) -> set[int]:
    """Return the tokens at which llama.cpp or Ollama ends an answer."""
    pieces = _list(metadata, "tokens", str)
    named = (_role_token(metadata, role) for role in ("eos", "eot", "eom", *_FILL_IN_ENDS))
    listed = metadata.token_ids(f"{PREFIX}eos_token_ids")  # by Ollama
    ends = {token for token in (*named, *listed) if token is not None}
    return _spelt_as_ends(metadata, pieces) | ends


def _spelt_as_ends(metadata: Config, pieces: list[str]) -> set[int]:
    spellings = set(_ENDS)
    if metadata.get(f"{PREFIX}pre") == "flint":
        spellings |= {"<|user|>", "<|observation|>"}
    for role, usual in _FILL_IN_ENDS.items():
        spellings.update(usual if _role_token(metadata, role) is None else ())
    ends = {piece: token for token, piece in enumerate(pieces) if piece in spellings}
    if ends.keys() & {"<|call|>", "<|calls|>"} and ends.keys() & {"<|return|>", "<|flush|>"}:
        ends.pop("<|end|>", None)  # in gpt-oss's format, it ends one message of an answer
    if "<|tool_response>" in ends:
        ends.pop("</s>", None)  # in Gemma 4, it is an HTML tag
    return set(ends.values())


def _role_token(metadata: Config, role: str) -> int | None:
    usual = _SENTENCEPIECE_IDS.get(role) if metadata.get(f"{PREFIX}model") == "llama" else None
    return next(iter(metadata.token_ids(f"{PREFIX}{role}_token_id")), usual)


def tokenizer_files(metadata: Config) -> dict[str, dict[str, Any]]:
    """Return the content of each file, with tokenizer.json last."""
    pieces, kind = _list(metadata, "tokens", str), metadata.get(f"{PREFIX}model")
    types = _list(metadata, "token_type", int, len(pieces)) or [TokenType.NORMAL] * len(pieces)
    for token in _spelt_as_ends(metadata, pieces):
        types[token] = TokenType.CONTROL
    ids: dict[str, int] = {}
    for token, piece in enumerate(pieces):
        ids[f"[same as {ids[piece]}: {token}]" if piece in ids else piece] = token
    roles = {
        role: pieces[named]
        for key, role in _ROLES.items()
        if (named := _role_token(metadata, key)) is not None and named < len(pieces)
    }
    splitting = None
    if kind == "llama":
        spec, adds_bos = _sentencepiece(metadata, ids, types), True
    elif kind in ("gpt2", "gemma4"):
        splitting = _pre_tokenizer(metadata)
        spec, adds_bos = _bpe(metadata, splitting), splitting.adds_bos
    else:
        raise OutriderError(
            f"{metadata.path} has a tokenizer of the kind {str(kind)[:40]!r}, which is not read. "
            "Name a tokenizer.json with tokenizer."
        )
    spec["model"] |= {"type": "BPE", "vocab": ids}
    spec["added_tokens"] = _added_tokens(metadata, ids, types)
    # Gemma 4 needs the token, but its early files say otherwise. llama.cpp overrules them too.
    adds_bos = kind == "gemma4" or metadata.get(f"{PREFIX}add_bos_token", adds_bos)
    if adds_bos and (first := roles.get("bos_token")):
        spec["post_processor"] = _opening_with(first, ids[first])

    # A user-defined token is stored as its own text, and an unused one has none.
    texts = {t: pieces[t] for t, each in enumerate(types) if each == TokenType.USER_DEFINED}
    texts = {token: text for token, text in texts.items() if SPACE not in text or kind == "gpt2"}
    texts |= {token: "" for token, each in enumerate(types) if each == TokenType.UNUSED}
    config = roles | {"chat_template": _templates(metadata), "outrider_token_texts": texts}
    if splitting is _LEFT_TO_LLAMA_CPP:
        config["outrider_unknown_pre_tokenizer"] = str(metadata.get(f"{PREFIX}pre"))[:40]
    return {"tokenizer_config.json": config, "tokenizer.json": spec}


def _templates(metadata: Config) -> list[dict[str, Any]]:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return [{"name": name, "template": metadata.get(key)} for name, key in keys.items()]


def _added_tokens(metadata: Config, ids: dict[str, int], types: list[int]) -> list[dict[str, Any]]:
    added = {p: t for p, t in ids.items() if types[t] in (*_SPECIAL, TokenType.USER_DEFINED)}
    lstrip, rstrip = (set(metadata.token_ids(STRIP_KEY.format(k))) for k in ("lstrip", "rstrip"))
    if not rstrip and _is_phi3(metadata):  # its markers take in the blanks after them
        rstrip = {token for piece, token in added.items() if piece not in PHI3_UNSTRIPPED}
    return [
        {"id": token, "content": piece, "special": types[token] in _SPECIAL}
        | {"lstrip": token in lstrip, "rstrip": token in rstrip}
        | {"single_word": False, "normalized": False}
        for piece, token in added.items()
    ]


def _is_phi3(metadata: Config) -> bool:
    """llama.cpp goes by the name. Phi-4 has the same architecture, but another tokenizer."""
    by_name = re.search(r"phi-?3", str(metadata.get("general.name")), re.IGNORECASE)
    kind = metadata.get("general.architecture"), metadata.get(f"{PREFIX}model")
    return bool(by_name) or kind == ("phi3", "llama")


def _opening_with(piece: str, token: int) -> dict[str, Any]:
    steps = [{"SpecialToken": {"id": piece, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": steps,
        "pair": steps,
        "special_tokens": {piece: {"id": piece, "ids": [token], "tokens": [piece]}},
    }


def _pre_tokenizer(metadata: Config) -> PreTokenizer:
    name = "gemma4" if metadata.get(f"{PREFIX}model") == "gemma4" else metadata.get(f"{PREFIX}pre")
    if not name:
        log.warning("%s names no pre-tokenizer, so its tokens may be off.", metadata.path.name)
    return PRE_TOKENIZERS.get(str(name or "default"), _LEFT_TO_LLAMA_CPP)


def _bpe(metadata: Config, splitting: PreTokenizer) -> dict[str, Any]:
    steps: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    merges = [merge.split(" ", 1) for merge in _list(metadata, "merges", str)]
    model = {"merges": merges, "ignore_merges": splitting.whole_words}
    spec: dict[str, Any] = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    if not splitting.byte_level:
        return spec | _with_sign_for_space(model, pads_first_word=False)
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps.append(to_bytes | {"use_regex": False})
    normalizer = {"type": "NFC"} if metadata.get(f"{PREFIX}normalizer.nfc") else None
    return spec | {"normalizer": normalizer, "decoder": to_bytes, "model": model}


def _sentencepiece(metadata: Config, ids: dict[str, int], types: list[int]) -> dict[str, Any]:
    """GGUF has scores but no merges. Each way to cut a piece in two known ones becomes a merge."""
    scores = _list(metadata, "scores", float | int, len(types)) or [0.0] * len(types)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ids, key=lambda piece: -scores[ids[piece]])
        for cut in range(1, min(len(piece), 256))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    return _with_sign_for_space({"merges": merges}, metadata.get(f"{PREFIX}add_space_prefix", True))


def _with_sign_for_space(model: dict[str, Any], pads_first_word: bool) -> dict[str, Any]:
    normalizers: list[object] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[object] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if pads_first_word:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model | {"byte_fallback": True},
    }


def _list(metadata: Config, key: str, kind: Any, length: int | None = None) -> list[Any]:
    items = metadata.get(PREFIX + key, [])
    fits = isinstance(items, list) and all(isinstance(item, kind) for item in items)
    if not fits or (items and length not in (None, len(items))):
        raise damaged(metadata.path, f"{PREFIX}{key} has the wrong type or length")
    return list(items)
