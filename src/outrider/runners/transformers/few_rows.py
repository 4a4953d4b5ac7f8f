"""A faster product for the few rows of a tree, on a CPU.

A BLAS may repack the whole matrix as soon as there are two rows, which costs several plain passes.
As a batch of thin slices, the matrix is read in place, and on some processors even one row gains.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_MOST_ROWS = 16
_TRIAL = 100e6  # bytes of matrices, which is more than most processors' caches hold
_SLICE, _LANES = 32, 4  # outputs in a slice; rows are padded to a multiple of the lanes
_LARGE = 1 << 20  # weights, below which a product is too quick to matter


class FewRows(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and not kwargs and _suits(args[1]):
            return _sliced(*args)
        return func(*args, **(kwargs or {}))


def rows_that_gain(module: torch.nn.Module) -> set[int]:
    """Time both ways on the model's own matrices, as libraries and processors differ."""
    matrices = [each.weight for each in module.modules() if type(each) is torch.nn.Linear]
    weights = list(filter(_suits, matrices))
    if 2 * sum(map(Tensor.numel, weights)) <= sum(map(Tensor.numel, matrices)):
        return set()  # watching every operation would cost more than those few gain
    sizes = itertools.accumulate((weight.nbytes for weight in weights), initial=0)
    tried = [weight for weight, before in zip(weights, sizes, strict=False) if before < _TRIAL]

    @torch.no_grad()
    def seconds(product: Callable[[Tensor, Tensor], Tensor], rows: int) -> float:
        start = time.perf_counter()
        for weight in tried:
            product(weight.new_ones(rows, weight.shape[1]), weight)
        return time.perf_counter() - start

    def gain(rows: int) -> float:
        rounds = [(seconds(linear, rows), seconds(_sliced, rows)) for _ in range(5)]
        usual, sliced = map(min, zip(*rounds, strict=True))
        return float(usual / sliced)

    several = set(range(2, _MOST_ROWS + 1)) if gain(_LANES) > 1.3 else set()
    return several | ({1} if gain(1) > 1.1 else set())


def _suits(weight: Tensor) -> bool:
    plain = type(weight) is torch.nn.Parameter and weight.is_cpu and weight.is_contiguous()
    return plain and weight.dim() == 2 and weight.numel() >= _LARGE and len(weight) % _SLICE == 0


def _sliced(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows, slices = x.reshape(-1, x.shape[-1]), weight.view(-1, _SLICE, weight.shape[1])
    if len(rows) == 1:
        y = torch.bmm(rows.expand(len(slices), -1, -1), slices.mT)
    else:
        padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % _LANES))
        outputs = torch.bmm(slices, padded.T.expand(len(slices), -1, -1)).flatten(0, 1)
        y = outputs.T[: len(rows)].contiguous()
    y = y.view(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias
