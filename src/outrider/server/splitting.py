"""Splitting an answer into thinking, content and tool calls, the same however it is chunked."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.chat.template import THINK, THOUGHT
from outrider.server.tools import CLOSE, OPEN, CallForm


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass
class Split:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


@dataclass
class Splitter:
    may_think: bool = False
    thinking: bool = False  # at first, whether the prompt has opened the thought
    form: CallForm | None = None  # None if no call is looked for
    names: Collection[str] = ()
    several: bool = True
    called: int = 0
    _held: str = ""
    _trim: bool = False  # whether blanks now only follow a tag
    _spoke: bool = False

    @property
    def tags(self) -> list[str]:
        """What it looks for. A model may have special tokens for these."""
        has_tags = self.form not in (None, CallForm.LLAMA3)
        return [THINK, THOUGHT] * self.may_think + [OPEN, CLOSE] * has_tags

    def add(self, text: str, last: bool) -> Split:
        split, self._held = Split(), self._held + text
        while self._advance(split, last):
            pass
        return split

    def _advance(self, split: Split, last: bool) -> bool:
        """Take what is certain from the held text. Return True if a tag was passed."""
        if self._trim or (self.thinking and not self._spoke):
            self._held = self._held.lstrip()
            self._trim &= not self._held
        start = self._held.lstrip()
        if self.thinking:
            said = self._take_before(THOUGHT, last)
            split.reasoning, self._spoke = split.reasoning + said, self._spoke or bool(said)
            if not self._held.lstrip().startswith(THOUGHT):
                return False
            self.thinking = self.may_think = self._spoke = False
            return self._pass(THOUGHT)
        if self.may_think:
            if start.startswith(THINK):
                self.thinking = True
                return self._pass(THINK)
            if THINK.startswith(start) and not last:
                return False
            self.may_think = False
        if self.form is CallForm.LLAMA3:
            if start[:1] in "{" and not last:
                return False
            if self._note_calls(split, start):
                self._held = ""
            self.form = None
        if self.form is None:
            split.content, self._held = split.content + self._held, ""
            return False
        split.content += self._take_before(OPEN, last)
        return self._held.lstrip().startswith(OPEN) and self._take_calls(split, last)

    def _take_before(self, tag: str, last: bool) -> str:
        """Take the text up to the blanks before a tag, or before what may become one."""
        held = self._held
        if (end := held.find(tag)) < 0 and not last:
            tails = range(max(0, len(held) - len(tag)), len(held) + 1)
            end = next(at for at in tails if tag.startswith(held[at:]))
        certain = held if end < 0 else held[:end].rstrip()
        self._held = held[len(certain) :]
        return certain

    def _pass(self, tag: str) -> bool:
        self._held, self._trim = self._held.partition(tag)[2], True
        return True

    def _take_calls(self, split: Split, last: bool) -> bool:
        held, first = self._held, self._held.index(OPEN) + len(OPEN)
        end = held.find(CLOSE)
        while end >= 0 and not _is_json(held[first:end]):  # the tag may stand inside a string
            end = held.find(CLOSE, end + 1)
        if end < 0 and not last:
            return False
        stop = len(held) if end < 0 else end + len(CLOSE)
        self._held = held[stop:]
        self._trim = self._note_calls(split, held[first : end if end >= 0 else stop])
        split.content += "" if self._trim else held[:stop]  # what is no call stays text
        return True

    def _note_calls(self, split: Split, text: str) -> bool:
        if not _is_json(text):
            return False
        found, calls = json.loads(text), []
        for each in found if isinstance(found, list) else [found]:
            match each:
                case {"name": str(name)} if name in self.names:
                    given = each.get("arguments", each.get("parameters", {}))
                    as_text = (
                        given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
                    )
                    calls.append(Call(name, as_text))
                case _:
                    return False
        split.calls += calls if self.several else calls[: 0 if self.called else 1]
        self.called += len(calls)
        return True


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
