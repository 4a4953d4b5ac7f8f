"""The Lark grammar of a reply: a thought, and then an answer or calls that fit their tools."""

import re
from collections.abc import Iterable

from outrider.chat.replies.argument_grammar import ArgumentRules
from outrider.chat.replies.forms import CALL_FORMS, JSON, NAME, CallForm, Thinking
from outrider.chat.replies.parts import Phase
from outrider.chat.replies.scanner import with_gaps
from outrider.chat.replies.tools import Function, Tools
from outrider.sampling.lark import Rules, literal, one_of
from outrider.sampling.schemas import Schema, for_llguidance

_BLANKS = r"/\s{0,8}/"
_SAY_MORE_OF_KEYS = ("additionalProperties", "required", "allOf", "anyOf", "oneOf", "$ref")


def reply_grammar(
    thinking: Thinking | None,
    phase: Phase,
    form: CallForm | None,
    tools: Tools | None,
    answer: Schema | None,
) -> str:
    """`answer` is the schema of an answer that is no call. Without one, that is any text."""
    rules = Rules()
    channel = thinking.answer if thinking and phase is not Phase.ANSWERING else ""
    is_free = answer is None and not (tools and tools.required) and not channel
    opens_by_head = bool(is_free and form and form.only_at_start)
    calls = (
        _Calls(rules, form, tools).rule(opens_by_head) if form and tools and tools.callable else ""
    )

    def body(text: str) -> str:
        """Return the ways in which the reply goes on. `text` is what it may write freely."""
        if form and tools and tools.forbidden:
            text = rules.add(f"{text} & ~({_with_trigger(form)})", lexeme=True)
        words = text if answer is None else rules.json(answer)
        choices = [] if tools and tools.required else [f"{literal(channel)} {words}"]
        if form and calls:
            trigger = (
                literal(form.trigger) if form.exact else _up_to_name(form.trigger + form.lead, form)
            )
            if is_free:
                trigger = "" if opens_by_head else rules.add(f"{text} {trigger}", lazy=True)
            elif not form.exact:
                trigger = rules.add(trigger, lazy=True)
            choices.append(f"{trigger} {calls}")
        return rules.add(" | ".join(choices))

    start = body("TEXT")
    if thinking and phase in (Phase.MAY_THINK, Phase.THINKING):
        opening = r"/\s*/ " * is_free + literal(thinking.open) if phase is Phase.MAY_THINK else ""
        thought = rules.add(f"{opening} TEXT {literal(thinking.close)}", lazy=True)
        gap = "" if is_free or channel else r"/\s{1,4}/?"
        start = f"{thought} {gap} {start}"
        if opening:  # a trigger inside the thought must not count
            start += " | " + body(rules.add(f"TEXT & ~({opening} TEXT)", lexeme=True))
    return "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *rules.lines])


def _with_trigger(form: CallForm) -> str:
    """Return the texts that a call may stand in."""
    if form.only_at_start or not form.trigger:
        return f"{literal(form.trigger + form.head.partition(NAME)[0].partition(':')[0])} TEXT"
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
            head = self._loosely(heads) if opens_by_head else one_of(heads)
            choices.append(f"{head} {self._arguments(function)} {literal(form.tail)}")
        call = self._rules.add(" | ".join(choices))
        more = f"({literal(form.between)} {call})*" if form.between and self._tools.several else ""
        return self._rules.add(f"{literal(form.lead)} {call} {more} {literal(form.closing)}")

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
        schema = function.schema | {"type": "object"}
        if schema.get("properties") == {} and schema.keys().isdisjoint(_SAY_MORE_OF_KEYS):
            schema["additionalProperties"] = False  # a tool without parameters
        held = function._replace(schema=for_llguidance(schema, function.strict, function.name))
        if self._form.arguments == JSON:
            return self._rules.json(held.schema)
        return ArgumentRules(self._rules, self._form.arguments, held).rule(self._form.exact)
