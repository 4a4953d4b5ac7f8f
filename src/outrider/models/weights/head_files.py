"""A checkpoint of Medusa's heads, in safetensors or as a pickle of tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.errors import OutriderError
from outrider.files.config import Config, damaged
from outrider.models.checkpoint import Checkpoint
from outrider.models.weights.tensors import load_pickle, load_safetensors

_FILES = (
    "model.safetensors",
    "medusa_lm_head.safetensors",
    "medusa_lm_head.pt",
    "pytorch_model.bin",
)


class HeadFiles:
    def __init__(self, path: Path, config: Config) -> None:
        self.config, self._path = config, path
        load = load_safetensors if path.suffix == ".safetensors" else load_pickle
        self._tensors = load(path)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "HeadFiles":
        if (name := checkpoint.location.first_of(_FILES)) is None:
            raise OutriderError(
                f"{checkpoint.name} has no heads. It needs one of: {', '.join(_FILES)}."
            )
        return cls(checkpoint.location.fetch([name])[0], checkpoint.config)

    @property
    def names(self) -> set[str]:
        return set(self._tensors)

    def drop_prefixes(self, *prefixes: str) -> None:
        for prefix in prefixes:
            self._tensors = {name.removeprefix(prefix): t for name, t in self._tensors.items()}

    def count(self, name_of: Callable[[int], str]) -> int:
        """Count numbered tensors by the highest number. A gap is reported when it is read."""
        return max((n + 1 for n in range(256) if name_of(n) in self._tensors), default=0)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._tensors:
            raise OutriderError(f"{self._path} lacks the tensor {name}. Check the kind of heads.")
        return tuple(self._tensors[name].shape) or (0,)

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        values = np.ascontiguousarray(self._shaped(name, shape), np.float32)
        if not -5e5 < values.min() <= values.max() < 5e5:
            raise damaged(self._path, f"{name} holds NaN or huge values")
        return values

    def integers(self, name: str) -> NDArray[np.int64]:
        return self._shaped(name, self.shape(name)[:1]).astype(np.int64)

    def _shaped(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if self.shape(name) != shape or 0 in shape:
            raise OutriderError(
                f"{name} in {self._path} has the shape {self.shape(name)}, but needs {shape}."
            )
        return self._tensors[name]
