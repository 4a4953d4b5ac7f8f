"""How large a pass may be. Torch allocates as it goes, so only a failure shows what fits."""

from outrider.errors import MayFitNow
from outrider.runners.limits import PassLimits
from outrider.runners.transformers.loading import OutOfDeviceMemory
from outrider.speculation.batch import Batch

_UNCHANGED_TRIES = 4  # until a request ends; a prompt that is read again may fill the cache again


class ShrinkingLimits(PassLimits):
    def __init__(self, sequences: int, prefill_rows: int) -> None:
        self._usual_sequences, self._usual_rows = sequences, prefill_rows
        self._allow(sequences)

    def allow_retry(self, error: Exception, batch: Batch, running: int) -> bool:
        """Give up what costs least. Return False if nothing is left to give up."""
        if not isinstance(error, OutOfDeviceMemory | MayFitNow):
            return False
        guesses = batch.rows - batch.prefill_rows - batch.roots
        prefill = min(batch.prefill_rows, self.prefill_rows)
        if isinstance(error, MayFitNow) and self._tries:
            self._tries -= 1
        elif prefill > max(1, guesses):
            self.prefill_rows = prefill // 2
        elif guesses:
            self.guesses = min(guesses, self.guesses) // 2
        elif running > 1:
            self._allow(running - 1)
        else:
            return False
        return True

    def note_ended_request(self, is_idle: bool) -> None:
        most = self._usual_sequences
        self._allow(most if is_idle else min(most, self.sequences + 1))

    def _allow(self, sequences: int) -> None:
        """With another number of sequences, what was learned of the other limits is void."""
        super().__init__(sequences, self._usual_rows)
        self._tries = _UNCHANGED_TRIES
