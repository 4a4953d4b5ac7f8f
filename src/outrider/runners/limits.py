"""How large a pass may be."""

from outrider.speculation.batch import Batch
from outrider.speculation.planner.constants import MOST_GUESSES


class PassLimits:
    """These never change, which suits a runner that reserves its memory before each pass."""

    def __init__(self, sequences: int, prefill_rows: int) -> None:
        self.sequences, self.prefill_rows, self.guesses = sequences, prefill_rows, MOST_GUESSES

    def allow_retry(self, error: Exception, batch: Batch, running: int) -> bool:
        """A pass has failed. Tell whether to plan it again, maybe within lower limits."""
        return False

    def note_ended_request(self, is_idle: bool) -> None:
        """Its memory is free now."""
