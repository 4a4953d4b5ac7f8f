"""Finding out which forms a model uses, and what its template does with tools."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from outrider.chat.replies import response_template, writing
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
from outrider.chat.replies.tools import Tool, Tools
from outrider.chat.template import (
    GREETING,
    REASONING_KEYS,
    ChatTemplate,
    Message,
    Variables,
    normalised,
)
from outrider.errors import OutriderError

_LEAST = {"description": "", "parameters": {"type": "object", "properties": {}}}
_TOOL = {"type": "function", "function": {"name": "a_probe", **_LEAST}}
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
        told, lfm = self._rendered(GREETING, [_TOOL]), CALL_FORMS["lfm"]
        text = told + self._with_call if "a_probe" in told else ""
        known = (name for sign, name in SIGNS.items() if sign.replace(NAME, "a_probe") in text)
        if name := next(known, None):
            return CALL_FORMS[name]
        if described := response_template.call_form_in(self._described):
            return described
        return lfm if self._is_token(lfm.trigger) else CALL_FORMS["list"]

    def prepared(
        self, messages: Sequence[Message], variables: Variables | None, tools: Tools
    ) -> tuple[Sequence[Message], Variables]:
        """Return what to give the template, so that the model sees tools, calls and results."""
        chat: Sequence[Message] = [
            _with_parsed_calls(normalised(message, number), number)
            for number, message in enumerate(messages, 1)
        ]
        variables, is_taught = dict(variables or {}), self.calls == CALL_FORMS["list"]
        if is_taught or "an_argument" not in self._with_call:
            chat = writing.with_calls_as_text(chat, self.calls)
        if is_taught or "a_result" not in self._with_call:
            # SmolLM2 takes a bare result, in tags or not, as a cue to make the same call again.
            is_smollm2 = is_taught and "SmolLM" in (self._template.source or "")
            chat = writing.with_results_as_text(chat, explained=is_smollm2)
        if self._wants_turns:
            chat = writing.with_alternating_roles(chat)
        if self.calls == CALL_FORMS["gpt-oss"]:
            chat = list(map(_with_text_or_reasoning, chat))
        if not tools.offered:
            return chat, variables
        filled = [{**tool, "function": {**_LEAST, **tool["function"]}} for tool in tools.offered]
        for offered in () if is_taught else (tools.offered, filled):
            if offered[0]["function"]["name"] in self._rendered(GREETING, offered):
                return chat, variables | {"tools": offered}
        return writing.with_tools(chat, tools.offered, self.calls, self._has_system), variables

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
            if self._rendered(GREETING, None, enable_thinking=think, **variables):
                return {"enable_thinking": think, **variables}
        return {"enable_thinking": think}

    @property
    def writes_think_tags(self) -> bool:
        return self.thinking in (None, THINK_TAGS)

    @functools.cached_property
    def _wants_turns(self) -> bool:
        """Whether it refuses two messages of the user's in a row."""
        return not self._rendered(GREETING * 2)

    @functools.cached_property
    def _has_system(self) -> bool:
        """Whether it shows a system message."""
        return "a_rule" in self._rendered([{"role": "system", "content": "a_rule"}, *GREETING])

    @functools.cached_property
    def _with_call(self) -> str:
        return self._rendered(_CHAT, [_TOOL])

    def _rendered(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, **variables: Any
    ) -> str:
        """Return nothing if the template fails."""
        try:
            return self._template.render(messages, {"tools": tools, **variables})
        except OutriderError:
            return ""


def _with_parsed_calls(message: Message, number: int) -> Message:
    """APIs hold a call's arguments as JSON text, and templates want them parsed."""
    calls = []
    try:
        for call in message.get("tool_calls") or ():
            name, given = str(call["function"]["name"]), call["function"].get("arguments") or {}
            arguments = _parsed(given) if isinstance(given, str) else given
            calls.append({**call, "function": {"name": name, "arguments": arguments}})
    except (KeyError, TypeError) as error:
        raise OutriderError(
            f"Each call in message {number} needs a function with a name."
        ) from error
    return {**message, "tool_calls": calls} if calls else message


def _parsed(arguments: str) -> Any:
    """A call that was cut off must not end the conversation."""
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return {}


def _with_text_or_reasoning(message: Message) -> Message:
    """Before a call, gpt-oss's template has room for only one of the two."""
    is_crowded = message.get("tool_calls") and message.get("content")
    return {k: v for k, v in message.items() if not (is_crowded and k in REASONING_KEYS)}
