"""What stands in for `mtp` or `eagle` where the target's runner runs their layers itself."""

from collections.abc import Sequence

from outrider.drafters.learned.draft_head import Numbers
from outrider.drafters.protocol import Drafter, RunningTarget
from outrider.drafters.top_k import top_guesses
from outrider.runners.abilities import DraftLayers, LayersState
from outrider.sampling.logits import Row
from outrider.speculation.drafter import Ask, Guess, Text


class OnDevice(Drafter):
    """`ids` has the target's token for each row of the head, if it has a vocabulary of its own."""

    def __init__(
        self, name: str, host: RunningTarget, layers: DraftLayers, ids: Numbers | None
    ) -> None:
        self.name, self._host, self._layers, self._ids = name, host, layers, ids

    def guess_many(self, asks: Sequence[Ask]) -> list[list[Guess]]:
        rows = self._logits(asks)
        return [top_guesses(rows.get(ask), ask, self._ids) for ask in asks]

    def open_sequence(self, text: Text) -> LayersState:
        return self._layers.open()

    def backlog(self, text: Text) -> int:
        state: LayersState = self.sequence_state(text)
        return max(0, len(text.tokens) - 2 - state.rows_read)

    def catch_up(self, text: Text) -> None:
        self.sequence_state(text).catch_up(self._host.state_of(text), text.tokens)

    def _logits(self, asks: Sequence[Ask]) -> dict[Ask, Row]:
        rows: dict[Ask, Row] = {}
        for text in dict.fromkeys(text for text, _ in asks):
            paths = [path for asked, path in asks if asked is text]
            found = self.sequence_state(text).logits(self._host.state_of(text), text.tokens, paths)
            rows |= {Ask(text, path): row for path, row in found.items()}
        return rows
