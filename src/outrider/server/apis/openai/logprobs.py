"""Log-probabilities in OpenAI's two shapes, for one choice."""

import codecs
from collections.abc import Collection, Sequence

from outrider.engine.engine import Engine
from outrider.sampling.sampler import Logprob
from outrider.server.errors import Json

_LOWEST = -9999.0  # JSON has no infinity


class Logprobs:
    def __init__(self, engine: Engine, kept_special: Collection[str] | None) -> None:
        """Only the special tokens in `kept_special` get an entry; with None, all do."""
        self._tokenizer, self._kept_special = engine.tokenizer, kept_special
        self._bytes = engine.tokenizer.spelt_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0  # whole ones, in the tokens so far

    def for_chat(self, logprobs: Sequence[Logprob]) -> Json:
        entries = [
            self._entry(each) | {"top_logprobs": list(map(self._entry, each.top))}
            for each in self._in_text(logprobs)
        ]
        return {"content": entries, "refusal": None}

    def for_completion(self, logprobs: Sequence[Logprob], first: int | None = None) -> Json:
        """`first` is the first token of an echoed prompt, which has no probability."""
        shown, unscored = self._in_text(logprobs), [] if first is None else [first]
        tokens = [*unscored, *(each.token for each in shown)]
        blank = [None] * len(unscored)
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [*blank, *(max(_LOWEST, each.logprob) for each in shown)],
            "top_logprobs": [*blank, *map(self._by_name, shown)],
            "text_offset": [self._advance(self._bytes(token)) for token in tokens],
        }

    def _in_text(self, logprobs: Sequence[Logprob]) -> list[Logprob]:
        if (kept := self._kept_special) is None:
            return list(logprobs)
        bytes_of, spelling = self._tokenizer.bytes_of, self._tokenizer.spelling
        return [p for p in logprobs if bytes_of(p.token) or spelling(p.token) in kept]

    def _entry(self, each: Logprob) -> Json:
        return {
            "token": self._name(each.token),
            "bytes": list(self._bytes(each.token)),
            "logprob": max(_LOWEST, each.logprob),
        }

    def _by_name(self, chosen: Logprob) -> dict[str, float]:
        """Two tokens can have one text, as `A` and `<0x41>` do. The later one goes by its id."""
        owners, named = {self._name(chosen.token): chosen.token}, {}
        for each in [*chosen.top, chosen]:
            name = self._name(each.token)
            is_own = owners.setdefault(name, each.token) == each.token
            named[name if is_own else f"token_id:{each.token}"] = max(_LOWEST, each.logprob)
        return named

    def _name(self, token: int) -> str:
        """Return a token's text. Part of a character is written as OpenAI does: `bytes:\\xe4`."""
        data = self._bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _advance(self, data: bytes) -> int:
        """Move past a token, and return the place of the character that its first byte is in."""
        begun = self._decoder.getstate()[0]
        abandoned = len((begun + data[:1]).decode(errors="replace")) - 1  # becomes one U+FFFD
        offset = self._characters + abandoned
        self._characters += len(self._decoder.decode(data))
        return offset
