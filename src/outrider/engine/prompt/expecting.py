"""Where later prompts will agree with a chat, found by rendering it with other endings."""

import contextlib
import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Sequence

from outrider.cache.instructions import FEWEST_TOKENS, Instructions
from outrider.cache.kinds import PAGE_SLOTS
from outrider.chat.rewrites import opening_systems
from outrider.chat.template import REASONING_KEYS, THOUGHT, Message
from outrider.engine.answer.results import Result
from outrider.engine.prompt.encoder import Encoder
from outrider.engine.request import Request
from outrider.errors import OutriderError
from outrider.tokens import shared_length

_TEXTS = ("a", "~")  # stand for what is not known yet, and have no first token in common
_REMEMBERED = 8  # system prompts


class Expecting:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._openings: OrderedDict[bytes, list[int]] = OrderedDict()  # by their digests

    def branches(self, request: Request, chat: Sequence[Message], tokens: list[int]) -> list[int]:
        """Find where two kinds of later prompt would part from this one.

        One asks another question after the same history. The other is the next turn, for which a
        template may write the start of this answer differently, as when it drops the thinking.
        """
        *earlier, last = chat
        next_turn = [{"role": role, "content": "."} for role in ("assistant", "user")]
        others = [*earlier, {**last, "content": "."}], [*chat, *next_turn]
        return [shared_length(tokens, self._encoded(request, other)) for other in others]

    def end_of_typed(self, request: Request, chat: Sequence[Message], tokens: list[int]) -> int:
        """Count the tokens that stay if the last message goes on. The last token may yet grow."""
        *earlier, last = chat
        more = {"type": "text", "text": _TEXTS[1]}
        content = last.get("content") or ""
        longer = content + _TEXTS[1] if isinstance(content, str) else [*content, more]
        other = self._encoded(request, [*earlier, {**last, "content": longer}])
        return max(0, shared_length(tokens, other) - 1)

    def next_turn(self, request: Request, chat: Sequence[Message], result: Result) -> list[int]:
        """Return the tokens of a chat with its answer, up to the opening of the next message."""
        answer, endings = _as_sent_back(chat, result), []
        for text in _TEXTS:  # the ids that the client will send are not known either
            calls = [
                call | {"id": f"{text}{n:08}"}
                for n, call in enumerate(answer.get("tool_calls", ()))
            ]
            results = [{"role": "tool", "tool_call_id": c["id"], "content": text} for c in calls]
            following = results or [{"role": "user", "content": text}]
            endings.append([{**answer, "tool_calls": calls or None}, *following])
        return self._in_common(request, [[*chat, *ending] for ending in endings])

    def instructions(
        self, request: Request, chat: Sequence[Message], tokens: list[int]
    ) -> Instructions | None:
        """Find the whole pages of a long system prompt and its tools, with no word of a user's."""
        opening = opening_systems(chat)
        tools = request.checked_tools
        if len(tokens) < FEWEST_TOKENS or not (opening or tools):
            return None
        day = self._encoder.tokenizer.template.attempt([{"role": "user", "content": "."}])
        given = ascii((opening, tools and tools.offered, request.chat_template_kwargs, day))
        if (own := self._openings.get(key := hashlib.sha256(given.encode()).digest())) is None:
            chats = [[*opening, {"role": "user", "content": text}] for text in _TEXTS]
            own = self._openings[key] = self._in_common(request, chats)
            if len(self._openings) > _REMEMBERED:
                self._openings.popitem(last=False)
        if (length := shared_length(own, tokens)) < FEWEST_TOKENS:
            return None
        begun = list(itertools.takewhile(lambda message: message["role"] != "assistant", chat))
        return Instructions(length // PAGE_SLOTS * PAGE_SLOTS, ascii(begun[len(opening) :]))

    def _in_common(self, request: Request, chats: Sequence[Sequence[Message]]) -> list[int]:
        one, other = (self._encoded(request, chat) for chat in chats)
        return one[: shared_length(one, other)]

    def _encoded(self, request: Request, chat: Sequence[Message]) -> list[int]:
        with contextlib.suppress(OutriderError):
            return self._encoder.encode(*self._encoder.fitted(request, chat))
        return []


def _as_sent_back(chat: Sequence[Message], result: Result) -> Message:
    """Some clients send an answer's reasoning back, and some do not. Earlier answers show which."""
    answers = [message for message in chat if message["role"] == "assistant"]
    message = result.message
    if not answers or any(answer.get(key) for answer in answers for key in REASONING_KEYS):
        return message
    message.pop("reasoning_content", None)
    has_tags = THOUGHT in str(answers[-1].get("content")) and not result.tool_calls
    return message | ({"content": result.text} if has_tags else {})
