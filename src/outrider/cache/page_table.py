"""One sequence's pages of one kind.

Committed tokens fill the first slots, and a tree's nodes take the slots after them. Whole pages are
shared with other sequences and never written again. The last one is copied before a write that
others could see.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from outrider import _core
from outrider.cache.budget import Block
from outrider.cache.kinds import PAGE_SLOTS, PagedKind, pages_for
from outrider.cache.prefix_tree import Blocks, PrefixTree, release


class PageTable:
    def __init__(self, kind: PagedKind, held: Blocks, prefixes: PrefixTree) -> None:
        self.kind = kind
        self._blocks = held  # by page
        self._first = held.count(None)  # the pages before it have been freed
        self._prefixes = prefixes
        self._page_bytes = kind.block_bytes
        self._listed: _core.PageList | None = None  # dropped whenever the pages change

    def pages(self) -> list[Any]:
        return [block and block.value for block in self._blocks]

    def listed(self) -> _core.PageList:
        """Return the pages of an attention layer, as a pass takes them."""
        if self._listed is None:
            self._listed = _core.PageList(self.pages())
        return self._listed

    def slot(self, place: int) -> Any:
        block = self._blocks[place // PAGE_SLOTS]
        assert block is not None
        return block.value[place % PAGE_SLOTS]

    def bytes_to_grow(self, committed: int, slots: int, uncache_last: bool) -> int:
        """With `uncache_last`, a shared last page leaves the prefix tree and is not copied."""
        shared = self._shared_last_page(committed)
        copies = shared is not None and not (uncache_last and shared.holders == 1)
        return (max(0, pages_for(slots) - len(self._blocks)) + copies) * self._page_bytes

    def grow(self, committed: int, slots: int, uncache_last: bool) -> None:
        """Make the slots from `committed` up to `slots` writable. The budget must have room."""
        if shared := self._shared_last_page(committed):
            if uncache_last and shared.holders == 1:
                shared.uncache()
            else:
                self._blocks[committed // PAGE_SLOTS] = self._new_block(shared.value)
                self._listed = None
                shared.release()
        while len(self._blocks) < pages_for(slots):
            self._blocks.append(self._new_block())
            self._listed = None

    def commit(self, slots: Sequence[int], committed: int) -> None:
        """Move these slots to the end of the committed ones, and free what is no longer needed."""
        length = committed + len(slots)
        if slots and slots[-1] != length - 1:  # otherwise they already lie in place
            self.kind.gather(self.pages(), slots, committed)
        # One page more is kept, so that a text can also go on from a few tokens further back.
        while self._first < self.kind.first_page(length) - 1:
            release(self._blocks[self._first : self._first + 1])
            self._blocks[self._first] = self._listed = None
            self._first += 1

    def can_resume(self, length: int) -> bool:
        return self._first <= min(self.kind.first_page(length), length // PAGE_SLOTS)

    def truncate(self, length: int) -> None:
        if pages_for(length) < len(self._blocks):
            self._listed = None
        release(self._blocks[pages_for(length) :])
        del self._blocks[pages_for(length) :]
        self._first = min(self._first, len(self._blocks))

    def share(self, tokens: Sequence[int], salt: Hashable) -> None:
        """Cache the pages of these tokens. Where the tree has a whole one already, take that."""
        own, self._listed = self._blocks, None
        cached = self._prefixes.insert(
            tokens, salt, self.kind, self._first, lambda n: (block := own[n]) and block.hold()
        )
        whole = len(tokens) // PAGE_SLOTS
        own[:whole], cached[:whole] = cached[:whole], own[:whole]
        release(cached)

    def _shared_last_page(self, committed: int) -> Block | None:
        number, written = divmod(committed, PAGE_SLOTS)
        block = self._blocks[number] if number < len(self._blocks) else None
        return block if block and (block.holders > 1 or block.cached_tokens > written) else None

    def _new_block(self, copy_of: Any = None) -> Block:
        return Block(self.kind.new_block(copy_of), self._page_bytes, self._prefixes.budget)
