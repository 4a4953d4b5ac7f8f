"""The prefix cache: pages of earlier sequences, in a trie with one page per entry."""

from collections.abc import Sequence

from outrider.backends.native.pages import PAGE_SLOTS, Budget, Page


class _Entry:
    def __init__(
        self, cache: "PrefixCache", siblings: "_Level", tokens: tuple[int, ...], page: Page
    ) -> None:
        self.tokens = tokens  # fewer than a page's worth only in a leaf
        self.page = page.hold()
        self.children: _Level = {}
        self.cache = cache
        self._siblings = siblings
        siblings[tokens] = self
        cache.size += 1

    def evict(self) -> None:
        assert not self.children, "an entry is always used later than its children"
        del self._siblings[self.tokens]
        del self.cache.budget.cached[self]
        self.cache.size -= 1
        self.page.release()


_Level = dict[tuple[int, ...], _Entry]


class PrefixCache:
    def __init__(self, budget: Budget, most_pages: int) -> None:
        self.budget = budget
        self.size = 0
        self._most_pages = most_pages
        self._top: _Level = {}

    def match(self, tokens: Sequence[int]) -> tuple[list[Page], int]:
        """Return held pages for the longest cached prefix, and its length to the token."""
        path, level, length = [], self._top, 0
        while length < len(tokens):
            wanted = tuple(tokens[length : length + PAGE_SLOTS])
            entry, shared = _closest(level, wanted)
            if entry is not None:
                path.append(entry)
                level, length = entry.children, length + shared
            if shared < PAGE_SLOTS:
                break
        self._touch(path)
        return [entry.page.hold() for entry in path], length

    def insert(self, tokens: Sequence[int], pages: Sequence[Page]) -> None:
        path, level = [], self._top
        for start, page in zip(range(0, len(tokens), PAGE_SLOTS), pages, strict=False):
            wanted = tuple(tokens[start : start + PAGE_SLOTS])
            entry, shared = _closest(level, wanted)
            if entry is None or shared < len(wanted):
                if entry is not None and shared == len(entry.tokens):
                    entry.evict()  # the new page holds all that this one did, and more
                entry = _Entry(self, level, wanted, page)
            path.append(entry)
            level = entry.children
        self._touch(path)
        while self.size > self._most_pages:
            next(e for e in self.budget.cached if isinstance(e, _Entry) and e.cache is self).evict()

    def _touch(self, path: list[_Entry]) -> None:
        for entry in reversed(path):  # parents last, so that leaves are evicted first
            self.budget.cached[entry] = None
            self.budget.cached.move_to_end(entry)


def _closest(level: _Level, tokens: tuple[int, ...]) -> tuple[_Entry | None, int]:
    """Find the entry that shares the most leading tokens, and how many."""
    if tokens in level:
        return level[tokens], len(tokens)
    best, most = None, 0
    for entry in level.values():
        if entry.tokens[: most + 1] == tokens[: most + 1]:
            best = entry
            while most < len(tokens) and entry.tokens[most : most + 1] == tokens[most : most + 1]:
                most += 1
    return best, most
