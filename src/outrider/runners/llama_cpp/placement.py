"""How many of a model's layers fit on the GPU, beside their keys and values."""

import re
from typing import NamedTuple

from outrider.models.gguf.file import GgufFile

_MARGIN, _MARGIN_SHARE = 1 << 30, 4  # bytes for a pass and other programs; at most one part in 4
_LAYER = re.compile(r"blk\.(\d+)\.")
_RECURRENT = re.compile(r"blk\.(\d+)\.(ssm_|shortconv|time_mix)")
_FULL_LAYERS = 4  # in a model with sliding windows, about one layer in so many sees all tokens


class Split(NamedTuple):
    """llama.cpp counts the output head as a layer. It moves that first, and then the last ones."""

    on_gpu: int
    sizes: list[int]  # bytes of each layer's weights, in that order

    @property
    def gpu_bytes(self) -> int:
        return sum(self.sizes[: self.on_gpu])

    @property
    def share(self) -> float:
        """The part of the cache that is on the GPU."""
        return max(0, self.on_gpu - 1) / max(1, len(self.sizes) - 1)


def usable(free: int) -> int:
    return free - min(_MARGIN, free // _MARGIN_SHARE)


def split_for(file: GgufFile, room: int, tokens: int, kv_bits: int, kv_memory: int | None) -> Split:
    """Leave room for `kv_memory` bytes if that is given, or else for so many tokens."""
    by_layer: dict[int, int] = {}
    for name, size in file.tensor_sizes.items():
        if found := _LAYER.match(name):
            by_layer[int(found[1])] = by_layer.get(int(found[1]), 0) + size
    head = file.tensor_sizes.get("output.weight") or file.tensor_sizes.get("token_embd.weight", 0)
    sizes = [head, *(by_layer[layer] for layer in sorted(by_layer, reverse=True))]
    recurrent = {found[1] for found in map(_RECURRENT.match, file.tensor_sizes) if found}
    values = _cached_values(file, tokens) * (len(by_layer) - len(recurrent))
    cache = kv_memory or values * kv_bits // 8
    splits = (Split(count, sizes) for count in range(len(sizes), 0, -1))
    return next((s for s in splits if s.gpu_bytes + s.share * cache <= room), Split(0, sizes))


def _cached_values(file: GgufFile, tokens: int) -> int:
    """Estimate one layer's. The true size is known only once the model is loaded."""

    def number(key: str, default: int) -> int:
        value = file.setting(key)
        values = value if isinstance(value, list) else [value]
        return max((each for each in values if isinstance(each, int)), default=0) or default

    heads = number("attention.head_count", 1)
    key = number("attention.key_length", number("embedding_length", 0) // heads)
    width = number("attention.head_count_kv", heads) * (key + number("attention.value_length", key))
    return width * min(tokens, number("attention.sliding_window", tokens) + tokens // _FULL_LAYERS)
