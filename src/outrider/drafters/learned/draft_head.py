"""What a learned drafter needs of its output head, which scores only some of the tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.sampling.logits import FloatArray
from outrider.speculation.drafter import Review, Text

Numbers = NDArray[np.int32]


class Scores(NamedTuple):
    logits: FloatArray  # (tokens,)
    ids: Numbers | None  # the token of each; None if they are the whole vocabulary in order


class DraftHead:
    def scores(self, salt: str | None, x: FloatArray) -> list[Scores]:
        """Score the tokens that are worth it, for each row of `x`."""
        raise NotImplementedError

    def follow(self, texts: Sequence[Text]) -> None:
        """Get ready to score tokens that follow these texts."""

    def review(self, text: Text, review: Review) -> None:
        """As `Drafter.review`."""

    def forget(self) -> None:
        """As `Drafter.forget`."""
