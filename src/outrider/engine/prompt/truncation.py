"""Dropping the oldest turns of a chat that has outgrown the context."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Sequence

from outrider.chat.rewrites import opening_systems
from outrider.chat.template import Message, fields_of
from outrider.errors import PromptTooLong
from outrider.models.text.tokenizer import Tokenizer

_AROUND_A_MESSAGE = 5  # tokens that a template usually adds


def truncated(
    chat: Sequence[Message],
    count: Callable[[Sequence[Message]], int],
    most: int,
    tokenizer: Tokenizer,
    image_rows: Callable[[Message], int],
) -> Sequence[Message]:
    """Return a chat of at most `most` tokens by `count`, or else the shortest that makes sense.

    The opening system messages stay, and so do the user's newest message and the last turn.

    Whenever the start of a chat moves, all of it has to be read again. So it moves in steps of
    about a quarter of the context. These are measured from the chat's first message, and so stay
    in their places as it grows.
    """
    roles = [fields_of(message).get("role") for message in chat]
    opening = len(opening_systems(chat))
    question = max((n for n, role in enumerate(roles) if role == "user"), default=0)
    # A call stays with its results, and an earlier question with its answer.
    starts = [
        number
        for number, role in enumerate(roles)
        if number > opening and (role == "user" or (role == "assistant" and number > question))
    ]

    def from_cut(cut: int) -> list[Message]:
        asked = [chat[question]] if opening <= question < cut else []
        return [*chat[:opening], *asked, *chat[cut:]]

    def fits(cut: int) -> bool:
        with contextlib.suppress(PromptTooLong):
            return count(from_cut(cut)) <= most
        return False

    if fits(opening):
        return chat

    def size(message: Message) -> int:
        text = f"{message.get('content')}{message.get('tool_calls') or ''}"
        return len(tokenizer.encode(text)) + image_rows(message) + _AROUND_A_MESSAGE

    sizes = map(size, chat[opening:])
    before = dict(enumerate(itertools.accumulate(sizes, initial=0), opening))  # tokens, roughly
    steps = itertools.groupby(starts, lambda start: 4 * before[start] // most)
    cuts = [opening, *(next(group) for step, group in steps if step), *starts[-1:]]
    return from_cut(cuts[min(bisect.bisect_left(cuts, True, key=fits), len(cuts) - 1)])
