"""How a checkpoint's tensors are named and arranged in GGUF."""

import re

import gguf
import numpy as np
from numpy.typing import NDArray

from outrider.models.gguf.settings import GgufFamily

_EXPERT = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight")
_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}


class Naming:
    def __init__(self, family: GgufFamily, layers: int, head_size: int) -> None:
        number = next(n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == family.name)
        self._names = gguf.TensorNameMap(number, layers)
        self._family, self._head_size = family, head_size

    def place(self, name: str) -> tuple[str, int | None]:
        """Return a tensor's name, and which expert it is: those share one tensor."""
        if found := _EXPERT.fullmatch(name):
            projection = _PROJECTIONS.get(found[3], found[3].removesuffix("_proj"))
            return f"blk.{found[1]}.ffn_{projection}_exps.weight", int(found[2])
        return self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name, None

    def rows(self, name: str, start: int, stop: int) -> NDArray[np.intp]:
        """Return where these rows of a checkpoint's tensor are in the file's."""
        rows = np.arange(start, stop)
        if not self._family.interleaves_rope or not re.search(r"\.[qk]_proj\.", name):
            return rows
        # There RoPE turns neighbours, where a checkpoint's turns dimensions i and i + half.
        within, half = rows % self._head_size, self._head_size // 2
        return rows - within + within % half * 2 + within // half

    def offset(self, name: str) -> int:
        """Return what the file has added to a tensor. Gemma's norms multiply by 1 + weight."""
        return self._family.norm_offset if name.endswith("norm.weight") else 0
