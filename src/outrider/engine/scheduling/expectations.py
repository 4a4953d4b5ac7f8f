"""What has been read ahead of each conversation, and whether its requests then used it."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from outrider.cache.budget import Block
from outrider.cache.kinds import PAGE_SLOTS
from outrider.image_tokens import has_images, without_vectors
from outrider.tokens import shared_length

_MOST = 32  # conversations; the oldest is forgotten
_CHANGING_END = 64  # tokens of a prompt that may differ in a later one of its conversation
# Once a client has left so many next turns in a row unused, no more of them are read ahead.
_MOST_UNUSED = 3
_CLIENTS = 1024  # whose unused turns are counted; the least recent is forgotten


def replaces(newer: list[int], older: list[int]) -> bool:
    """Tell whether a prompt goes on from an older one, or changes only its end.

    Only whole pages count, so that the outcome tells no more of a text than the cache does.
    """
    pages = max(len(older) - _CHANGING_END, len(older) // 2) // PAGE_SLOTS
    return shared_length(newer, older) >= max(1, pages) * PAGE_SLOTS


@dataclass(eq=False)
class Expectation:
    """What was last expected of a conversation. The tokens in `span` were read ahead."""

    salt: Hashable
    tokens: list[int]
    span: range = range(0)
    # Blocks that were cached for the end of a message that is still being typed.
    leftovers: list[Block] = field(default_factory=list)

    def __post_init__(self) -> None:
        if has_images(self.tokens):
            self.tokens = list(without_vectors(self.tokens))


class Expectations:
    def __init__(self) -> None:
        self._latest: deque[Expectation] = deque(maxlen=_MOST)
        self._unused: OrderedDict[Hashable, int] = OrderedDict()  # next turns in a row, by salt

    @property
    def newest(self) -> Expectation:
        """While a prompt is being read, this is its own."""
        return self._latest[-1]

    def begin(self, salt: Hashable, tokens: list[int], cached: int) -> None:
        """Expect a prompt in place of its earlier versions, and free what only they needed."""
        start, leftovers = cached, list[Block]()
        for older in self._of(salt):
            # One that is too short to tell counts as an earlier version. It is soon read again.
            if len(older.tokens) <= _CHANGING_END or replaces(tokens, older.tokens):
                self._latest.remove(older)
                leftovers += _uncache_unless_held(older.leftovers)
                if older.span and older.span.stop >= start:
                    start = min(start, older.span.start)
        self._latest.append(Expectation(salt, tokens, range(start, cached), leftovers))

    def wants_next_turn(self, salt: Hashable, tokens: list[int]) -> bool:
        """Decide whether to read the start of a chat's next turn.

        There is no need if a newer prompt begins with it, or if this client seldom goes on.
        """
        if any(shared_length(each.tokens, tokens) >= len(tokens) - 1 for each in self._of(salt)):
            return False
        unused = self._unused[salt] = self._unused.pop(salt, 0) + 1
        if len(self._unused) > _CLIENTS:
            self._unused.popitem(last=False)
        if unused > _MOST_UNUSED:  # it is only noted, to see when this client does go on
            self._latest.append(Expectation(salt, tokens))
        return unused <= _MOST_UNUSED

    def used_by(self, salt: Hashable, tokens: list[int], cached: int) -> int:
        """Count the tokens of a request's cached prefix that were read ahead."""
        used = set[int]()
        for each in self._of(salt):
            shared = shared_length(each.tokens, tokens)
            if shared >= len(each.tokens) - 1:
                self._unused.pop(salt, None)
            end = min(cached, shared, each.span.stop)
            if end > each.span.start:
                each.leftovers = []  # a request has reused some of them, so they stay cached
            used.update(range(each.span.start, end))
            each.span = range(max(each.span.start, end), each.span.stop)  # none counts twice
        return len(used)

    def _of(self, salt: Hashable) -> list[Expectation]:
        return [each for each in self._latest if each.salt == salt]


def _uncache_unless_held(blocks: list[Block]) -> list[Block]:
    """Free the blocks that no sequence holds, and return the others.

    Otherwise each pause in the typing of a message would leave a partly filled page in the cache.
    """
    for block in blocks:
        if not block.holders:
            block.uncache()
    return [block for block in blocks if block.holders]
