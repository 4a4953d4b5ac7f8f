"""One sequence on llama.cpp, with a sequence id for each branch of its tree.

A node's cell carries the ids of all branches below it, so each row attends to just its ancestors.
A commit keeps the branch that holds the accepted path, and takes the other ids off their nodes.
If there are too few ids, as always on recurrent layers, the branches take turns in several passes.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from outrider.cache.ends import Ends
from outrider.cache.kinds import PAGE_SLOTS
from outrider.image_tokens import ImageToken, Span
from outrider.runners.llama_cpp.memory import MOST_OUTPUTS, MOST_ROWS, BatchRow, HiddenState
from outrider.runners.llama_cpp.slot import Branch, Slot
from outrider.runners.llama_cpp.slots import Slots
from outrider.runners.nodes import Nodes
from outrider.sampling.logits import FloatArray, Row
from outrider.speculation.runner import Feed
from outrider.speculation.undo import UndoCost
from outrider.tokens import shared_length

# In place of a node, for a committed token that is read again because a restored snapshot lost it.
_REPLAYED = -1


@dataclass
class Pass:
    """The rows of one call to llama.cpp, while they are gathered."""

    rows: list[BatchRow] = field(default_factory=list)
    owners: list[tuple["LlamaState", int]] = field(default_factory=list)  # and their nodes
    outputs: int = 0
    holdings: dict[Branch, tuple[int, list[int]]] = field(default_factory=dict)  # before it

    def takes(self, token: int) -> bool:
        """A span of an image has its passes to itself, as it may attend in another way."""
        is_alike = not self.rows or _span_of(self.rows[0].token) is _span_of(token)
        return is_alike and len(self.rows) < MOST_ROWS

    def take_back(self) -> None:
        """The pass has not run, so the branches hold what they did."""
        for branch, (held, nodes) in self.holdings.items():
            branch.held, branch.nodes = held, nodes


def _span_of(token: int) -> Span | None:
    return token.span if isinstance(token, ImageToken) else None


class LlamaState:
    longest = sys.maxsize
    final_state = None

    def __init__(self, slots: Slots, tokens: Sequence[int], salt: Hashable, ends: Ends) -> None:
        match = slots.match(tokens, salt, ends)
        self.slot = slots.open(match, salt)  # None if all ids are in use, so that it has to wait
        self.tokens: list[int] = self.slot.tokens if self.slot else []
        self.node_states: dict[int, HiddenState] = {}
        # For an MTP layer: the hidden state to read, given a row's position and its parent node.
        self.hidden_state_for: Callable[[int, int], FloatArray] | None = None
        self._slots, self.ends = slots, ends
        self._branch_points = [match.seen] if match.seen > len(self.tokens) else []
        self._snapshot_at: set[int] = set()
        self._nodes = Nodes()
        self._leaves: list[int] = []  # of the feed, until they have been run
        self._logits: dict[int, Row | None] = {}  # by node, of the feed's outputs

    @property
    def to_replay(self) -> int:
        return len(self.tokens) - self.slot.main.held if self.slot else 0

    @property
    def has_unread_rows(self) -> bool:
        return bool(self._leaves)

    def hidden_states(self, layers: Sequence[int], start: int, stop: int) -> None:
        return None

    def reserve(self, nodes: int, at_once: int | None = None, prompt_rows: int = 0) -> bool:
        length = len(self.tokens) + len(self._nodes) + nodes
        return self.slot is not None and self._slots.reserve(self.slot, length)

    def begin(self, feed: Feed) -> None:
        """Note a feed's rows. `add_rows` then hands them out."""
        nodes, inner = self._nodes.add(feed), set(feed.parents)
        first, layout = nodes.start, self._slots.layout
        self._leaves = [node for node in nodes if node not in inner]
        self._logits = dict.fromkeys(nodes[len(nodes) - feed.outputs :])
        if layout.recurrent_state:
            # llama.cpp can roll back only within a pass that is short as a whole.
            is_short = self.to_replay + len(nodes) <= self._slots.memory.rollback + 1
            if first or len(self._leaves) > 1 or (feed.outputs > 1 and not is_short):
                self._slot.save_before_guesses()
        elif layout.window.tokens and (first or feed.outputs > 1):
            # A later pass could overwrite what has left the window only if the guesses are right.
            start = layout.window.first_visible(len(self.tokens))
            stop = layout.window.first_visible(len(self.tokens) + len(self._nodes))
            self._slots.memory.pin(self._slot.main.id, start, stop)

    def chain_length(self) -> int:
        """Count the feed's rows with those to replay, or return 0 unless they simply follow on."""
        main, line = self._slot.main, self._nodes.line(self._leaves[0])
        follows = len(self._leaves) == 1 and self._common(main, line) == main.length
        return len(self.tokens) + len(line) - main.length if follows else 0

    def add_rows(self, batch: Pass) -> None:
        """Add the rows of as many branches as have an id and fit the pass."""
        added: dict[int, BatchRow] = {}  # by node
        claimed: dict[Branch, list[int]] = {}  # with the line that each will hold
        for leaf in self._leaves:
            line = self._nodes.line(leaf)
            if not (branch := self._branch_for(line, claimed)):
                break
            must_replay = branch.held < len(self.tokens)
            if must_replay and claimed:  # it waits for a pass in which it can be a copy
                break
            batch.holdings[branch] = branch.held, branch.nodes
            claimed[branch] = list(branch.nodes)
            if not self._replay(branch, batch):
                break
            for node in line[len(branch.nodes) :]:
                if node not in added and not self._add_row(node, claimed[branch], added, batch):
                    break
                added[node].ids.append(branch.id)
                claimed[branch].append(node)
            if must_replay or len(claimed[branch]) < len(line):
                break
        for branch, nodes in claimed.items():
            branch.nodes = nodes
        self._slot.may_roll_back = True

    def note(self, node: int, logits: Row | None, final_state: HiddenState | None) -> None:
        """Take a row's results."""
        if node == _REPLAYED:
            self._slot.undo_cost.replayed += 1
            return
        if logits is not None:
            self._logits[node] = logits
        if final_state is not None:
            self.node_states[node] = final_state
        if node in self._leaves:
            self._leaves.remove(node)

    def take_logits(self) -> list[Row]:
        rows, self._logits = self._logits.values(), {}
        return [row for row in rows if row is not None]

    def abandon(self) -> None:
        """A pass has failed halfway, so nothing is known of the cells."""
        self._slots.memory.unpin()
        self._slot.drop_spares()
        self._slot.empty(self._slot.main)
        self._slot.offered, self._leaves = 0, []

    def commit(self, path: Sequence[int]) -> UndoCost | None:
        if not (slot := self.slot):
            return None
        first, path = len(self.tokens), list(path)
        self._slots.memory.unpin()
        if slot.spares:
            best = max([slot.main, *slot.spares], key=lambda branch: self._common(branch, path))
            slot.spares = [branch for branch in (slot.main, *slot.spares) if branch is not best]
            slot.main = best
        for branch in (*slot.spares, slot.main):
            slot.cut(branch, min(self._common(branch, path), self._common(slot.main, path)))
            branch.held, branch.nodes = branch.length, []
        self.tokens += self._nodes.tokens_of(path)
        if self.node_states:
            states = (self.node_states.get(node) for node in path)
            slot.final_states |= {n: s for n, s in enumerate(states, first) if s is not None}
        self._nodes, self.node_states = Nodes(), {}
        return slot.end_step()

    def truncate(self, length: int) -> None:
        if self.slot and length < len(self.tokens):
            self._slots.truncate(self.slot, length)
            self._slots.truncate(self.slot, self.slot.main.held)

    def resume_points(self, length: int, likely: Iterable[int]) -> set[int]:
        """A snapshot may take 100 MB or more, so there are only a few."""
        layout = self._slots.layout
        if not layout.needs_snapshots:
            return set()
        points = {*likely, *self._branch_points}
        if layout.recurrent_state or length > layout.window.tokens:
            points |= {length, (length // PAGE_SLOTS - 1) * PAGE_SLOTS}
        points = {self.ends.round_down(point) for point in points if point > 0}
        self._snapshot_at |= points
        return points

    def share(self) -> None:
        if not (slot := self.slot):
            return
        held = slot.main.held
        if not self._slots.layout.needs_snapshots or held in self.ends:
            slot.offered = held
        if held in self._snapshot_at:
            self._slots.keep_snapshot(slot)

    def close(self, share: bool = True) -> None:
        if not (slot := self.slot):
            return
        try:
            if share:
                self.commit([])
                self.share()
                slot.answer_ends.add(slot.offered)
        finally:
            self.slot, self.tokens = None, []
            self._slots.close(slot, share)

    @property
    def _slot(self) -> Slot:
        assert self.slot is not None, "room must be reserved before a pass"
        return self.slot

    def _common(self, branch: Branch, line: list[int]) -> int:
        """Count the tokens that a branch holds of the committed ones and this line."""
        return branch.held + (shared_length(branch.nodes, line) if branch.nodes else 0)

    def _branch_for(self, line: list[int], claimed: Iterable[Branch]) -> Branch | None:
        """Return a branch that holds as much of this line as any does, and nothing else."""
        slot = self._slot
        branches = [slot.main, *slot.spares]
        source = max(branches, key=lambda branch: self._common(branch, line))
        common, free = self._common(source, line), [b for b in branches if b not in claimed]
        if source in free and source.length == common:
            return source
        unused = (branch for branch in free if not branch.nodes and branch is not slot.main)
        branch = next(unused, None) or self._slots.add_spare(slot)
        if not branch and source in free:
            slot.cut(source, common)
            return source
        if branch := branch or next((each for each in free if each is not slot.main), None):
            slot.copy(source, branch, common - source.held)
        return branch

    def _replay(self, branch: Branch, batch: Pass) -> bool:
        """Add the committed tokens that a branch lacks, and tell whether all of them fit."""
        while (position := branch.held) < len(self.tokens) and batch.takes(self.tokens[position]):
            state = self.hidden_state_for(position, -1) if self.hidden_state_for else None
            batch.rows.append(BatchRow(self.tokens[position], position, [branch.id], False, state))
            batch.owners.append((self, _REPLAYED))
            branch.held += 1
        return branch.held == len(self.tokens)

    def _add_row(
        self, node: int, above: list[int], added: dict[int, BatchRow], batch: Pass
    ) -> bool:
        has_output = node in self._logits and self._logits[node] is None
        if not batch.takes(self._nodes.tokens[node]) or batch.outputs + has_output > MOST_OUTPUTS:
            return False
        position, state = len(self.tokens) + len(above), None
        if self.hidden_state_for:
            state = self.hidden_state_for(position, self._nodes.parents[node])
        added[node] = BatchRow(self._nodes.tokens[node], position, [], has_output, state)
        batch.rows.append(added[node])
        batch.owners.append((self, node))
        batch.outputs += has_output
        return True
