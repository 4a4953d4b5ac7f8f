"""What a reply is made of."""

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from outrider.chat.template import THINK, THOUGHT

Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    """A piece of a reply. A call's text is its tool's name, and pieces of its arguments follow."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON, unless the answer was cut off in it


class Phase(enum.Enum):
    """Where the prompt leaves the model."""

    MAY_THINK = enum.auto()
    THINKING = enum.auto()
    HAS_THOUGHT = enum.auto()
    ANSWERING = enum.auto()  # it goes on with a message that was begun for it


class ThinkTags:
    """Writes a reply's reasoning between <think> tags, and then its content, as its parts come."""

    def __init__(self) -> None:
        self._is_open = False

    def around(self, parts: Iterable[Part]) -> str:
        text = ""
        for kind, piece in parts:
            if self._is_open != (kind == "reasoning"):
                self._is_open = not self._is_open
                text += f"{THINK}\n" if self._is_open else f"\n{THOUGHT}\n\n"
            text += piece if kind in ("reasoning", "content") else ""
        return text


def text_of(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def calls_in(parts: Iterable[Part]) -> list[ToolCall]:
    calls = []
    for part in merged(parts):
        if part.kind == "call":
            calls.append(ToolCall(part.text, ""))
        elif part.kind == "arguments":
            calls[-1] = ToolCall(calls[-1].name, part.text)
    return calls


def merged(parts: Iterable[Part]) -> list[Part]:
    """Join the neighbours that are pieces of one text."""
    joined: list[Part] = []
    for kind, run in itertools.groupby(parts, lambda part: part.kind):
        alike = list(run)
        joined += alike if kind == "call" else [Part(kind, text_of(alike, kind))]
    return joined
