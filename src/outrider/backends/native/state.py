"""One sequence's pages. Committed tokens fill the first slots, and nodes take the slots after."""

from collections.abc import Sequence

from outrider import _core
from outrider.backends.native.pages import PAGE_SLOTS, Page
from outrider.backends.native.prefixes import PrefixCache
from outrider.backends.protocol import Feed


class PagedState:
    def __init__(self, tokens: Sequence[int], shape: _core.PageShape, cache: PrefixCache) -> None:
        self._shape = shape
        self._cache = cache
        self._pages, cached = cache.match(tokens)
        self.tokens = list(tokens[:cached])
        self._node_tokens: list[int] = []
        self._node_parents: list[int] = []

    def reserve(self, nodes: int) -> bool:
        budget, first = self._cache.budget, len(self.tokens) + len(self._node_tokens)
        index = first // PAGE_SLOTS  # only this page can be both shared and written to
        if index < len(self._pages) and self._pages[index].holders > 1:
            has_room = budget.make_room(self._shape.bytes)
            shared = self._pages[index]
            if shared.holders > 1:  # unless making room took it out of the cache
                if not has_room:
                    return False
                self._pages[index] = Page(self._shape, budget)
                self._pages[index].memory.copy_from(shared.memory)
                shared.release()
        missing = -(-(first + nodes) // PAGE_SLOTS) - len(self._pages)
        if missing > 0 and not budget.make_room(missing * self._shape.bytes):
            return False
        self._pages.extend(Page(self._shape, budget) for _ in range(missing))
        return True

    def segment(self, feed: Feed) -> _core.Segment:
        self._node_tokens += feed.tokens
        self._node_parents += feed.parents
        return _core.Segment(
            self._memory(), len(self.tokens), self._node_parents, feed.tokens, feed.outputs
        )

    def commit(self, path: Sequence[int]) -> None:
        first = len(self.tokens)
        if path and path[-1] != len(path) - 1:  # otherwise the path already lies in place
            _core.gather_slots(self._memory(), [first + node for node in path], first)
        self.tokens += [self._node_tokens[node] for node in path]
        self._node_tokens, self._node_parents = [], []

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            del self.tokens[length:]
            while len(self._pages) > -(-length // PAGE_SLOTS):  # these may be shared
                self._pages.pop().release()

    def share(self) -> None:
        whole_pages = len(self.tokens) // PAGE_SLOTS  # the rest is still being written
        self._cache.insert(self.tokens[: whole_pages * PAGE_SLOTS], self._pages)

    def close(self) -> None:
        self._cache.insert(self.tokens, self._pages)
        for page in self._pages:
            page.release()
        self._pages, self.tokens = [], []

    def _memory(self) -> list[_core.Page]:
        return [page.memory for page in self._pages]
