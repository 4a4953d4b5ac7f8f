"""The prefix cache: pages of earlier sequences, in a trie with one page per entry."""

import weakref
from collections.abc import Hashable, Sequence

from outrider.cache.budget import PAGE_SLOTS, Budget, Page, PageFormat

_MOST_LEAVES = 32  # after one prefix. Each saves at most a page, and a job leaves one per row.


class _Entry:
    def __init__(
        self, cache: "PrefixCache", siblings: "_Level", tokens: tuple[int, ...], page: Page
    ) -> None:
        self.tokens = tokens  # fewer than a page's worth only in a leaf
        self.page = page.hold()
        self.children = _Level()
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


class _Level(dict[tuple[int, ...], _Entry]):
    """The entries that follow one prefix."""


class PrefixCache:
    def __init__(self, format: PageFormat, budget: Budget, most_pages: int) -> None:
        self.format = format
        self.budget = budget
        self.size = 0
        self._most_pages = most_pages
        # One trie for each salt, which lasts as long as its entries do.
        self._tops: weakref.WeakValueDictionary[Hashable, _Level] = weakref.WeakValueDictionary()

    def match(self, tokens: Sequence[int], salt: Hashable) -> tuple[list[Page], int]:
        """Return held pages for the longest cached prefix, and its length to the token."""
        path, level, length = [], self._tops.get(salt, _Level()), 0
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

    def insert(self, tokens: Sequence[int], salt: Hashable, pages: Sequence[Page]) -> None:
        path, level = [], self._tops.setdefault(salt, _Level())
        for start, page in zip(range(0, len(tokens), PAGE_SLOTS), pages, strict=False):
            wanted = tuple(tokens[start : start + PAGE_SLOTS])
            entry, shared = _closest(level, wanted)
            if entry is None or shared < len(wanted):
                if entry is not None and shared == len(entry.tokens):
                    entry.evict()  # the new page holds all that this one did, and more
                if len(leaves := [e for e in level.values() if not e.children]) >= _MOST_LEAVES:
                    leaves[0].evict()
                entry = _Entry(self, level, wanted, page)
            path.append(entry)
            level = entry.children
        self._touch(path)
        self._trim(self._most_pages)

    def clear(self) -> None:
        self._trim(0)

    def retire(self) -> None:
        """Hold nothing from now on."""
        self._most_pages = 0
        self.clear()

    def _trim(self, pages: int) -> None:
        while self.size > pages:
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
