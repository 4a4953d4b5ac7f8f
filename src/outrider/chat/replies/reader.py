"""Splitting a reply into reasoning, content and tool calls, as it is written."""

import functools
from collections.abc import Mapping

import regex

from outrider.chat.replies.arguments import read_arguments
from outrider.chat.replies.forms import NAME, CallForm, Thinking
from outrider.chat.replies.parts import Kind, Part, Phase, merged
from outrider.chat.replies.scanner import BLANKS, Found, Reading, Scanner, Write, loosely, with_gaps
from outrider.chat.replies.tools import Function

_NEVER = "(?!)"


class ReplyReader:
    """Text that does not begin a call of one of the `functions` stays content."""

    def __init__(
        self,
        thinking: Thinking | None,
        phase: Phase,
        form: CallForm | None = None,
        functions: Mapping[str, Function] | None = None,
    ) -> None:
        self.is_thinking = phase is Phase.THINKING
        self._thinking, self._phase = thinking, phase
        self._form, self._functions = form, functions or {}
        self._scanner, self._parts = Scanner(), list[Part]()
        self._reading = self._read()

    def add(self, text: str, last: bool = False) -> list[Part]:
        """Return what has become certain."""
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reading, None)
        parts, self._parts = merged(self._parts), []
        return parts

    def _read(self) -> Reading[None]:
        scanner, form, content = self._scanner, self._form, self._writer("content")
        first_call = self._call_pattern(form.trigger + form.lead) if form else _NEVER
        if (thinking := self._thinking) and self._phase is not Phase.ANSWERING:
            yield from self._read_thoughts(thinking)
            if thinking.answer:
                yield from scanner.take(BLANKS + loosely(thinking.answer))
        if form and form.only_at_start:
            yield from self._read_calls(form, (yield from scanner.take(first_call)))
        elif form:
            while head := (yield from scanner.until(first_call, content)):
                yield from self._read_calls(form, head)
        yield from scanner.until(_NEVER, content)

    def _read_thoughts(self, thinking: Thinking) -> Reading[None]:
        scanner = self._scanner
        while self.is_thinking or (yield from scanner.take(BLANKS + loosely(thinking.open))):
            self.is_thinking = True
            yield from scanner.take(r"\s*")
            yield from scanner.until(BLANKS + loosely(thinking.close), self._writer("reasoning"))
            self.is_thinking = False
            yield from scanner.take(r"\s*")

    def _read_calls(self, form: CallForm, head: Found) -> Reading[None]:
        scanner, write = self._scanner, self._writer("arguments")
        next_call = _NEVER if form.between is None else self._call_pattern(form.between)
        while head:
            self._parts.append(Part("call", head["name"]))
            function = self._functions[head["name"]]
            if not (yield from read_arguments(form.arguments, function, scanner, write)):
                return
            yield from scanner.take(self._blanks_allowed(form.tail))
            if not (head := (yield from scanner.take(next_call))):
                yield from scanner.take(self._blanks_allowed(form.closing))
                yield from scanner.take(r"\s*")

    def _call_pattern(self, before: str) -> str:
        """Match what comes before a call, and its head."""
        assert self._form is not None
        names = "|".join(map(regex.escape, self._functions)) or _NEVER
        name = rf"(?P<name>{names})(?![\w.:-])"
        heads = filter(None, (self._form.head, self._form.other_head))
        choices = (name.join(map(self._blanks_allowed, head.split(NAME))) for head in heads)
        return f"{self._blanks_allowed(before)}(?:{'|'.join(choices)})"

    @staticmethod
    def _blanks_allowed(text: str) -> str:
        return loosely(with_gaps(text))

    def _writer(self, kind: Kind) -> Write:
        return functools.partial(self._write, kind)

    def _write(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))
