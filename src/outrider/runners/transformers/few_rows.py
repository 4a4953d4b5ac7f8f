"""A faster product for the few rows of a tree, on a CPU.

A BLAS may repack the whole matrix as soon as there are two rows, which costs several plain passes.
As a batch of thin slices, the matrix is read in place.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

MOST_ROWS = 16
_SLICE, _LANES = 32, 4  # outputs in a slice; rows are padded to a multiple of the lanes
_LARGE = 1 << 20  # weights, below which a product is too quick to matter


class FewRows(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and not kwargs and _suits(args[1]):
            return _sliced(*args)
        return func(*args, **(kwargs or {}))


def pays_for(module: torch.nn.Module) -> bool:
    """Time both ways on one of the model's own matrices, as libraries and processors differ."""
    weights = (each.weight for each in module.modules() if type(each) is torch.nn.Linear)
    if (weight := next(filter(_suits, weights), None)) is None:
        return False
    x = torch.ones(_LANES, weight.shape[1], dtype=weight.dtype)

    @torch.no_grad()
    def seconds(product: Callable[[Tensor, Tensor], Tensor]) -> float:
        start = time.perf_counter()
        product(x, weight)
        return time.perf_counter() - start

    usual, sliced = (min(seconds(way) for _ in range(5)) for way in (linear, _sliced))
    return 1.3 * sliced < usual


def _suits(weight: Tensor) -> bool:
    plain = type(weight) is torch.nn.Parameter and weight.is_cpu and weight.is_contiguous()
    return plain and weight.dim() == 2 and weight.numel() >= _LARGE and len(weight) % _SLICE == 0


def _sliced(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows, slices = x.reshape(-1, x.shape[-1]), weight.view(-1, _SLICE, weight.shape[1])
    padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % _LANES))
    outputs = torch.bmm(slices, padded.T.expand(len(slices), -1, -1)).flatten(0, 1)
    y = outputs.T[: len(rows)].contiguous().view(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias
