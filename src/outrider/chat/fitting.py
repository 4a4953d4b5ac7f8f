"""Fitting any chat to a model's template, so that the model sees all of it.

Templates refuse or drop what their authors did not foresee, such as a second system message or a
past call. We find that out by rendering sample chats, and rewrite only what would be lost.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from outrider.chat import probes, rewrites
from outrider.chat.replies import writing
from outrider.chat.replies.dialect import BARE_FUNCTION, Dialect
from outrider.chat.replies.forms import CALL_FORMS
from outrider.chat.replies.tools import Tool
from outrider.chat.rewrites import Chat
from outrider.chat.template import CONTINUE, GREETING, ChatTemplate, Message, Variables, normalised
from outrider.chat.unreadable import with_text_only
from outrider.errors import OutriderError

Loses = Callable[..., bool]  # whether the template loses part of a chat with these messages

_OLDER_MISTRALS = CALL_FORMS["nemo"], CALL_FORMS["mistral3.2"]
_LONG_ID = "call_0123456789abcdef"


class Fitting:
    def __init__(self, template: ChatTemplate, dialect: Dialect) -> None:
        self._template, self._dialect = template, dialect
        self._loses = functools.lru_cache(256)(functools.partial(probes.loses, template))

    def fitted(
        self, messages: Sequence[Message], variables: Variables | None, tools: Sequence[Tool] = ()
    ) -> tuple[Chat, Variables]:
        """Return the messages and the variables to give the template."""
        given = [
            _with_parsed_calls(_with_known_role(normalised(message, number)), number)
            for number, message in enumerate(with_text_only(messages), 1)
        ]
        variables, listed = dict(variables or {}), self._as_template_takes(tools) if tools else None
        variables |= {"tools": listed} if listed else {}

        # Mistral's older templates can show text before a call only if that is all one text.
        # They then count it as an answer, and would refuse the real answer as a second one.
        any_order = self._dialect.calls in _OLDER_MISTRALS and any(map(_has_calls, given))
        variables |= probes.ANY_ORDER if any_order else {}

        def loses(*shape: str, id: str | None = "call00000", any_order: bool = False) -> bool:
            can_write_chats = not self._loses(("user",), bool(listed), None, False)
            return can_write_chats and self._loses(shape, bool(listed), id, any_order)

        def rewritten(loses: Loses) -> Chat:
            chat = rewrites.with_results_in_order(given)
            if loses("user", "empty", "user"):
                chat = rewrites.without_empty_answers(chat, bool(variables.get(CONTINUE)))
            if loses("user", "assistant", "assistant", "user"):
                chat = rewrites.with_runs_joined(chat, "assistant", after=("assistant",))
            chat = _with_roles_in_order(self._with_visible_calls(chat, loses), loses)
            if tools and not listed:
                chat = writing.with_tools(chat, tools, self._dialect.calls)
            # Mistral Nemo's template shows the system's text only if the user has spoken last.
            ending = () if chat[-1]["role"] == "user" else ("assistant",)
            return rewrites.without_system_role(chat) if loses("system", "user", *ending) else chat

        chat = rewritten(loses)
        if loses(*probes.shape_of(chat), any_order=any_order):
            # The samples have missed something. Turns of plain text are what any template takes.
            plainest = rewritten(lambda *shape, **options: True)
            chat = chat if loses(*probes.shape_of(plainest)) else plainest
        return chat, variables

    @property
    def _is_taught(self) -> bool:
        """Whether the model has no form of calls of its own, and so is told of ours."""
        return self._dialect.calls == CALL_FORMS["list"]

    def _with_visible_calls(self, chat: Chat, loses: Loses) -> Chat:
        if not any(_has_calls(message) or message["role"] == "tool" for message in chat):
            return chat
        form = self._dialect.calls
        if self._is_taught or loses("user", "call", "tool"):
            chat = writing.with_calls_as_text(chat, form)
            if self._is_taught or loses("user", "assistant", "tool"):
                # SmolLM2 takes a bare result, in tags or not, as a cue to make the same call again.
                is_smollm2 = self._is_taught and "SmolLM" in (self._template.source or "")
                chat = writing.with_results_as_text(chat, explained=is_smollm2)
            return chat
        needs_ids = loses("user", "call", "tool", id=None)
        if needs_ids or loses("user", "assistant", "tool") or loses("user", "tool"):
            chat = rewrites.with_stray_results_as_users(chat)
        if needs_ids:
            chat = rewrites.with_ids(chat, short=loses("user", "call", "tool", id=_LONG_ID))
        if loses("user", "calls", "tool", "tool"):
            chat = rewrites.with_one_call_at_a_time(chat)
        if form in _OLDER_MISTRALS:
            chat = [
                writing.with_calls_as_text([m], form)[0] if m.get("content") else m for m in chat
            ]
        elif loses("user", "text+call", "tool"):
            chat = rewrites.with_text_apart_from_calls(chat, len(chat))
        elif loses("user", "text+call", "tool", "assistant", "user"):  # only once it has answered
            answers = [n for n, name in enumerate(probes.shape_of(chat)) if name == "assistant"]
            chat = rewrites.with_text_apart_from_calls(chat, max(answers, default=0))
        if form == CALL_FORMS["gpt-oss"]:
            chat = list(map(rewrites.with_text_or_reasoning, chat))
        return chat

    def _as_template_takes(self, tools: Sequence[Tool]) -> Sequence[Tool] | None:
        """Some templates fail on a tool with no description. Return None if it shows no tools."""
        filled = [{**tool, "function": {**BARE_FUNCTION, **tool["function"]}} for tool in tools]
        for listed in () if self._is_taught else (tools, filled):
            if tools[0]["function"]["name"] in self._template.attempt(GREETING, tools=listed):
                return listed
        return None


def _with_roles_in_order(chat: Chat, loses: Loses) -> Chat:
    if loses("system", "system", "user"):
        chat = rewrites.with_opening_systems_joined(chat)
    if loses("user", "assistant", "system", "user") or loses("system", "user", "system", "user"):
        chat = rewrites.with_later_systems_as_users(chat)
    if any(message["role"] == "user" for message in chat):
        needs_user_first = loses("assistant", "user")
    else:
        needs_user_first = loses("system") or loses(*probes.shape_of(chat))
    if needs_user_first:
        chat = rewrites.with_user_first(chat)
    if loses("user", "user"):
        chat = rewrites.with_runs_joined(chat, "user", after=("user", "tool"))
    return chat


def _has_calls(message: Message) -> bool:
    return bool(message.get("tool_calls"))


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
            if not isinstance(arguments, Mapping):
                arguments = {"arguments": arguments} if arguments else {}
            calls.append({**call, "function": {"name": name, "arguments": arguments}})
    except (AttributeError, KeyError, TypeError) as error:
        raise OutriderError(
            f"Each call in message {number} needs a function with a name."
        ) from error
    return {"content": "", **message, "tool_calls": calls} if calls else message


def _parsed(arguments: str) -> Any:
    """A call that was cut off must not end the conversation."""
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return {}
