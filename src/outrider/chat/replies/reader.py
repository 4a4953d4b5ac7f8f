"""Splitting a reply into reasoning, content and tool calls, as it is written."""

import functools
import itertools
import json
from collections.abc import Callable, Mapping

import regex

from outrider.chat.replies.arguments import read_arguments
from outrider.chat.replies.forms import NAME, CallForm, Thinking
from outrider.chat.replies.parts import Kind, Part, Phase, calls_in, merged, text_of
from outrider.chat.replies.scanner import BLANKS, Found, Reading, Scanner, loosely, with_gaps
from outrider.chat.replies.tools import Function
from outrider.chat.replies.varying import converted

_NEVER = "(?!)"
_MOST_MENTIONS = 64  # of calls in one thought, that are tried as the start of its last calls


class ReplyReader:
    """Text that does not begin a call of one of the `functions` stays content.

    Unless the reply `is_free`, a grammar holds it to calls or to a format. Then whatever follows
    the start of its content is content too, even if it looks like a mark.
    """

    def __init__(
        self,
        thinking: Thinking | None,
        phase: Phase,
        form: CallForm | None = None,
        functions: Mapping[str, Function] | None = None,
        is_free: bool = True,
    ) -> None:
        self.is_thinking = phase is Phase.THINKING
        self.content_spans: list[range] = []  # where in the text each piece of the content stood
        self._thinking, self._phase, self._is_free = thinking, phase, is_free
        self._form, self._functions = form, functions or {}
        self._first_call = self._call_pattern(form.trigger + form.lead) if form else _NEVER
        tags = regex.split("(?=<)", thinking.close) if thinking and thinking.answer else []
        self._some_of_close = "".join(f"(?:{regex.escape(tag)})?" for tag in tags if tag)
        self._scanner, self._parts = Scanner(), list[Part]()
        self._special: set[int] = set()  # places in the text of the characters of special tokens
        self._is_cut_off = False
        self._reading = self._read()

    def add(self, text: str, mark: str = "") -> list[Part]:
        """Return what has become certain. `mark` is the special token that the text ends with."""
        self._scanner.add(text)
        end = self._scanner.position + len(self._scanner.text)
        self._special.update(range(end - len(mark), end))
        next(self._reading, None)
        parts, self._parts = merged(self._parts), []
        return parts

    def end(self, is_cut_off: bool = False) -> list[Part]:
        """Return the rest. It `is_cut_off` if a limit or a stop string ended the reply."""
        self._scanner.ended, self._is_cut_off = True, is_cut_off
        return self.add("")

    def last_calls(self, thought: str) -> str:
        """Return the whole calls that a text ends with, if it ends with any."""
        heads = regex.finditer(self._first_call, thought)
        for start in [head.start() for head in heads][-_MOST_MENTIONS:]:
            reader = ReplyReader(None, Phase.HAS_THOUGHT, self._form, self._functions, False)
            parts = reader.add(thought[start:]) + reader.end()
            if not text_of(parts, "content") and all(
                _is_json(c.arguments) for c in calls_in(parts)
            ):
                return thought[start:]
        return ""

    def _read(self) -> Reading[None]:
        thinking = self._thinking
        if thinking and thinking.answer:
            yield from self._read_messages(thinking)
        else:
            if thinking and self._phase is not Phase.ANSWERING:
                yield from self._read_first_thoughts(thinking)
            yield from self._read_answer(thinking)
        yield from self._scanner.until(_NEVER, self._write_content)

    def _read_first_thoughts(self, thinking: Thinking) -> Reading[None]:
        scanner, close = self._scanner, BLANKS + loosely(thinking.close)
        while self.is_thinking or (yield from scanner.take(BLANKS + loosely(thinking.open))):
            yield from self._read_thought(close)
        if self._is_free:  # some models close a thought that they never opened
            yield from scanner.take(rf"{close}\s*")

    def _read_answer(self, thinking: Thinking | None) -> Reading[None]:
        scanner, form, calls = self._scanner, self._form, self._first_call
        if form and (form.only_at_start or not self._is_free):
            yield from self._read_calls((yield from scanner.take(calls)))
            calls = _NEVER
        opening = loosely(thinking.open) if thinking else _NEVER
        while self._is_free and (
            found := (yield from scanner.until(f"{calls}|(?P<open>{opening})", self._write_content))
        ):
            if not found["open"]:
                yield from self._read_calls(found)
            elif thinking and self._holds_special_token(found):
                yield from self._read_later_thought(thinking, calls)
            else:
                self._write_content(found[0], scanner.position - len(found[0]))

    def _read_later_thought(self, thinking: Thinking, calls: str) -> Reading[None]:
        """The grammar takes a thought amid the content for content, and so holds calls in it."""
        scanner, self.is_thinking = self._scanner, True
        end = rf"(?P<close>{BLANKS}{loosely(thinking.close)}\s*)"
        yield from scanner.take(r"\s*")
        found = yield from scanner.until(f"{calls}|{end}", self._write_reasoning)
        self.is_thinking = False
        if found and not found["close"]:
            yield from self._read_calls(found)

    def _read_messages(self, thinking: Thinking) -> Reading[None]:
        """Read a reply in which each message has a header, until its calls or its end."""
        scanner, end = self._scanner, BLANKS + loosely(thinking.close)
        header = thinking.open if self.is_thinking else None  # of the message that is open
        if self._is_free:
            header = thinking.answer if self._phase is Phase.ANSWERING else header
            # A message may lack its closing mark, or some of the tags in that.
            headers = f"{loosely(thinking.open)}|{_with_blanks(thinking.answer)}"
            end += f"|{self._some_of_close}(?P<header>{headers})"
        while True:
            if header is None:
                if head := (yield from scanner.take(self._first_call)):
                    return (yield from self._read_calls(head))
                if scanner.ended and regex.fullmatch(self._first_call, scanner.text, partial=True):
                    scanner.text = ""  # the reply has ended inside a call's head
                found = yield from scanner.take(BLANKS + thinking.any_header)
                header = found[0] if found else thinking.answer
                if not found and regex.fullmatch(thinking.any_header, scanner.text, partial=True):
                    scanner.text = ""  # the reply has ended inside a header
            if _is_header_of(thinking.open, header):
                found = yield from self._read_thought(end)
            elif self._is_free or (self._functions and header == thinking.preamble):
                found = yield from self._read_message(end)
            else:
                return
            if not found:
                return
            header = found.groupdict().get("header")

    def _read_message(self, end: str) -> Reading[Found]:
        scanner = self._scanner
        if self.content_spans and not (yield from scanner.take(r"\Z")):
            self._parts.append(Part("content", "\n\n"))
        while found := (yield from self._read_text(end, self._write_content)):
            if not found.groupdict().get("header") or self._holds_special_token(found):
                break
            self._write_content(found[0], scanner.position - len(found[0]))
        return found

    def _read_thought(self, end: str) -> Reading[Found]:
        scanner, self.is_thinking = self._scanner, True
        yield from scanner.take(r"\s*")
        found = yield from self._read_text(end, self._write_reasoning)
        self.is_thinking = False
        if not (self._thinking and self._thinking.answer):  # there a header may begin with a blank
            yield from scanner.take(r"\s*")
        return found

    def _read_text(self, end: str, write: Callable[..., None]) -> Reading[Found]:
        """Read a thought or a message up to the pattern `end`, and return its match.

        A call in there is only a mention, unless the reply ends right after it. So from a call's
        head on, the text is held back until that is known.
        """
        scanner, call = self._scanner, f"{self._some_of_close}(?P<call>{self._first_call})"
        found = yield from scanner.until(f"{end}|{call}", write)
        if not (found and found["call"]):
            return found
        start, held, head = scanner.position - len(found[0]), [found[0]], found
        found = yield from scanner.until(end, held.append)
        text = "".join(held)
        calls = "" if found or self._is_cut_off else self.last_calls(text)
        if len(text) - len(calls) > head.start("call") - head.start():
            write(text.removesuffix(calls), start)
        if calls:
            scanner.text = calls
            yield from self._read_calls((yield from scanner.take(self._first_call)))
        return found

    def _read_calls(self, head: Found) -> Reading[None]:
        scanner, form = self._scanner, self._form
        write = functools.partial(self._write, "arguments")
        assert form is not None
        next_call = _NEVER if form.between is None else self._call_pattern(form.between)
        while head:
            self._parts.append(Part("call", head["name"]))
            function = self._functions[head["name"]]
            if not (yield from read_arguments(form.arguments, function, scanner, write)):
                return self._drop_rest_if_cut_off()
            yield from scanner.take(_with_blanks(form.tail))
            if not (head := (yield from scanner.take(next_call))):
                yield from scanner.take(_with_blanks(form.closing))
                yield from scanner.take(r"\s*")
                self._drop_rest_if_cut_off()

    def _drop_rest_if_cut_off(self) -> None:
        """What is left then is the beginning of a key, or of the marks around a call."""
        if self._is_cut_off:
            self._scanner.text = ""

    def _call_pattern(self, before: str) -> str:
        """Match what comes before a call, and its head."""
        assert self._form is not None
        names = "|".join(map(regex.escape, self._functions)) or _NEVER
        name = rf"(?P<name>{names})(?![\w.:-])"
        heads = filter(None, (self._form.head, self._form.other_head))
        choices = (name.join(map(_with_blanks, head.split(NAME))) for head in heads)
        return f"{_with_blanks(before)}(?:{'|'.join(choices)})"

    def _holds_special_token(self, just_read: regex.Match[str]) -> bool:
        """Tell a real mark from one that is spelt out, as in an answer about chat templates."""
        end = self._scanner.position
        return not self._special.isdisjoint(range(end - len(just_read[0]), end))

    def _write_content(self, text: str, start: int | None = None) -> None:
        """The text is what the scanner is about to read, unless it stood at an earlier `start`."""
        if start is None and self._is_unfinished_mark(text):
            return
        start = self._scanner.position if start is None else start
        span = range(start, start + len(text))
        if self._is_free and not self._special.isdisjoint(span):
            text = "".join(itertools.compress(text, (n not in self._special for n in span)))
        if text:
            self.content_spans.append(span)
            self._parts.append(Part("content", text))

    def _write_reasoning(self, text: str, start: int | None = None) -> None:
        if start is not None or not self._is_unfinished_mark(text):
            self._write("reasoning", text)

    def _write(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _is_unfinished_mark(self, text: str) -> bool:
        """Text that is still held back at the end began like a header or a call's head."""
        if not self._scanner.ended:
            return False
        form, start = self._form, self._scanner.position + len(text) - len(text.lstrip())
        trigger = form.trigger if form and self._functions and not form.only_at_start else ""
        is_call = bool(trigger) and self._is_cut_off and text.lstrip().startswith(trigger)
        return is_call or start in self._special


def _with_blanks(text: str) -> str:
    """Return a pattern for a text of a form, which also allows blanks where a model may put any."""
    return "".join(converted(text, lambda fixed: loosely(with_gaps(fixed)), "(?:{})".format))


def _is_header_of(usual_header: str, header: str) -> bool:
    """Compare them by what comes before the last mark, such as `<|channel|>analysis`."""
    recipient = regex.escape(usual_header.rpartition("<")[0].strip())
    return bool(regex.search(rf"{recipient}(?![\w.:-])", header))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
