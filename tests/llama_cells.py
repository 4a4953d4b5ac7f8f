"""A stand-in for llama.cpp's cache, and random work that is checked against it or the real one."""

import pickle
import random
from collections import Counter
from dataclasses import dataclass

import numpy as np

from outrider.runners.llama_cpp.memory import MOST_OUTPUTS, MOST_ROWS, Decoded, Size, whole_cells
from outrider.sampling.logits import ArrayRow
from outrider.speculation.runner import Feed


@dataclass(eq=False)
class Cell:
    token: int
    position: int
    ids: set


class Cells:
    """It keeps llama.cpp's rules, and a row's logits are the tokens that the row can see."""

    def __init__(self, window=0, rollback=None):
        self.size, self.keeps_states, self.passes = Size(0, 0), False, 0
        self.window, self.is_recurrent, self.rollback = window, rollback is not None, rollback or 0
        self.free()

    def free(self):
        self.size, self.full, self.sliding = Size(0, 0), [], []
        self.moved = set()
        self.states, self.can_undo = {}, {}  # by id: the tokens that a recurrent layer has read

    def resize(self, size):
        assert all(id < size.ids for cell in self.full for id in cell.ids)
        assert len(self.full) <= size.cells and len(self.sliding) <= self._sliding_cells(size)
        self.size, self.can_undo = size, {}
        self.unpin()
        return True

    def decode(self, rows):
        assert 0 < len(rows) <= MOST_ROWS and sum(row.has_output for row in rows) <= MOST_OUTPUTS
        assert len(self.full) + len(rows) <= self.size.cells, "more cells than were reserved"
        for row in rows:
            assert len({(self._last(id), self.first_position(id)) for id in row.ids}) == 1
        if self.window and not self._make_room(len(rows)):
            return None
        self.passes += 1
        if self.is_recurrent and len(lengths := Counter(row.ids[0] for row in rows)) > 1:
            assert len(set(lengths.values())) == 1
            self.moved |= self.states.keys()
        self.moved -= {row.ids[0] for row in rows}
        self.can_undo |= {row.ids[0]: -1 for row in rows}
        logits = [seen for row in rows if (seen := self._read(row)) is not None]
        return Decoded([ArrayRow(np.array(seen, np.float32)) for seen in logits], None)

    def remove(self, id, start=0):
        if self.is_recurrent:
            state = self.states.get(id, ())
            can_undo = self.can_undo.get(id, 0)  # one less than the rows of its last pass
            if start and len(state) - start > can_undo * (can_undo <= self.rollback):
                return False
            if start < len(state):
                assert not start or id not in self.moved, "llama.cpp would take another's state"
                self.states[id], self.can_undo[id] = state[:start], 0
        self.full, self.sliding = _without(self.full, id, start), _without(self.sliding, id, start)
        return True

    def copy(self, source, target, start, stop):
        assert target < self.size.ids
        for cell in (*self.full, *self.sliding):
            if source in cell.ids and start <= cell.position < stop:
                cell.ids.add(target)
        self.states[target] = ("a state that may have a rollback pending",) * self.is_recurrent

    def pin(self, id, start, stop):
        for cell in self.sliding:
            cell.ids |= {"pin"} if id in cell.ids and start <= cell.position < stop else set()

    def unpin(self):
        self.sliding = _without(self.sliding, "pin", 0)

    def first_position(self, id):
        cells = self.sliding if self.window else self.full
        return min((cell.position for cell in cells if id in cell.ids), default=-1)

    def snapshot(self, id):
        own = [(cell.token, cell.position) for cell in self.sliding if id in cell.ids]
        kept = sorted(own, key=lambda pair: pair[1])[-self.window :]
        return np.frombuffer(pickle.dumps((kept, self.states.get(id, ()))), np.uint8)

    def restore(self, id, snapshot):
        kept, self.states[id] = pickle.loads(snapshot)
        self.sliding, self.can_undo[id] = _without(self.sliding, id, 0), 0
        if self.window and not self._make_room(len(kept)):
            self.states[id] = ()
            return False
        self.sliding += [Cell(token, position, {id}) for token, position in kept]
        return True

    def _read(self, row):
        id, position = row.ids[0], row.position
        assert all(0 <= each < self.size.ids for each in row.ids)
        self.full.append(Cell(row.token, position, set(row.ids)))
        self.sliding += [Cell(row.token, position, set(row.ids))] * bool(self.window)
        if self.is_recurrent:
            assert row.ids == [id]
            self.states[id] = (*self.states.get(id, ()), row.token)
            self.can_undo[id] += 1
        if not row.has_output:
            return None
        seen = _visible(self.full, id, range(position + 1))
        if self.window:
            window = range(max(0, position + 1 - self.window), position + 1)
            assert _visible(self.sliding, id, window) == seen[window.start :]
        assert not self.is_recurrent or list(self.states[id]) == seen
        return seen

    def _make_room(self, rows):
        """As llama.cpp does, overwrite cells that have one id and that its window has left."""
        last = {id: self._last(id) for id in range(self.size.ids)}
        lone = (
            (cell, *cell.ids)
            for cell in self.sliding
            if len(cell.ids) == 1 and "pin" not in cell.ids
        )
        stale = [(cell, id) for cell, id in lone if cell.position <= last[id] + 1 - self.window]
        if len(self.sliding) - len(stale) + rows > self._sliding_cells(self.size):
            return False
        for id, position in {id: cell.position for cell, id in stale}.items():
            for cell in self.sliding:
                cell.ids -= {id} if cell.position <= position else set()
        self.sliding = [cell for cell in self.sliding if cell.ids]
        return True

    def _sliding_cells(self, size):
        return min(size.cells, whole_cells(self.window * (size.ids + 1) + MOST_ROWS))

    def _last(self, id):
        cells = self.sliding if self.window else self.full
        return max((cell.position for cell in cells if id in cell.ids), default=-1)


def _without(cells, id, start):
    for cell in cells:
        if cell.position >= start:
            cell.ids.discard(id)
    return [cell for cell in cells if cell.ids]


def _visible(cells, id, positions):
    own = sorted((c.position, c.token) for c in cells if id in c.ids and c.position in positions)
    assert [position for position, _ in own] == list(positions)
    return [token for _, token in own]


def work_at_random(passes, check, seed, steps=60, longest=300):
    """Open, fork, guess in trees of one or two passes, go back and close.

    `check` is given each text with the logits after it. Return the tokens that were reused.
    """
    chance, running, texts, reused = random.Random(seed), [], [[]], 0

    def tokens(count):
        return [chance.randrange(2, 250) for _ in range(count)]

    for _ in range(steps):
        if len(running) < 5 and chance.random() < 0.4:
            earlier = chance.choice(texts)
            start = earlier[: chance.choice([len(earlier), chance.randint(0, len(earlier))])]
            prompt = start[:longest] + tokens(chance.choice([1, 9, 70]))
            state = passes.open(prompt)
            assert state.tokens == prompt[: len(state.tokens)]
            reused += len(state.tokens)
            if _read(passes, state, prompt, [len(start) // 2]):
                running.append(state)
            else:
                state.close()
        trees = {state: [] for state in running if chance.random() < 0.8}  # each node's line
        for _ in range(chance.choice([1, 1, 2])):
            feeds = [_grow(state, lines, tokens, chance) for state, lines in trees.items()]
            feeds = [feed for feed in feeds if feed]
            for feed, rows in zip(feeds, passes.forward(feeds), strict=True):
                for line, row in zip(trees[feed.state][-feed.outputs :], rows, strict=True):
                    check(feed.state.tokens + [token for _, token in line], row.values)
        for state, lines in trees.items():
            state.commit([node for node, _ in chance.choice(lines or [[]])])
            if chance.random() < 0.05:
                state.truncate(max(0, len(state.tokens) - chance.choice([1, 30])))
        if running and chance.random() < 0.3:
            state = running.pop(chance.randrange(len(running)))
            texts.append(list(state.tokens))
            state.close(share=chance.random() < 0.9)
    for state in running:
        state.close()
    return reused


def _read(passes, state, prompt, likely):
    points = state.resume_points(len(prompt), likely)
    for end in sorted({*points, len(prompt)}):
        if chunk := prompt[len(state.tokens) : end]:
            if not state.reserve(len(chunk)):
                return False
            passes.forward([Feed.chain(state, chunk)])
            state.commit(range(len(chunk)))
            state.share()
    return True


def _grow(state, lines, tokens, chance):
    count, is_chain = chance.choice([1, 3, 7]), chance.random() < 0.5
    if not state.reserve(count):
        return None
    new, parents = tokens(count), []
    for token in new:
        parents.append(len(lines) - 1 if is_chain else chance.randrange(-1, len(lines)))
        above = lines[parents[-1]] if parents[-1] >= 0 else []
        lines.append([*above, (len(lines), token)])
    return Feed(state, new, parents, count)
