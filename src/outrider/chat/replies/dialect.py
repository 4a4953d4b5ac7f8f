"""Finding out which forms a model uses for its thinking and its calls."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from outrider.chat.replies import response_template
from outrider.chat.replies.forms import (
    CALL_FORMS,
    NAME,
    SIGNS,
    THINK_TAGS,
    THINKING,
    CallForm,
    Thinking,
)
from outrider.chat.replies.parts import Phase
from outrider.chat.template import GREETING, ChatTemplate, Message, Variables

BARE_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
PROBE_TOOL = {"type": "function", "function": {"name": "a_probe", **BARE_FUNCTION}}
_CALLED = {"name": "a_probe", "arguments": {"a_key": "an_argument"}}
_CALL = {"id": "123456789", "type": "function", "function": _CALLED}
_CHAT: list[Message] = [
    *GREETING,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "a_result", "tool_call_id": "123456789", "name": "a_probe"},
]
_NEAREST_EFFORTS = {"low": ["low"], "medium": ["medium", "high"], "high": ["high", "xhigh"]}


class Dialect:
    def __init__(
        self, template: ChatTemplate, is_token: Callable[[str], bool], described: Mapping[str, Any]
    ) -> None:
        """`described` is the model's `response_template`, or empty."""
        self._template, self._is_token, self._described = template, is_token, described

    @functools.cached_property
    def thinking(self) -> Thinking | None:
        """A model that thinks has the marks in its template, or a token of its own for them."""
        source = self._template.source or ""
        known = (form for form in THINKING if form.open.strip() in source)
        by_token = (form for form in THINKING if self._is_token(form.open))
        return (
            next(known, None)
            or response_template.thinking_in(self._described)
            or next(by_token, None)
        )

    @functools.cached_property
    def calls(self) -> CallForm:
        """A form in our table goes before the model's own description, as we know its blanks."""
        told, lfm = self._template.attempt(GREETING, tools=[PROBE_TOOL]), CALL_FORMS["lfm"]
        text = told + self._template.attempt(_CHAT, tools=[PROBE_TOOL]) if "a_probe" in told else ""
        known = (name for sign, name in SIGNS.items() if sign.replace(NAME, "a_probe") in text)
        if name := next(known, None):
            return CALL_FORMS[name]
        if described := response_template.call_form_in(self._described):
            return described
        return lfm if self._is_token(lfm.trigger) else CALL_FORMS["list"]

    def phase(self, end: str, begun: str | None) -> Phase:
        """`end` is the end of the prompt, and `begun` the message that the model goes on with."""
        if (form := self.thinking) is None:
            return Phase.ANSWERING
        if begun is not None:
            is_open = form.close not in begun and form.open.strip() in begun
            return Phase.THINKING if is_open else Phase.ANSWERING
        if end.rstrip().endswith(form.open.strip()):
            return Phase.THINKING
        is_closed = not form.answer and end.rstrip().endswith(form.close)
        return Phase.HAS_THOUGHT if is_closed else Phase.MAY_THINK

    def effort_variables(self, effort: str) -> Variables:
        """Return the variables that ask for so much reasoning, in words that the template takes."""
        think = effort not in ("none", "minimal")
        level = effort if effort in _NEAREST_EFFORTS else "high" if think else "low"
        for word in _NEAREST_EFFORTS[level]:  # the second name is Muse Glimmer's
            variables = {"reasoning_effort": word, "reasoning_strength": word}
            if self._template.attempt(GREETING, enable_thinking=think, **variables):
                return {"enable_thinking": think, **variables}
        return {"enable_thinking": think}

    @property
    def writes_think_tags(self) -> bool:
        return self.thinking in (None, THINK_TAGS)
