"""One sequence's recurrent state.

Sharing offers the state itself to the prefix tree, as a snapshot. As with a page, it is copied only
when the sequence goes on to write, and taken back if there is no room for the copy.

Each node of a tree leaves a record in the state, from which a commit replays it. Between passes the
records' memory is kept for the next tree, unless the budget needs it.
"""

from collections.abc import Hashable, Sequence

from outrider import _core
from outrider.cache.budget import Block
from outrider.cache.kinds import RecurrentLayers
from outrider.cache.prefix_tree import Blocks, PrefixTree, release


class RunningState:
    def __init__(self, kind: RecurrentLayers, held: Blocks, prefixes: PrefixTree) -> None:
        self.kind = kind
        self.settled = 0  # leading nodes that the state has taken in before their commit
        self._block = held[-1] if held else None
        self._prefixes = prefixes
        self._records: Block | None = None  # counts their memory; its value is their number

    @property
    def value(self) -> _core.RecurrentState:
        assert self._block is not None
        state: _core.RecurrentState = self._block.value
        return state

    def bytes_to_write(self, uncache: bool) -> int:
        """With `uncache`, a snapshot that no other sequence holds leaves the prefix tree."""
        block = self._block
        is_own = block and block.holders == 1 and (uncache or not block.cached_tokens)
        return 0 if is_own else self.kind.block_bytes

    def make_writable(self, uncache: bool) -> None:
        """The budget must have room."""
        shared, size = self._block, self.bytes_to_write(uncache)
        if shared and not size:
            return shared.uncache()
        self._block = Block(
            self.kind.new_block(shared and shared.value), size, self._prefixes.budget
        )
        if shared:
            shared.release()

    def bytes_to_record(self, nodes: int) -> int:
        """Keep the records that there are from being evicted, and return what more will take."""
        self._hold_records()
        return max(0, nodes - self._record_count) * self.kind.record_bytes

    def make_records(self, nodes: int) -> None:
        """Count records for this many nodes until the next commit. The budget must have room."""
        if nodes > self._record_count:
            release([self._records])
            self._records = Block(nodes, nodes * self.kind.record_bytes, self._prefixes.budget)

    def commit(self, nodes: Sequence[int]) -> None:
        settled, self.settled = self.settled, 0
        assert list(nodes[:settled]) == list(range(settled)), "settled nodes cannot be undone"
        if records := [node - settled for node in nodes[settled:]]:
            self.value.commit(records, self.kind.kernels, self.kind.pool)
        if self._records and self._records.holders:
            self._records.cache(1, self._evict_records)
            self._records.release()

    def share(self, tokens: Sequence[int], salt: Hashable) -> None:
        if (block := self._block) and tokens and not self.settled:
            self.value.free_records()
            page = self.kind.first_page(len(tokens))
            release(self._prefixes.insert(tokens, salt, self.kind, page, lambda _: block.hold()))

    def clear(self) -> None:
        self._hold_records()
        release([self._block, self._records])
        self._block, self._records, self.settled = None, None, 0

    @property
    def _record_count(self) -> int:
        return int(self._records.value) if self._records else 0

    def _hold_records(self) -> None:
        if self._records and not self._records.holders:
            self._records.hold().uncache()

    def _evict_records(self) -> None:
        if self._records and not self._records.holders:  # otherwise a new tree has taken them
            self._records = None
            if self._block:
                self.value.free_records()
