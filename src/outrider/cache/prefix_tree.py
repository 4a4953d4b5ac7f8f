"""Prefix reuse: earlier sequences' blocks, in a tree of their tokens with a page per entry."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from outrider.cache.budget import Block, Budget
from outrider.cache.ends import ANYWHERE, AnswerEnd, Ends
from outrider.cache.kinds import PAGE_SLOTS, CacheKind
from outrider.image_tokens import has_images, without_vectors
from outrider.tokens import shared_length

_NEIGHBOURS = 8  # entries on each side that are searched for a block; this bounds a match's time

Tokens = tuple[int, ...]
Blocks = list[Block | None]  # by page


class Match(NamedTuple):
    length: int  # the tokens after which a sequence can go on
    blocks: dict[CacheKind, Blocks]  # which the caller now holds
    seen: int  # the tokens that some earlier sequence began with, whether or not blocks remain

    @property
    def branch_points(self) -> list[int]:
        """Where an earlier sequence parted from this one, if nothing is cached to resume there."""
        return [self.seen] if self.seen > self.length else []


def release(blocks: Blocks) -> None:
    """Let go of the last first. It is then evicted first, and what remains is still a prefix."""
    for block in reversed(blocks):
        if block:
            block.release()


class _Entry:
    __slots__ = ("blocks", "children", "order", "parent", "tokens")

    def __init__(self, parent: "_Entry | None", tokens: Tokens) -> None:
        self.parent = parent
        self.tokens = tokens  # fewer than a page's worth only in a leaf
        self.blocks: dict[CacheKind, Block] = {}
        self.children: dict[Tokens, _Entry] = {}
        self.order: list[Tokens] = []  # the children's tokens, sorted, so that alike ones are near

    def child(self, tokens: Tokens) -> "_Entry":
        if tokens not in self.children:
            tokens = without_vectors(tokens) if has_images(tokens) else tokens
            self.children[tokens] = _Entry(self, tokens)
            bisect.insort(self.order, tokens)
        return self.children[tokens]

    def remove(self, child: "_Entry") -> None:
        del self.children[child.tokens], self.order[bisect.bisect_left(self.order, child.tokens)]

    def near(self, tokens: Tokens) -> list["_Entry"]:
        """Return the children that share the most leading tokens with these."""
        at = bisect.bisect_left(self.order, tokens)
        return [
            self.children[key] for key in self.order[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]
        ]

    def best_block(self, tokens: Tokens, kind: CacheKind) -> tuple[int, Block | None]:
        """Find the child's block that serves the most of these tokens, and how many."""
        if kind.resumes_mid_page:
            entries = self.near(tokens)
        else:
            beginnings = (tokens[:length] for length in range(1, len(tokens) + 1))
            entries = [self.children[key] for key in beginnings if key in self.children]
        found = (
            (shared_length(e.tokens, tokens), e.blocks[kind]) for e in entries if kind in e.blocks
        )
        return max(found, key=lambda pair: pair[0], default=(0, None))


class PrefixTree:
    """One model's. Only the budget bounds it, by evicting blocks."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._roots: dict[Hashable, _Entry] = {}  # by salt
        self._inserting: _Entry | None = None  # must stay in the tree although it is still empty

    def match(
        self,
        tokens: Sequence[int],
        salt: Hashable,
        kinds: Iterable[CacheKind],
        ends: Ends = ANYWHERE,
    ) -> Match:
        """Find the longest prefix that stops at one of the `ends`, with every kind's blocks.

        A snapshot is used wherever it lies, as it was taken at one of its own sequence's ends.
        """
        kinds = sorted(kinds, key=lambda kind: not kind.resumes_mid_page)
        pages, path = [*_pages(tokens), ()], [self._roots.get(salt) or _Entry(None, ())]
        while len(page := pages[len(path) - 1]) == PAGE_SLOTS and page in path[-1].children:
            path.append(path[-1].children[page])
        ends = _with_cached_answers(ends, path) if ends.answers else ends
        further = (shared_length(entry.tokens, page) for entry in path[-1].near(page))
        seen = ends.round_down((len(path) - 1) * PAGE_SLOTS + max(further, default=0))

        for last in reversed(range(len(path))):  # the page in which the prefix would end
            page, last_blocks = pages[last], {}
            for kind in kinds:
                served, last_blocks[kind] = path[last].best_block(page, kind)
                page = page[:served]
            length = last * PAGE_SLOTS + len(page)
            if all(kind.resumes_mid_page for kind in kinds):
                length = ends.round_down(length)
            earlier = {kind: range(min(kind.first_page(length), last), last) for kind in kinds}
            is_cached = (k in path[n + 1].blocks for k in kinds for n in reversed(earlier[k]))
            if length > last * PAGE_SLOTS and all(is_cached):
                blocks: dict[CacheKind, Blocks] = {}
                for kind, numbers in earlier.items():
                    needed = [*(path[n + 1].blocks[kind] for n in numbers), last_blocks[kind]]
                    blocks[kind] = [*[None] * numbers.start, *(b and b.hold() for b in needed)]
                return Match(length, blocks, seen)
        return Match(0, {kind: [] for kind in kinds}, seen)

    def insert(
        self,
        tokens: Sequence[int],
        salt: Hashable,
        kind: CacheKind,
        first_page: int,
        block_for: Callable[[int], Block | None],
    ) -> Blocks:
        """Cache the pages from `first_page` on, and return the tree's block for each, held.

        `block_for` is asked only for pages that the tree lacks. It returns a held block, or None
        to stop there. A last page that merely begins a cached one is kept too. Otherwise the memory
        in use, which the server's metrics show, would tell whether another text began that way.
        """
        path = [self._roots.setdefault(salt, _Entry(None, ()))]
        for page in _pages(tokens):
            path.append(path[-1].child(page))
        self._inserting, blocks = path[-1], Blocks([None] * first_page)
        try:
            for number in range(first_page, len(path) - 1):
                entry = path[number + 1]
                if block := entry.blocks.get(kind):
                    block.hold()
                elif not (block := block_for(number)):
                    break
                elif block.cached_tokens < len(entry.tokens):  # or it is cached for a longer text
                    self._attach(block, entry, kind, salt)
                blocks.append(block)
        except BaseException:
            release(blocks)
            raise
        finally:
            self._inserting = None
            self._prune(path[-1], salt)
        return blocks

    def clear(self) -> None:
        entries = list(self._roots.values())
        for entry in entries:
            entries += entry.children.values()
        for block in [block for entry in entries for block in entry.blocks.values()]:
            block.uncache()

    def _attach(self, block: Block, entry: _Entry, kind: CacheKind, salt: Hashable) -> None:
        block.cache(len(entry.tokens), functools.partial(self._detach, entry, kind, salt))
        entry.blocks[kind] = block

    def _detach(self, entry: _Entry, kind: CacheKind, salt: Hashable) -> None:
        del entry.blocks[kind]
        self._prune(entry, salt)

    def _prune(self, entry: _Entry, salt: Hashable) -> None:
        """Remove an entry that leads to no block, and the ancestors that led only to it."""
        while not (entry.blocks or entry.children or entry is self._inserting):
            if entry.parent is None:
                del self._roots[salt]
                return
            entry.parent.remove(entry)
            entry = entry.parent


def _with_cached_answers(ends: Ends, path: list[_Entry]) -> Ends:
    def is_cached(answer: AnswerEnd) -> bool:
        page = (answer.length - 1) // PAGE_SLOTS
        return page < len(path) and answer.page in path[page].children

    return dataclasses.replace(ends, answers=frozenset(filter(is_cached, ends.answers)))


def _pages(tokens: Sequence[int]) -> Iterator[Tokens]:
    return (
        tuple(tokens[start : start + PAGE_SLOTS]) for start in range(0, len(tokens), PAGE_SLOTS)
    )
