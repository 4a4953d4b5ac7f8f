"""How a checkpoint's tensors are named and arranged in GGUF."""

import re

import gguf
import numpy as np
from numpy.typing import NDArray

from outrider.architectures.gguf_family import GgufFamily

_EXPERT = re.compile(r"model\.layers\.(\d+)\.(?:\w+\.)?experts\.(\d+)\.(\w+)\.(weight|bias)")
_WITHIN = re.compile(r"model\.(?:layers\.(\d+)\.)?(.+)")
_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
_AROUND_MTP_LAYER = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}


class Naming:
    def __init__(self, family: GgufFamily, layers: int, head_size: int) -> None:
        known = "qwen3" if family.names else family.name
        number = next(n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
        self._names = gguf.TensorNameMap(number, layers + 1)  # an MTP layer comes after the others
        self._family, self._layers, self._head_size = family, layers, head_size

    def place(self, name: str) -> tuple[str, int | None]:
        """Return a tensor's name, and which expert it is: those share one tensor."""
        if name in _AROUND_MTP_LAYER:
            return f"blk.{self._layers}.{_AROUND_MTP_LAYER[name]}", None
        name = name.replace("mtp.layers.0.", f"model.layers.{self._layers}.")
        if found := _EXPERT.fullmatch(name):
            projection = _PROJECTIONS.get(found[3], found[3].removesuffix("_proj"))
            return f"blk.{found[1]}.ffn_{projection}_exps.{found[4]}", int(found[2])
        if (found := _WITHIN.fullmatch(name)) and (own := self._family.names.get(found[2])):
            return f"blk.{found[1]}.{own}" if found[1] else own, None
        return self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name, None

    def rows(self, name: str, start: int, stop: int) -> NDArray[np.intp]:
        """Return where these rows of a checkpoint's tensor are in the file's."""
        rows = np.arange(start, stop)
        if not self._family.interleaves_rope or not re.search(r"\.[qk]_proj\.", name):
            return rows
        # In the file RoPE pairs neighbouring dimensions. In a checkpoint it pairs i and i + half.
        within, half = rows % self._head_size, self._head_size // 2
        return rows - within + within % half * 2 + within // half

    def to_file(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        if name.endswith(".A_log"):
            return -np.exp(values, dtype=np.float64).astype(np.float32)
        return values + self._offset(name)

    def from_file(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        if name.endswith(".A_log"):
            with np.errstate(all="ignore"):  # what is not a number is refused later
                return np.log(-values, dtype=np.float64).clip(min=-700).astype(np.float32)
        return values - self._offset(name)

    def _offset(self, name: str) -> int:
        """Some families' norms multiply by 1 + weight, and their files have that sum."""
        is_norm = name.endswith("norm.weight") and ".linear_attn." not in name
        return self._family.norm_offset if is_norm or ".pre_fc_norm_" in name else 0
