"""How large a pass may be. Torch allocates as it goes, so only a failure shows what fits."""

from outrider.errors import OutOfDeviceMemory
from outrider.speculation.batch import Batch
from outrider.speculation.planner.constants import MOST_GUESSES
from outrider.speculation.planner.planner import Planner

_UNCHANGED_TRIES = 4  # until a request ends; a prompt that is read again may fill the cache again


class PassLimits:
    def __init__(self, planner: Planner, sequences: int, prefill_rows: int) -> None:
        self._planner, self._usual_sequences, self._usual_rows = planner, sequences, prefill_rows
        self._allow(sequences)

    def note_ended_request(self, is_idle: bool) -> None:
        """Its memory is free now, so try more again."""
        most = self._usual_sequences
        self._allow(most if is_idle else min(most, self.sequences + 1))

    def _allow(self, sequences: int) -> None:
        """With another number of sequences, what was learned of the other limits is void."""
        self.sequences, self.prefill_rows = sequences, self._usual_rows
        self._planner.most_guesses, self._tries = MOST_GUESSES, _UNCHANGED_TRIES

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
            self._allow(running - 1)
        else:
            return False
        return True
