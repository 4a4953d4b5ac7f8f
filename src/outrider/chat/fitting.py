"""Fitting any chat to a model's template, so that the model sees all of it.

Templates refuse or drop what their authors did not foresee, such as a second system message or a
past call. We find that out by rendering sample chats, and rewrite only what would be lost.
"""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any

from outrider.chat.replies import writing
from outrider.chat.replies.dialect import BARE_FUNCTION, Dialect
from outrider.chat.replies.forms import CALL_FORMS
from outrider.chat.replies.tools import Tool
from outrider.chat.template import (
    GREETING,
    REASONING_KEYS,
    ChatTemplate,
    Message,
    Variables,
    normalised,
)
from outrider.errors import OutriderError


class Fitting:
    def __init__(self, template: ChatTemplate, dialect: Dialect) -> None:
        self._template, self._dialect = template, dialect
        self._loses = functools.cache(functools.partial(_loses_a_message, template))

    def fitted(
        self, messages: Sequence[Message], variables: Variables | None, tools: Sequence[Tool] = ()
    ) -> tuple[list[Message], Variables]:
        """Return the messages and the variables to give the template."""
        chat = [
            _with_parsed_calls(_with_known_role(normalised(message, number)), number)
            for number, message in enumerate(messages, 1)
        ]
        chat, variables = self._with_visible_calls(chat), dict(variables or {})
        if self._loses("system", "system", "user"):
            chat = _with_opening_systems_joined(chat)
        if self._loses("user", "assistant", "system", "user"):
            chat = _with_later_systems_as_users(chat)
        if self._loses("user", "user"):
            chat = _with_alternating_roles(chat)
        if tools and (listed := self._as_template_takes(tools)):
            variables["tools"] = listed
        elif tools:
            chat = writing.with_tools(chat, tools, self._dialect.calls)
        return _without_system_role(chat) if self._loses("system", "user") else chat, variables

    @property
    def _is_taught(self) -> bool:
        """Whether the model has no form of calls of its own, and so is told of ours."""
        return self._dialect.calls == CALL_FORMS["list"]

    def _with_visible_calls(self, chat: list[Message]) -> list[Message]:
        dialect = self._dialect
        if not any(message.get("tool_calls") or message["role"] == "tool" for message in chat):
            return chat
        if self._is_taught or not dialect.shows_calls:
            chat = writing.with_calls_as_text(chat, dialect.calls)
        if self._is_taught or not dialect.shows_results:
            # SmolLM2 takes a bare result, in tags or not, as a cue to make the same call again.
            is_smollm2 = self._is_taught and "SmolLM" in (self._template.source or "")
            chat = writing.with_results_as_text(chat, explained=is_smollm2)
        if dialect.calls == CALL_FORMS["gpt-oss"]:
            chat = list(map(_with_text_or_reasoning, chat))
        return chat

    def _as_template_takes(self, tools: Sequence[Tool]) -> Sequence[Tool] | None:
        """Some templates fail on a tool with no description. Return None if it shows no tools."""
        filled = [{**tool, "function": {**BARE_FUNCTION, **tool["function"]}} for tool in tools]
        for listed in () if self._is_taught else (tools, filled):
            if tools[0]["function"]["name"] in self._template.attempt(GREETING, tools=listed):
                return listed
        return None


def _loses_a_message(template: ChatTemplate, *roles: str) -> bool:
    """Tell whether a template that can write a chat refuses these roles, or drops one's text."""
    chat = [{"role": role, "content": f"a_text_{number}"} for number, role in enumerate(roles)]
    text = template.attempt(chat)
    return any(each["content"] not in text for each in chat) and bool(template.attempt(GREETING))


def _opening_systems(chat: list[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] == "system", chat))


def _joined(*messages: Message) -> Message:
    return {**messages[0], "content": "\n\n".join(each.get("content", "") for each in messages)}


def _with_opening_systems_joined(chat: list[Message]) -> list[Message]:
    opening = _opening_systems(chat)
    return [_joined(*opening), *chat[len(opening) :]] if opening else chat


def _with_later_systems_as_users(chat: list[Message]) -> list[Message]:
    start = len(_opening_systems(chat))
    return chat[:start] + [
        {**message, "role": "user"} if message["role"] == "system" else message
        for message in chat[start:]
    ]


def _with_alternating_roles(chat: list[Message]) -> list[Message]:
    """Add a user's message to the one before it, if that is the user's too or a tool's result."""
    runs: list[list[Message]] = []
    for message in chat:
        if message["role"] == "user" and runs and runs[-1][0]["role"] in ("user", "tool"):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(*run) if run[1:] else run[0] for run in runs]


def _without_system_role(chat: list[Message]) -> list[Message]:
    """Put the system's text at the start of the user's first message."""
    if not _opening_systems(chat):
        return chat
    count = 2 if chat[1:] and chat[1]["role"] == "user" else 1
    return [{**_joined(*chat[:count]), "role": "user"}, *chat[count:]]


def _with_known_role(message: Message) -> Message:
    """OpenAI's newer name for the system's role is unknown to most templates."""
    return {**message, "role": "system"} if message["role"] == "developer" else message


def _with_parsed_calls(message: Message, number: int) -> Message:
    """APIs hold a call's arguments as JSON text, and templates want them parsed."""
    calls = []
    try:
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)  # `transformers` takes it bare too
            name, given = str(function["name"]), function.get("arguments") or {}
            arguments = _parsed(given) if isinstance(given, str) else given
            calls.append({**call, "function": {"name": name, "arguments": arguments}})
    except (AttributeError, KeyError, TypeError) as error:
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
