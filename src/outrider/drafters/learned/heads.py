"""What Medusa and EAGLE-3 share: a checkpoint of trained heads, quantised as it is read."""

import numpy as np
from numpy.typing import NDArray

from outrider import _core
from outrider.drafters.protocol import Drafter, RunningTarget, Target
from outrider.errors import OutriderError
from outrider.models.head_files import HeadFiles
from outrider.models.model import Model, PathName
from outrider.sampling.logits import FloatArray


class Heads(Drafter):
    """Args:
    source: A hub name or a folder.
    weights: "q8" or "q4".
    revision: A branch, tag or commit on the hub.
    """

    def __init__(
        self, source: PathName, *, weights: str = "q8", revision: str | None = None
    ) -> None:
        if weights not in ("q8", "q4"):
            raise OutriderError(f"{self.name}'s weights must be q8 or q4, not {weights!r}.")
        self.source = Model(source, revision=revision).name
        self.weights, self.revision = weights, revision
        self.name = str(self)
        self._files: HeadFiles | None = None  # between fetching and loading

    def prefetch_weights(self, target: Target) -> None:
        if hasattr(self, "_host"):
            raise OutriderError(f"This {self.name} serves another engine. Make a new one.")
        host = target.host_for(self)
        self._files = self._files or HeadFiles.find(
            self.source, self.revision, host.cache, host.offline
        )

    def load(self, target: Target) -> None:
        self.prefetch_weights(target)
        assert self._files is not None
        files, self._files, self._target = self._files, None, target
        self._read(files, host := target.host_for(self))
        self._host = host

    def _read(self, files: HeadFiles, host: RunningTarget) -> None:
        raise NotImplementedError

    def _matrix(self, *parts: FloatArray) -> _core.Matrix:
        values, format = np.concatenate(parts), _core.Format[self.weights]
        outputs, inputs = values.shape
        return _core.Matrix(format, outputs, inputs, _core.pack(format, values))

    def _check_fits(self, what: str, theirs: int, ours: int) -> None:
        if theirs != ours:
            raise OutriderError(
                f"{self.source} was made for a {what} of {theirs:,}, but {self._target.name} has "
                f"{ours:,}. Use heads that were trained for it."
            )

    def _token_ids(self, name: str, ids: NDArray[np.int64]) -> NDArray[np.int32]:
        if not 0 <= ids.min() <= ids.max() < self._target.vocab_size:
            raise OutriderError(
                f"{name} in {self.source} names tokens outside the vocabulary of "
                f"{self._target.name} ({self._target.vocab_size:,}). Use heads trained for it."
            )
        return ids.astype(np.int32)
