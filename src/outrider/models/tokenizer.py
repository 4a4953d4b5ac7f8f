"""Text to tokens, and each token back to the bytes that it stands for."""

import filecmp
import functools
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from outrider.errors import OutriderError, first_line
from outrider.files import read_text
from outrider.models.chat import ChatTemplate, Message, Variables
from outrider.models.checkpoint import Checkpoint, locate, required
from outrider.models.config import Config, damaged
from outrider.models.loaded import converted_tokenizer, name_of, saved
from outrider.models.model import Model, PathName

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, path: Path, chat_template: PathName | None = None) -> None:
        self.path = required(path)
        try:
            self._inner = _parsed(read_text(path))
        except OutriderError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower
            raise damaged(path, first_line(error)) from error
        self._added = self._inner.get_added_tokens_decoder()
        decoder = self._inner.decoder
        steps = decoder.__getstate__().decode() if decoder else ""
        self._byte_level = '"ByteLevel"' in steps
        # SentencePiece puts a space before a text's first word, and its decoder takes it off.
        self.pads_first_word = bool(re.search(r'"Strip"|"prepend_scheme":"(always|first)"', steps))

        config = Config.read(path.with_name("tokenizer_config.json"), optional=True)
        self._roles = _special_tokens(config)
        source = self.template_source = _template_source(chat_template, config)
        self._template = ChatTemplate(source, self._roles) if source else None

    @classmethod
    def load(
        cls, model: Model, checkpoint: Checkpoint, offline: bool, convert: bool = False
    ) -> "Tokenizer":
        """`convert` lets `transformers` stand in if the checkpoint has no tokenizer.json."""
        chosen = model.tokenizer
        if chosen is None:
            folder, snapshot = checkpoint.folder, checkpoint.snapshot
            if (convert or model.loaded) and not (folder / "tokenizer.json").exists():
                revision = snapshot.folder.name if snapshot else None
                folder = converted_tokenizer(model.name, revision, model.trust_remote_code, offline)
        elif not isinstance(chosen, str | os.PathLike):
            folder = saved(name_of(chosen), chosen)
        elif os.path.isfile(chosen):
            return cls(Path(chosen), model.chat_template)
        else:
            folder = locate(chosen, None, model.cache, offline)[0]
        return cls(folder / "tokenizer.json", model.chat_template)

    @property
    def size(self) -> int:
        return int(self._inner.get_vocab_size())

    @property
    def opening_tokens(self) -> list[int]:
        """What the model expects before any text: a begin-of-text token, or nothing."""
        return self.encode("", opening=True)[:1]

    def token_for(self, role: str) -> int | None:
        """Return the token with a role, such as "eos_token"."""
        if role in self._roles:
            token: int | None = self._inner.token_to_id(self._roles[role])
            return token
        # An older checkpoint, such as GPT-2's, names its roles only in its config.
        config = Config.read(self.path.with_name("config.json"), optional=True)
        return next(iter(config.token_ids(f"{role}_id")), None)

    def spelling(self, token: int) -> str:
        return self._inner.id_to_token(token) or ""

    def is_fallback(self, token: int) -> bool:
        """Tell whether a token is a lone byte, written only where no ordinary piece fits."""
        return not self._byte_level and bool(_FALLBACK_BYTE.fullmatch(self.spelling(token)))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give each id the same piece."""
        pieces = [self.spelling(token) or None for token in range(self.size)]
        return hashlib.sha256(json.dumps(pieces).encode()).hexdigest()[:32]

    def has_vocabulary_of(self, other: "Tokenizer") -> bool:
        same_file = filecmp.cmp(self.path, other.path, shallow=False)  # the usual case, and quick
        return same_file or self.fingerprint == other.fingerprint

    def encode(self, text: str, *, opening: bool = False) -> list[int]:
        """Encode text. The opening of a sequence gets the model's begin-of-text token, if any."""
        try:
            text.encode()
            return list(self._inner.encode(text, add_special_tokens=opening).ids)
        except UnicodeEncodeError as error:
            raise OutriderError(
                f"The text is not valid Unicode at character {error.start + 1:,}."
            ) from error
        except Exception as error:
            raise OutriderError(f"The text cannot be encoded: {first_line(error)}.") from error

    def render(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        if self._template is None:
            raise OutriderError(
                "The model has no chat template. Give the prompt as plain text, "
                "or supply a chat_template."
            )
        return self._template.render(messages, variables or {})

    def bytes_of(self, token: int) -> bytes:
        """Return what a token adds to the text: nothing, if it is special or padding."""
        if added := self._added.get(token):
            return b"" if added.special else str(added.content).encode()
        piece = self.spelling(token)
        if self._byte_level:
            known = all(letter in _BYTE_OF for letter in piece)
            return bytes(_BYTE_OF[letter] for letter in piece) if known else piece.encode()
        if byte := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()


@functools.lru_cache(maxsize=1)  # a target and its draft often have the same file
def _parsed(text: str) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(text)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(config: Config) -> dict[str, str]:
    """Return the tokens with a role, such as {"eos_token": "</s>"}."""
    texts = {
        role: value.get("content") if isinstance(value, dict) else value
        for role, value in config.values.items()
        if role.endswith("_token")
    }
    return {role: text for role, text in texts.items() if isinstance(text, str)}


def _template_source(chosen: PathName | None, config: Config) -> str | None:
    if chosen is not None:
        is_template = isinstance(chosen, str) and ("{{" in chosen or "{%" in chosen)
        return str(chosen) if is_template else read_text(Path(chosen))
    file = config.path.with_name("chat_template.jinja")
    source = read_text(file) if file.exists() else config.get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict))
        source = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return source if isinstance(source, str) else None
