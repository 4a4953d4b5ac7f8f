"""Attention over sequences that lie end to end, in time that is linear in their number."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


class PackedAttention(TorchFunctionMode):
    """Scores each sequence's rows against its own keys, where a mask would hide all others."""

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        """`shapes` are each sequence's rows and slots."""
        super().__init__()
        self._rows, self._slots = [rows for rows, _ in shapes], [slots for _, slots in shapes]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        mask = kwargs.get("attn_mask") if func is scaled_dot_product_attention else None
        if mask is None or len(args) != 3 or mask.shape[-2:] != (sum(self._rows), sum(self._slots)):
            return func(*args, **kwargs)
        queries, masks = args[0].split(self._rows, -2), mask.split(self._rows, -2)
        keys, values = (each.split(self._slots, -2) for each in args[1:])
        outputs, first = [], 0
        for n, slots in enumerate(self._slots):
            own = kwargs | {"attn_mask": masks[n][..., first : first + slots].contiguous()}
            outputs.append(func(queries[n], keys[n], values[n], **own))
            first += slots
        return torch.cat(outputs, -2)
