"""How large a pass may be. Torch allocates as it goes, so only a failure shows what fits."""

from outrider.errors import OutOfDeviceMemory
from outrider.speculation.batch import Batch
from outrider.speculation.planner.constants import MOST_GUESSES
from outrider.speculation.planner.planner import Planner

_UNCHANGED_TRIES = 4  # until a request ends; a prompt that is read again may fill the cache again


class PassLimits:
    def __init__(self, planner: Planner, sequences: int, prefill_rows: int) -> None:
        self._planner, self._usual = planner, (sequences, prefill_rows)
        self.restore()

    def restore(self) -> None:
        self.sequences, self.prefill_rows = self._usual
        self._planner.most_guesses = MOST_GUESSES
        self.note_ended_request()

    def note_ended_request(self) -> None:
        self._tries = _UNCHANGED_TRIES

    def lower(self, batch: Batch, running: int, error: OutOfDeviceMemory) -> bool:
        """Give up what costs least for the next try. Return False if nothing is left to give up."""
        guesses = batch.rows - batch.prefill_rows - batch.roots
        prefill = min(batch.prefill_rows, self.prefill_rows)
        if error.has_freed_memory and self._tries:
            self._tries -= 1
        elif prefill > max(1, guesses):
            self.prefill_rows = prefill // 2
        elif guesses:
            self._planner.most_guesses = min(guesses, self._planner.most_guesses) // 2
        elif running > 1:
            self.sequences = running - 1
        else:
            return False
        return True
