"""What stands in for `mtp` or `eagle` where the target is on a GPU. Only the guesses come back."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from outrider.drafters.learned.draft_head import Numbers
from outrider.drafters.protocol import Drafter, RunningTarget
from outrider.drafters.top_k import top_guesses
from outrider.errors import OutOfDeviceMemory
from outrider.runners.device.draft_layers import DraftLayers, Keys, Output
from outrider.runners.transformers.loading import memory_errors
from outrider.runners.transformers.state import TorchState
from outrider.sampling.logits import Row
from outrider.speculation.drafter import Ask, Guess, Text

_CHUNK = 256  # rows in one pass of catching up


@dataclass
class _Draft:
    keys: Keys = field(default_factory=Keys)
    outputs: dict[tuple[int, ...], Output] = field(default_factory=dict)  # by path


class OnDevice(Drafter):
    """Args:
    target_layers: Those whose inputs it reads.
    ids: The target's token for each row of the head, if it has a vocabulary of its own.
    """

    def __init__(
        self,
        name: str,
        host: RunningTarget,
        layers: DraftLayers,
        target_layers: Sequence[int],
        ids: Numbers | None,
    ) -> None:
        self.name, self._host, self._layers = name, host, layers
        self._target_layers, self._ids = target_layers, ids

    def guess_many(self, asks: Sequence[Ask]) -> list[list[Guess]]:
        rows = self.logits(asks)
        return [top_guesses(row, ask, self._ids) for ask, row in zip(asks, rows, strict=True)]

    def logits(self, asks: Sequence[Ask]) -> list[Row | None]:
        drafts: dict[Text, _Draft] = {text: self.sequence_state(text) for text, _ in asks}
        for text, draft in drafts.items():
            with self._evicting_if_full():
                self._follow(text, draft, leave=0)
                self._deepen(draft, [path for asked, path in asks if asked is text])
        outputs = (drafts[text].outputs.get(path) for text, path in asks)
        return [output.logits if output else None for output in outputs]

    def open_sequence(self, text: Text) -> _Draft:
        return _Draft()

    def backlog(self, text: Text) -> int:
        draft: _Draft = self.sequence_state(text)
        return max(0, len(text.tokens) - 2 - draft.keys.committed)

    def catch_up(self, text: Text) -> None:
        with self._evicting_if_full():
            if last := self._follow(text, self.sequence_state(text), leave=1):
                last.logits.best(1)  # waits for the device, so that the planner times its work

    @contextlib.contextmanager
    def _evicting_if_full(self) -> Iterator[None]:
        try:
            with memory_errors(self.name):
                yield
        except OutOfDeviceMemory as error:
            error.has_freed_memory = self._host.runtime.evict_prefixes()
            raise

    def _follow(self, text: Text, draft: _Draft, leave: int) -> Output | None:
        """Read what is new, but for the last `leave` rows. The last row is the root's."""
        state, end, last = cast(TorchState, self._host.state_of(text)), len(text.tokens) - 1, None
        for start in range(draft.keys.committed, end - leave, _CHUNK):
            stop, draft.outputs = min(start + _CHUNK, end - leave), {}
            if (states := state.states_on_device(self._target_layers, start, stop)) is None:
                break
            last = self._layers.read(draft.keys, text.tokens[start + 1 : stop + 1], states)
            draft.outputs = {(): last} if stop == end else {}
        return last

    def _deepen(self, draft: _Draft, paths: Sequence[tuple[int, ...]]) -> None:
        """One pass for each depth."""
        known = draft.outputs
        for depth in sorted({len(path) for path in paths} - {0}):
            new = (p for p in paths if len(p) == depth and p not in known and p[:-1] in known)
            if due := list(dict.fromkeys(new)):
                outputs = self._layers.deepen(draft.keys, due, [known[path[:-1]] for path in due])
                known.update(zip(due, outputs, strict=True))
