"""Finding where a chat's messages end, in its tokens.

Between two messages a template writes a separator, such as `<|im_end|>\\n<|im_start|>user\\n`. It
closes one message and opens the next. We learn a template's separators from sample chats.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from outrider.chat.template import ChatTemplate, Message
from outrider.errors import OutriderError
from outrider.tokens import shared_length

_TEXT = "a7sample7text"
_SYSTEM, _USER, _ASSISTANT = (
    {"role": role, "content": _TEXT} for role in ("system", "user", "assistant")
)
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
SAMPLE_CHATS: list[list[Message]] = [
    [_USER, _ASSISTANT, _USER],
    [_SYSTEM, _USER],
    [
        {"role": "user", "content": "."},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": _TEXT, "tool_call_id": "123456789", "name": "f"},
    ],
]


class _Separator(NamedTuple):
    tokens: tuple[int, ...]
    least: int  # so many of its first tokens show that the message before it is whole


class Boundaries:
    def __init__(
        self,
        template: ChatTemplate,
        encode: Callable[[str], list[int]],
        is_marker: Callable[[int], bool],
    ) -> None:
        self._by_first_token: defaultdict[int, set[_Separator]] = defaultdict(set)
        for text in set(_separators(template)):
            tokens = tuple(encode(text))
            # No message can hold a marker, so one is enough. Plain words are needed in full.
            found = [_Separator(tokens[n:], 1) for n, t in enumerate(tokens) if is_marker(t)]
            if not found and text.strip():
                # The first token may merge with the message before it, and blanks with the next.
                words = tuple(encode(f"{_TEXT}{text.rstrip()}"))[len(encode(_TEXT)) :]
                found = [_Separator(words, len(words))] if words else []
            for separator in found:
                self._by_first_token[separator.tokens[0]].add(separator)

    def message_ends(self, tokens: Sequence[int]) -> set[int]:
        """Return each length at which a message is whole, up to the end of the next's opening."""
        ends: set[int] = set()
        for start, token in enumerate(tokens):
            for separator in self._by_first_token.get(token, ()):
                found = tokens[start : start + len(separator.tokens)]
                matched = shared_length(separator.tokens, found)
                ends.update(range(start + separator.least, start + matched + 1))
        return ends


def _separators(template: ChatTemplate) -> Iterator[str]:
    for messages in SAMPLE_CHATS:
        for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
            with contextlib.suppress(OutriderError):
                yield from template.render(messages, variables).split(_TEXT)[1:]
