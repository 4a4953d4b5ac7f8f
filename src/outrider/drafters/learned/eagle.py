"""`eagle:PATH`: one small layer that reads the target's hidden states (Li et al., 2503.01840).

Its input at each position pairs a state with the token after it. For committed tokens that state is
fused from three of the target's layers. For guesses there is none yet, so it feeds on its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from outrider.cache.kinds import FullAttention
from outrider.drafters.learned.eagle_layer import EagleConfig, EagleLayer, Rows
from outrider.drafters.learned.heads import Heads
from outrider.drafters.protocol import RunningTarget
from outrider.drafters.top_k import top_guesses
from outrider.errors import whole_number
from outrider.models.head_files import HeadFiles
from outrider.runners.cpu.state import PagedState, Slot
from outrider.sampling.logits import FloatArray
from outrider.speculation.drafter import Ask, Guess, Text
from outrider.speculation.runner import Feed

_CHUNK = 256  # rows in one pass of catching up

Path = tuple[int, ...]


@dataclass
class _Draft:
    state: PagedState  # its token at position t is the text's at t + 1
    slots: dict[Path, Slot] = field(default_factory=dict)  # of this step's guesses
    outputs: dict[Path, tuple[FloatArray, FloatArray]] = field(default_factory=dict)  # and logits

    def close(self) -> None:
        self.state.close()


class Eagle(Heads):
    """Reads EAGLE-3 checkpoints in the original format and in that of `speculators`."""

    name = "eagle"

    def _read(self, files: HeadFiles, host: RunningTarget) -> None:
        target, config = host.runner, EagleConfig(files.config)
        self._check_fits("hidden size", config.target_hidden_size, target.hidden_size)
        self._check_fits("vocabulary", config.vocab_size, target.vocab_size)
        self._layers = [
            whole_number(
                f"A layer of {self._target.name} for {self.source}", n, 0, target.layers - 1
            )
            for n in config.layers or default_layers(target.layers)
        ]
        self._ids = None
        if "d2t" in files.names or config.draft_vocab_size != config.vocab_size:
            offsets = files.integers("d2t", config.draft_vocab_size)
            self._ids = self._token_ids("d2t", np.arange(len(offsets)) + offsets)
        self._embedding: Callable[[int], FloatArray] = target.embedding
        if "embed_tokens.weight" in files.names or config.hidden_size != target.hidden_size:
            table = files.floats("embed_tokens.weight", config.vocab_size, config.hidden_size)
            self._embedding = self._matrix(table).row
        self._layer = EagleLayer(config, files, len(self._layers), self._matrix, host.runtime)
        shape = config.attention
        self._kinds = [
            FullAttention(shape.layers, shape.kv_heads, shape.head_size, pool=host.runtime.pool)
        ]
        self._cache = host.runtime.prefix_tree(self)
        target.keep_states(self._layers)

    def backlog(self, text: Text) -> int:
        return max(0, len(text.tokens) - 2 - len(self.sequence_state(text).state.tokens))

    def catch_up(self, text: Text) -> None:
        while self.backlog(text) and self._follow([text], leave=1):
            pass

    def guess_many(self, asks: Sequence[Ask]) -> list[list[Guess]]:
        pairs = zip(asks, self.logits(asks), strict=True)
        return [top_guesses(logits, ask, self._ids) for ask, logits in pairs]

    def logits(self, asks: Sequence[Ask]) -> list[FloatArray | None]:
        while self._follow(list(dict.fromkeys(text for text, _ in asks)), leave=0):
            pass
        for depth in sorted({len(path) for _, path in asks} - {0}):
            self._deepen([ask for ask in asks if len(ask.path) == depth])
        found = (self.sequence_state(text).outputs.get(path) for text, path in asks)
        return [None if output is None else output[1] for output in found]

    def forget(self) -> None:
        self._cache.clear()

    def open_sequence(self, text: Text) -> _Draft:
        # The first token is in no position, yet all depend on it.
        salt = (text.salt, text.tokens[0])
        return _Draft(PagedState(text.tokens[1:-1], salt, self._kinds, self._cache))

    def _follow(self, texts: Sequence[Text], leave: int) -> bool:
        """Read a chunk of committed tokens with the target's states, and tell if there were any."""
        work, drafts = [], []
        for text in texts:
            draft = self.sequence_state(text)
            state, end = draft.state, len(text.tokens) - 1
            start = len(state.tokens)
            stop = min(end - leave, start + max(1, _CHUNK // len(texts)))
            if start >= stop:
                continue
            state.commit([])  # the last step's guesses were fed on states of our own
            draft.slots, draft.outputs = {}, {}
            states = self._host.state_of(text).hidden_states(self._layers, start, stop)
            if states is not None and state.reserve(stop - start):
                slots = state.place(Feed.chain(state, text.tokens[start + 1 : stop + 1]))
                fused = self._layer.fuse(states.reshape(len(slots), -1))
                work.append(Rows(state, slots, fused, int(stop == end)))
                drafts.append(draft)
        results = iter(self._layer.run(work, self._embedding))
        for draft, rows in zip(drafts, work, strict=True):
            draft.state.commit(range(len(rows.slots)))
            if rows.outputs:
                draft.outputs[()] = next(results)
        return bool(work)

    def _deepen(self, asks: Sequence[Ask]) -> None:
        work, done = [], []
        for text, path in asks:
            draft = self.sequence_state(text)
            parent = draft.outputs.get(path[:-1])
            if parent and path not in draft.outputs and draft.state.reserve(1):
                slot = draft.state.draft_slot(path[-1], draft.slots.get(path[:-1]))
                draft.slots[path] = slot
                work.append(Rows(draft.state, [slot], parent[0][None], 1))
                done.append((draft, path))
        results = self._layer.run(work, self._embedding)
        for (draft, path), result in zip(done, results, strict=True):
            draft.outputs[path] = result


def default_layers(count: int) -> list[int]:
    """Return the low, middle and high layers whose inputs EAGLE-3 reads."""
    return [min(2, count - 1), count // 2, max(0, count - 3)]
