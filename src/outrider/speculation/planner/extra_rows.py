"""Whether a drafter's extra rows ride: they are priced by the guesses that they later earn."""

_FADE = 0.97  # per ride
_SPARE_TIME = 0.01  # the share of time that may go on rides that do not seem to pay
_FIRST_HOPE = 0.15  # tokens per ride
_TRUST = 4  # that hope counts as much as this many rides


class Fare:
    """The record of one source of extra rows."""

    def __init__(self) -> None:
        self._earned, self._rides = _FIRST_HOPE * _TRUST, float(_TRUST)
        self._spare_seconds = 0.0

    def admits(self, seconds: float, rate: float) -> bool:
        """Tell whether rows that add these seconds ride, and if so count the ride."""
        if self._earned / self._rides < rate * seconds:
            if seconds > self._spare_seconds:
                return False
            self._spare_seconds -= seconds
        self._earned, self._rides = self._earned * _FADE, self._rides * _FADE + 1
        return True

    def note_earning(self, share: float) -> None:
        self._earned += share

    def note_step(self, seconds: float) -> None:
        self._spare_seconds = min(self._spare_seconds + _SPARE_TIME * seconds, 10 * seconds)
