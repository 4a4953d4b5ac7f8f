"""A tokenizer and its chat templates, as GGUF's metadata."""

import functools
import json
from typing import Any

import tokenizers
from gguf import TokenType

from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.files.config import Config
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf.pretokenizers import PRE_TOKENIZERS
from outrider.models.gguf.vocabulary import PHI3_UNSTRIPPED, PREFIX, SPACE, STRIP_KEY

# Pre-tokenizers are told apart by how they cut this text, as one pattern can be written many ways.
_SAMPLE = (
    "He's GOT 1234567 camelCase'LL na\u00efve e\u0301te\u0301, x=y+`z`;/\n/ \r\n\r\n  a\t\tb 12"
    f"{' ' * 21}(\u4f60\u597d\u3001\u3053\u3093 \ud55c\uad6d\u3002) "
    ".net \u0915\u093f\u200d\u0915!\n\n ..."
)


def tokenizer_metadata(
    checkpoint: Checkpoint, tokenizer: ChatTokenizer, size: int
) -> dict[str, Any]:
    """Describe the tokenizer of a model whose embedding has `size` rows."""
    spec = Config.read(tokenizer.path)
    own = _vocabulary(spec, tokenizer, size)
    own["add_bos_token"] = bool(opening := tokenizer.opening_tokens)
    ends = [tokenizer.token_for("eos_token"), *checkpoint.generation.token_ids("eos_token_id")]
    end_ids = dict.fromkeys(token for token in ends if token is not None)
    own |= zip(("eos_token_id", "eot_token_id", "eom_token_id"), end_ids, strict=False)
    own["bos_token_id"] = opening[0] if opening else tokenizer.token_for("bos_token")
    own["unknown_token_id"] = tokenizer.token_for("unk_token")

    metadata = {PREFIX + key: value for key, value in own.items()}
    for side in ("lstrip", "rstrip"):
        tokens = [added["id"] for added in spec.get("added_tokens", []) if added.get(side)]
        metadata[STRIP_KEY.format(side)] = tokens or None
    metadata["general.name"] = _name(checkpoint, metadata)
    for name, source in tokenizer.template.standalone_sources().items():
        metadata["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = source
    return {key: value for key, value in metadata.items() if value is not None}


def _name(checkpoint: Checkpoint, metadata: dict[str, Any]) -> str:
    """llama.cpp gives Phi-3's tokens their rstrip only if the model's name says Phi-3."""
    is_phi3 = checkpoint.config.get("model_type") == "phi3" and metadata[STRIP_KEY.format("rstrip")]
    if is_phi3 and {*PHI3_UNSTRIPPED, "</s>"} <= set(metadata[f"{PREFIX}tokens"]):
        return f"{checkpoint.short_name} (Phi-3)"
    return checkpoint.short_name


def _vocabulary(spec: Config, tokenizer: ChatTokenizer, size: int) -> dict[str, Any]:
    model, byte_level = spec.section("model"), "ByteLevel" in json.dumps(spec.get("decoder"))
    if model.get("type", "BPE") != "BPE" or not (byte_level or model.get("byte_fallback")):
        raise OutriderError(
            f"{spec.path} is not byte-level or SentencePiece BPE, so GGUF cannot hold it."
        )
    merges = [m.split(" ", 1) if isinstance(m, str) else m for m in model.get("merges")]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    entries = {token: (piece, TokenType.NORMAL) for piece, token in model.get("vocab").items()}
    for added in spec.get("added_tokens", []):
        token, piece = added["id"], added["content"]
        stands_for_spaces = ("\u0120" if byte_level else SPACE) in piece
        if added["special"]:
            entries[token] = piece, TokenType.CONTROL
        elif stands_for_spaces and piece in ranks:  # spaces reach it by merges, as in the original
            entries[token] = piece, TokenType.NORMAL
        elif stands_for_spaces and (
            byte_level or added.get("normalized") or not piece.strip(SPACE)
        ):
            # llama.cpp matches and prints a user-defined token just as it is stored.
            text = tokenizer.bytes_of(token).decode(errors="replace")
            entries[token] = text, TokenType.USER_DEFINED
        else:
            entries[token] = piece, TokenType.USER_DEFINED
    for token, (piece, _) in entries.items():
        if not byte_level and len(piece) == 6 and piece.startswith("<0x"):
            entries[token] = piece, TokenType.BYTE
    rows = [entries.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]
    pieces = [piece for piece, _ in rows]
    values: dict[str, Any] = {"tokens": pieces, "token_type": [int(kind) for _, kind in rows]}

    if byte_level:
        values["pre"] = _pre_tokenizer_name(spec, bool(model.get("ignore_merges")))
        values["normalizer.nfc"] = '"NFC"' in json.dumps(spec.get("normalizer")) or None
        return values | {"model": "gpt2", "merges": list(map(" ".join, merges))}
    values["scores"] = [-float(ranks.get(piece, len(merges))) for piece in pieces]
    return values | {"model": "llama", "add_space_prefix": tokenizer.pads_first_word}


def _cuts(pre_tokenizer: Any) -> list[int]:
    return [start for _, (start, _) in pre_tokenizer.pre_tokenize_str(_SAMPLE)]


@functools.cache  # many names have the same patterns
def _cuts_by(patterns: tuple[str, ...]) -> list[int]:
    steps = tokenizers.pre_tokenizers
    return _cuts(steps.Sequence([steps.Split(tokenizers.Regex(p), "isolated") for p in patterns]))


def _pre_tokenizer_name(spec: Config, whole_words: bool) -> str:
    bare = {"pre_tokenizer": spec.get("pre_tokenizer"), "model": {"vocab": {}, "merges": []}}
    own = tokenizers.Tokenizer.from_str(json.dumps(bare)).pre_tokenizer
    known = {name: each for name, each in PRE_TOKENIZERS.items() if each.byte_level}
    cuts = _cuts(own) if own else None
    names = [name for name, each in known.items() if _cuts_by(each.patterns) == cuts]
    if not names:
        raise OutriderError(f"{spec.path} has a pre-tokenizer that we know no GGUF name for.")
    return min(names, key=lambda name: known[name].whole_words != whole_words)
