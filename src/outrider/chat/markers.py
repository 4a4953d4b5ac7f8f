"""Keeping the text of messages from being read as markers, such as `<|im_end|>`.

A template returns one string, which no longer shows who wrote what. So before rendering, we put a
guard in front of each character of their text that could begin a marker. A marker that follows a
guard is then encoded as ordinary text, and the guards are dropped.

The assistant's text is guarded too, as a user can ask the model to spell out any marker. Only the
marks of the model's own thinking and calls stay tokens there.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tokenizers

from outrider.chat.template import Message, Variables, fields_of
from outrider.errors import OutriderError
from outrider.models.text.long_texts import compact, spans

Render = Callable[[Sequence[Message], Variables], str]

MOST_GUARDS = 250_000  # each takes some 200 bytes while a chat is encoded


def random_digits() -> str:
    """Digits pass unchanged through a template's filters, and nobody's text holds these."""
    return str(10**30 + secrets.randbelow(10**30))


_GUARD = random_digits()  # stands before a character that must not begin a marker
_OURS = random_digits()  # stands before a marker that we wrote, which gets no guard
_ALIAS = random_digits()  # begins the stand-in for a real marker, while the rest is read as text


def as_marker(text: str) -> str:
    """Flag a marker that we write into a user's or system's message, so that it stays a token."""
    return _OURS + text


def unguarded(text: str) -> str:
    return text.replace(_GUARD, "").replace(_OURS, "")


class Markers:
    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        copy: Callable[[], tokenizers.Tokenizer],
        tokens: Iterable[int],
        reply_marks: Iterable[str],
    ) -> None:
        """`reply_marks` are the texts in which a marker stays a token in an assistant's content."""
        longest_first = sorted(reply_marks, key=len, reverse=True)
        self._reply_marks = re.compile(f"({_any_of(longest_first)})")
        self._tokenizer, added = tokenizer, tokenizer.get_added_tokens_decoder()
        self._copy = copy
        self._markers = {token: added[token] for token in tokens}
        self._first_characters = sorted({marker.content[0] for marker in self._markers.values()})

    def __contains__(self, token: int) -> bool:
        return token in self._markers

    def guarded(self, render: Render, messages: Sequence[Message], variables: Variables) -> str:
        """Render a conversation, with guards in all text but the template's own."""
        plain = render(*self._edited(messages, variables, unguarded))
        if sum(map(plain.count, self._first_characters)) > MOST_GUARDS:
            raise OutriderError(
                f"The messages have more than the limit of {MOST_GUARDS:,} characters that could "
                f"begin a special token: {' '.join(self._first_characters)}"
            )
        # A template may look for tags in a message, and guards could hide them from it. If the
        # text comes out differently, only whole markers get a guard.
        for pattern in self._beginnings:
            guard = functools.partial(_guard, pattern)
            try:
                text = render(*self._edited(messages, variables, guard))
            except OutriderError as error:
                if pattern is self._beginnings[-1]:
                    raise OutriderError(unguarded(str(error))) from error
            else:
                if unguarded(text) == plain:
                    break
        return text

    def encode(self, guarded: str) -> list[int]:
        parts = guarded.split(_GUARD)
        text, guards = "".join(parts), set(itertools.accumulate(map(len, parts[:-1])))
        found: list[tuple[int, int]] = []  # each marker, and its start: -1 if it was normalised

        def noting_markers() -> Iterator[int]:
            for token, start, end in spans(self._tokenizer, text):
                if token in self._markers:
                    found.append((token, text.find(self._markers[token].content, start, end)))
                yield token

        tokens = compact(noting_markers())
        genuine = [(token, start) for token, start in found if start >= 0 and start not in guards]
        return tokens if genuine == found else compact(self._encode_with_only(text, genuine))

    def _edited(
        self, messages: Sequence[Message], variables: Variables, edit: Callable[[str], str]
    ) -> tuple[list[Message], Variables]:
        """Edit every string that a template is given, but a reply's marks and named tokens."""

        def around_marks(text: str) -> str:
            pieces = self._reply_marks.split(text)  # every second one is a mark
            pieces[::2] = map(edit, pieces[::2])
            return "".join(pieces)

        def edited(message: Any) -> Any:
            if fields_of(message).get("role") != "assistant":
                return _mapped(edit, message)
            return {
                _mapped(edit, key): _mapped(around_marks if key == "content" else edit, value)
                for key, value in message.items()
            }

        return (
            list(map(edited, messages)),
            {k: v if str(k).endswith("_token") else _mapped(edit, v) for k, v in variables.items()},
        )

    def _encode_with_only(self, text: str, markers: list[tuple[int, int]]) -> Iterator[int]:
        """Encode text in which only these (token, start) are markers."""
        pieces, end = [], 0
        for token, start in markers:
            pieces += [text[end:start], _alias(token)]
            end = start + len(self._markers[token].content)
        text = "".join(pieces) + text[end:]
        tokenizer, originals = self._with_aliases
        for token, start, end in spans(tokenizer, text):
            if (
                token in self._markers
                and (spelling := self._markers[token].content) in text[start:end]
            ):
                # The marker is an ordinary piece of the vocabulary too, and merges have built it.
                yield from (each.id for char in spelling for each in tokenizer.model.tokenize(char))
            else:
                yield originals.get(token, token)

    @functools.cached_property
    def _with_aliases(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A copy of the tokenizer that knows each marker only by an alias, and the aliases' ids."""
        twin, aliases = self._copy(), []
        for token, marker in self._markers.items():
            flags = {name: getattr(marker, name) for name in ("lstrip", "rstrip", "normalized")}
            aliases.append(tokenizers.AddedToken(_alias(token), **flags))
        twin.add_special_tokens([m.content for m in self._markers.values() if not m.special])
        twin.add_tokens(aliases)
        twin.encode_special_tokens = True  # as text
        return twin, {twin.token_to_id(_alias(token)): token for token in self._markers}

    @functools.cached_property
    def _beginnings(self) -> list[re.Pattern[str]]:
        """Match before the first character of any marker; and only before a whole one."""
        spellings = {marker.content for marker in self._markers.values()}
        choices = (self._first_characters, spellings)
        return [re.compile(f"(?=(?:{_any_of(each)}))(?<!{_OURS})") for each in choices]


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"


def _alias(token: int) -> str:
    return f"{_ALIAS}{token:08}"


def _guard(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(_GUARD, text).replace(_OURS, "")


def _mapped(edit: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_mapped(edit, key): _mapped(edit, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_mapped(edit, each) for each in value]
    if isinstance(value, tuple):
        return tuple(_mapped(edit, each) for each in value)
    return edit(value) if isinstance(value, str) else value
