"""Text to tokens, and each token back to the bytes that it stands for."""

import contextlib
import filecmp
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers

from outrider.errors import OutriderError, explained, first_line
from outrider.files.config import Config, damaged
from outrider.files.text import read_text
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf import llama_library
from outrider.models.gguf.llama_splitter import LlamaSplitter
from outrider.models.loaded import converted_tokenizer, name_of, saved
from outrider.models.location import locate, required
from outrider.models.model import Model
from outrider.models.text.long_texts import token_list

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, path: Path, gguf: Checkpoint | None = None) -> None:
        """If it is for a `gguf` file, a text opens as it does in llama.cpp."""
        self.path, self._gguf = required(path), gguf
        try:
            self._inner = _parsed(read_text(path, "utf-8-sig"))
        except OutriderError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower
            raise damaged(path, first_line(error)) from error
        self._added = self._inner.get_added_tokens_decoder()
        self._decoder = self._inner.decoder
        steps = self._decoder.__getstate__().decode() if self._decoder else ""
        self._byte_level, self._byte_fallback = '"ByteLevel"' in steps, '"ByteFallback"' in steps
        # SentencePiece puts a space before a text's first word, and its decoder takes it off.
        self.pads_first_word = not self._byte_level and any(
            self._text_of(word) == " a" != self._decoded(word) for word in ("\u2581a", "a")
        )

        config = self._config = Config.read(path.with_name("tokenizer_config.json"), optional=True)
        older = Config.read(path.with_name("special_tokens_map.json"), optional=True)
        self._roles = _special_tokens(older) | _special_tokens(config)
        self._own_texts = config.section("outrider_token_texts").values  # by id, from a GGUF file
        self._splitter: LlamaSplitter | None = None
        if gguf and (unknown := config.get("outrider_unknown_pre_tokenizer")):
            self._splitter = _splitter_for(gguf, unknown)
            self._inner = self.copy()

    def prepare(self) -> None:
        """Load what needs the whole model's file, so that a failure does not wait for a text."""
        if self._splitter:
            self._splitter.load()

    def copy(self) -> tokenizers.Tokenizer:
        """Return the library's tokenizer, as an object that may be changed."""
        if not self._splitter:
            return tokenizers.Tokenizer.from_str(self._inner.to_str())
        twin = tokenizers.Tokenizer.from_file(str(self.path))  # a splitter cannot be serialised
        steps = [twin.pre_tokenizer, pre_tokenizers.PreTokenizer.custom(self._splitter)]
        twin.pre_tokenizer = pre_tokenizers.Sequence(steps)
        return twin

    @property
    def size(self) -> int:
        return int(self._inner.get_vocab_size())

    @property
    def opening_tokens(self) -> list[int]:
        """What the model expects before any text: a begin-of-text token, or nothing."""
        return list(self._inner.encode("").ids[:1])

    def token_for(self, role: str) -> int | None:
        """Return the token with a role, such as "eos_token"."""
        if role in self._roles:
            return self.token_spelt(self._roles[role])
        # An older checkpoint, such as GPT-2's, names its roles only in its config.
        config = Config.read(self.path.with_name("config.json"), optional=True)
        return next(iter(config.token_ids(f"{role}_id")), None)

    def spelling(self, token: int) -> str:
        return self._inner.id_to_token(token) or ""

    def is_fallback(self, token: int) -> bool:
        """Tell whether a token is a lone byte, written only where no ordinary piece fits."""
        return self._byte_fallback and bool(_FALLBACK_BYTE.fullmatch(self.spelling(token)))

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
        with encoding_errors(text):
            tokens = token_list(self._inner, text, opening and not self._gguf)
        return self._opened(self._begun_once(tokens)) if opening else tokens

    def token_spelt(self, spelling: str) -> int | None:
        token: int | None = self._inner.token_to_id(spelling)
        return token

    def special_token(self, spelling: str) -> int | None:
        token = self.token_spelt(spelling)
        return token if token is not None and self.is_special(token) else None

    def special_tokens_in(self, text: str) -> set[int]:
        return {
            token for token, added in self._added.items() if added.special and added.content in text
        }

    def is_special(self, token: int) -> bool:
        return token in self._added and bool(self._added[token].special)

    def bytes_of(self, token: int) -> bytes:
        """Return what a token adds to the text: nothing, if it is special or padding."""
        if self.is_special(token) or not (piece := self.spelling(token)):
            return b""
        if self._own_texts and str(token) in self._own_texts:
            return str(self._own_texts[str(token)]).encode()
        if self._byte_level:
            known = all(letter in _BYTE_OF for letter in piece)
            return bytes(_BYTE_OF[letter] for letter in piece) if known else piece.encode()
        if self._byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return self._text_of(piece).encode()

    def spelt_bytes(self, token: int) -> bytes:
        """As `bytes_of`, but a special token is spelt out."""
        return self.bytes_of(token) or self.spelling(token).encode()

    def _text_of(self, piece: str) -> str:
        """Decode a piece between two others, as decoders treat a text's ends differently."""
        before, after = self._margins
        return self._decoded("a", piece, "a")[before:-after]

    @functools.cached_property
    def _margins(self) -> tuple[int, int]:
        first = len(self._decoded("a"))
        return first, len(self._decoded("a", "a")) - first

    def _decoded(self, *pieces: str) -> str:
        return str(self._decoder.decode(list(pieces))) if self._decoder else " ".join(pieces)

    def _begun_once(self, tokens: list[int]) -> list[int]:
        """Drop the tokens that were put before a text, if the text itself begins with them."""
        added = len(list(itertools.takewhile(bool, self._inner.encode("a").special_tokens_mask)))
        is_doubled = not self._gguf and tokens[added : 2 * added] == tokens[:added]
        return tokens[added:] if is_doubled else tokens

    def _opened(self, tokens: list[int]) -> list[int]:
        """A GGUF file says whether a text begins with a token, whatever its template writes."""
        first = self.opening_tokens if self._gguf else []
        return tokens if tokens[:1] == first else first + tokens


def find_tokenizer(model: Model, checkpoint: Checkpoint, offline: bool, convert: bool) -> Path:
    """`convert` lets `transformers` stand in if the checkpoint has no tokenizer.json."""
    checkpoint.check_writes_text()
    chosen, file = model.tokenizer, "tokenizer.json"
    if chosen is None:
        folder, hub, adapter = checkpoint.folder, checkpoint.hub, checkpoint.adapter
        if adapter and not adapter.is_gguf and adapter.path.with_name(file).exists():
            folder = adapter.path.parent  # training may have changed the template
        elif (convert or model.loaded) and not (folder / file).exists():
            name = hub.name if hub else model.name
            revision = hub.folder.name if hub else None
            folder = converted_tokenizer(name, revision, model.trust_remote_code, offline)
        elif hub and not (folder / file).exists():
            raise OutriderError(
                f"{hub.name} has no {file}. Name one with tokenizer, or use "
                f"backend=torch. {hub.contents()}"
            )
    elif not isinstance(chosen, str | os.PathLike):
        folder = saved(name_of(chosen), chosen)
    elif os.path.isfile(chosen):
        folder, file = Path(chosen).parent, Path(chosen).name
    else:
        folder = locate(chosen, None, model.cache, offline).folder
    return folder / file


def _splitter_for(gguf: Checkpoint, name: str) -> LlamaSplitter:
    if not llama_library.is_installed():
        raise OutriderError(
            f"{gguf.short_name} has the unknown pre-tokenizer {name!r}. Name its tokenizer.json "
            f"with tokenizer, or let llama.cpp read it. {llama_library.INSTALL}"
        )
    return LlamaSplitter(gguf.shards, lambda text: bytes(map(_BYTE_OF.__getitem__, text)))


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise OutriderError(
            f"The text is not valid Unicode at character {error.start + 1:,}."
        ) from error


@contextlib.contextmanager
def encoding_errors(text: str) -> Iterator[None]:
    check_unicode(text)
    with explained("The text cannot be encoded"):
        yield


@functools.lru_cache(maxsize=1)  # a target and its draft often have the same file
def _parsed(text: str) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(text)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(config: Config) -> dict[str, str]:
    """Return the tokens with a role, such as {"eos_token": "</s>"}."""
    extra = config.get("extra_special_tokens")
    texts = {
        role: value.get("content") if isinstance(value, dict) else value
        for role, value in (config.values | (extra if isinstance(extra, dict) else {})).items()
        if role.endswith("_token")
    }
    return {role: text for role, text in texts.items() if isinstance(text, str)}
