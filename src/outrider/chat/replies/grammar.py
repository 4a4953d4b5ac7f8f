"""The Lark grammar of a reply: a thought, and then an answer or calls that fit their tools."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from outrider.chat.replies.argument_grammar import ArgumentRules, held
from outrider.chat.replies.forms import CALL_FORMS, NAME, CallForm, Thinking
from outrider.chat.replies.parts import Phase
from outrider.chat.replies.scanner import with_gaps
from outrider.chat.replies.tools import Function, Tools, is_free_text
from outrider.chat.replies.varying import converted, usual
from outrider.sampling.lark import Rules, literal, regex
from outrider.sampling.schemas import Schema

_BLANKS = r"/\s{0,8}/"
_GAP = r"/\s{1,4}/?"  # after a thought or a call


class ReplyShape(NamedTuple):
    thinking: Thinking | None
    phase: Phase
    form: CallForm
    tools: Tools
    answer: Schema | None  # of an answer that is no call. Without one, that is any text.


def reply_grammar(shape: ReplyShape) -> str:
    """The reply may also end inside its thought. `ThoughtEnding` decides whether it really does."""
    rules = Rules()
    write = _in_messages if shape.thinking and shape.thinking.answer else _in_one_text
    return rules.grammar(write(rules, shape))


def _in_one_text(rules: Rules, shape: ReplyShape) -> str:
    thinking, phase, form, tools, answer = shape
    is_free = is_free_text(answer, tools)
    opens_by_head = is_free and form.only_at_start
    calls = _Calls(rules, form, tools).rule(opens_by_head) if tools.callable else ""

    def body(text: str) -> str:
        """Return the ways in which the reply goes on. `text` is what it may write freely."""
        if tools.forbidden:
            text = rules.add(f"{text} & ~({_with_trigger(form)})", lexeme=True)
        words = text if answer is None else rules.json(answer)
        choices = [] if tools.required else [words]
        if calls:
            trigger = _trigger(form)
            if is_free:
                trigger = "" if opens_by_head else rules.add(f"{text} {trigger}", lazy=True)
            elif not form.exact:
                trigger = rules.add(trigger, lazy=True)
            choices.append(f"{trigger} {calls}")
        return rules.add(" | ".join(choices))

    if not thinking or phase is Phase.ANSWERING:
        return body("TEXT")
    close = literal(thinking.close)
    opened = rules.add(rf"{'/[[:space:]]*/' * is_free} {literal(thinking.open)} TEXT", lexeme=True)
    after = "reply" if is_free else f"{_GAP} {body('TEXT')}"  # a free reply may think again
    # A trigger inside a thought must not count.
    no_thought = body(rules.add(f"TEXT & ~{opened}", lexeme=True))
    thought = rules.add(f"{opened} {close}", lazy=True)
    rules.lines.append(f"reply: {thought} {after} | {opened} | {no_thought}")
    if phase is Phase.THINKING:
        return f"{rules.add(f'TEXT {close}', lazy=True)} {after} | TEXT"
    return "reply" if is_free or phase is Phase.MAY_THINK else body("TEXT")


def _in_messages(rules: Rules, shape: ReplyShape) -> str:
    """Thoughts and messages to the user may follow one another, until calls or the end."""
    thinking, phase, form, tools, answer = shape
    assert thinking is not None
    closed = rules.add(f"TEXT {literal(thinking.close)}", lazy=True)
    text, preamble = f"({closed} message | TEXT)", literal(thinking.preamble)
    # Where the answer is no free text, a preamble must lead to a call.
    has_preamble = bool(preamble and tools.callable and not is_free_text(answer, tools))
    choices = [f"{literal(thinking.open)} {text}"]
    if not tools.required:
        header = f"({_exactly(thinking.answer)})" + f" & ~{preamble}" * has_preamble
        header = rules.add(header, lexeme=True)
        choices.append(f"{header} {text if answer is None else rules.json(answer)}")
    calls = []
    if tools.callable:
        trigger = _trigger(form) if form.exact else rules.add(_trigger(form), lazy=True)
        calls.append(f"{trigger} {_Calls(rules, form, tools).rule(opens_by_head=False)}")
        choices += [f"{preamble} {closed} {calls[0]}"] * has_preamble
    rules.lines.append(f"message: {' | '.join(choices + calls)}")
    if phase is not Phase.ANSWERING:
        return text if phase is Phase.THINKING else "message"
    if tools.required:
        return " | ".join(calls)
    return text if answer is None else " | ".join([rules.json(answer), *calls])


def _exactly(text: str) -> str:
    return " ".join(converted(text, literal, regex)).strip()


def _trigger(form: CallForm) -> str:
    return literal(form.trigger) if form.exact else _up_to_name(form.trigger + form.lead, form)


def _with_trigger(form: CallForm) -> str:
    """Return the texts that a call may stand in."""
    if form.only_at_start or not form.trigger:
        opening = usual(form.head).partition(NAME)[0].partition(":")[0]
        return f"{literal(form.trigger + opening)} TEXT"
    if form != CALL_FORMS["list"]:
        return f"TEXT {literal(form.trigger)} TEXT"
    # A trigger that we teach takes several tokens, and an answer would be left with the first ones.
    return f"TEXT {literal(form.trigger[:-2])} TEXT | {literal(form.trigger[0])} TEXT"


def _spaced(text: str) -> str:
    """Allow more or fewer blanks wherever the text has some, as the reader does."""
    return f" {_BLANKS} ".join(map(literal, re.split(r"\s+", text)))


def _up_to_name(before: str, form: CallForm) -> str:
    """In a form that a model describes, the first tag alone may also open what is no call."""
    return _spaced((with_gaps(before) + with_gaps(form.head.partition(NAME)[0])).rstrip())


class _Calls:
    """Writes the rules for all that follows the trigger, or in an inexact form `_up_to_name`."""

    def __init__(self, rules: Rules, form: CallForm, tools: Tools) -> None:
        self._rules, self._form, self._tools = rules, form, tools

    def rule(self, opens_by_head: bool) -> str:
        """With `opens_by_head`, free text is a call once it has a trigger and a tool's head."""
        form, choices = self._form, []
        if not form.exact:
            return self._from_first_name()
        for function in self._tools.callable.values():
            heads = (h.replace(NAME, function.name) for h in (form.head, form.other_head) if h)
            head = self._loosely(heads) if opens_by_head else self._one_of(heads)
            choices.append(f"{head} {self._arguments(function)} {self._one_of([form.tail])}")
        call, more = self._rules.add(" | ".join(choices)), ""
        if form.between and self._tools.several:
            more = f"({self._between(form.between)} {call})*"
        lead, closing = self._one_of([form.lead]), literal(form.closing)
        return self._rules.add(f"{lead} {call} {more} {closing} {_GAP}")

    def _one_of(self, texts: Iterable[str]) -> str:
        """Return one lexeme, as the lexer would not go back to try a shorter one."""
        choices = " | ".join(map(_exactly, texts))
        return choices and self._rules.add(choices, lexeme=True)

    def _between(self, text: str) -> str:
        """Blanks after a call commit the model neither to a further call nor to the end."""
        after = '" "?' if text.endswith(" ") else ""
        return self._rules.add(rf"/\s{{0,4}}/ {literal(text.strip())} {after}", lexeme=True)

    def _from_first_name(self) -> str:
        form, rules, choices = self._form, self._rules, []
        before, _, after = form.head.partition(NAME)
        gap = "" if before[-1:].strip() else " "
        tail = self._lexeme(form.tail)
        for function in self._tools.callable.values():
            head = _spaced(f"{gap}{function.name}{with_gaps(after)} ")
            choices.append(f"{rules.add(head, lexeme=True)} {self._arguments(function)} {tail}")
        call, more = rules.add(" | ".join(choices)), ""
        if form.between and self._tools.several:
            more = f"({rules.add(_up_to_name(form.between, form), lexeme=True)} {call})*"
        return rules.add(f"{call} {more} {self._lexeme(form.closing)}")

    def _lexeme(self, text: str) -> str:
        return self._rules.add(_spaced(with_gaps(text)), lexeme=True) if text else ""

    def _loosely(self, heads: Iterable[str]) -> str:
        """Allow the blanks that the reader allows, or a call could pass it and not be held."""
        words = ([self._form.trigger, *head.split()] for head in heads)
        spaced = (" ".join(f"{_BLANKS} {literal(word)}" for word in each) for each in words)
        return f'{self._rules.add(" | ".join(spaced), lazy=True)} " "?'

    def _arguments(self, function: Function) -> str:
        arguments = ArgumentRules(self._rules, self._form.arguments, held(function))
        return arguments.rule(self._form.exact)
