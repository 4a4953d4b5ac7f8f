"""One sequence's recurrent state.

Sharing offers the state itself to the prefix tree, as a snapshot. As with a page, it is copied only
when the sequence goes on to write, and taken back if there is no room for the copy.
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

    def commit(self, nodes: Sequence[int]) -> None:
        settled, self.settled = self.settled, 0
        assert list(nodes[:settled]) == list(range(settled)), "settled nodes cannot be undone"
        if records := [node - settled for node in nodes[settled:]]:
            self.value.commit(records, self.kind.kernels, self.kind.pool)

    def share(self, tokens: Sequence[int], salt: Hashable) -> None:
        if (block := self._block) and tokens and not self.settled:
            self.value.free_records()
            page = self.kind.first_page(len(tokens))
            release(self._prefixes.insert(tokens, salt, self.kind, page, lambda _: block.hold()))

    def clear(self) -> None:
        release([self._block])
        self._block, self.settled = None, 0
