"""What the models of one engine share: threads, kernels and memory."""

import logging
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from outrider import _core
from outrider.cache.budget import Budget
from outrider.cache.prefix_tree import PrefixTree
from outrider.errors import OutriderError, size_text
from outrider.models.checkpoint import Checkpoint
from outrider.runners.hardware import machine
from outrider.runners.hardware.kernel_choice import kernel_set
from outrider.runners.hardware.threads import default_threads
from outrider.sampling.logits import FloatArray

log = logging.getLogger("outrider.progress")


class Runtime:
    def __init__(
        self, threads: int | None = None, kv_memory: int | None = None, cache: Path | None = None
    ) -> None:
        """`cache` keeps the choice of kernels and threads."""
        self.kernels = kernel_set(cache)
        self.chosen_threads = threads is not None
        self.threads = threads or default_threads(cache)
        try:
            self.pool = _core.Pool(
                self.threads, [_core.MemoryNode(*node) for node in machine.memory_nodes()]
            )
        except RuntimeError as error:
            raise OutriderError(f"Cannot start {self.threads} threads. Ask for fewer.") from error
        self.kv_memory, self.weight_bytes = kv_memory, 0
        self._spare = machine.usable_memory()
        self.budget = Budget(kv_memory or self._spare // 2)
        self._budgets = weakref.WeakSet([self.budget])  # a GPU has one of its own

    def check_room(
        self, checkpoint: Checkpoint, size: int, format: str, advice: Callable[[int], str]
    ) -> None:
        """Refuse weights that do not fit, with the `advice` for so many free bytes.

        Before a download, also say that they do fit.
        """
        name, free = checkpoint.short_name, size_text(self._spare)
        needs = f"needs {size_text(size)} of memory at {format}"
        if size > self._spare:
            raise OutriderError(f"{name} {needs}, but {free} is free. {advice(self._spare)}")
        if not checkpoint.is_downloaded():
            log.info("%s fits: it %s, and %s is free.", name, needs, free)

    def has_room(self, size: int) -> bool:
        return size <= self._spare

    def add_weights(self, weights: object, size: int) -> None:
        """Count these bytes as taken for as long as `weights` lives."""
        self._take(size)
        weakref.finalize(weights, self._take, -size)

    def prefix_tree(self, owner: object, budget: Budget | None = None) -> PrefixTree:
        """Return a tree whose blocks leave the budget when its owner is dropped."""
        tree = PrefixTree(self.own_budget(budget) if budget else self.budget)
        weakref.finalize(owner, tree.budget.defer, tree.clear)
        return tree

    def own_budget(self, budget: Budget) -> Budget:
        """Let `evict_prefixes` reach a GPU's budget too."""
        self._budgets.add(budget)
        return budget

    def evict_prefixes(self) -> bool:
        """Evict all models' cached prefixes, and say whether there were any."""
        had_any = any(budget.idle for budget in self._budgets)
        for budget in self._budgets:
            budget.evict_all()
        return had_any

    def close(self) -> None:
        self.evict_prefixes()
        self.pool.stop()

    def program(
        self,
        tables: Sequence[_core.PageShape],
        heads: int,
        recurrent: _core.RecurrentShape | None = None,
    ) -> _core.Program:
        return _core.Program(self.kernels, self.pool, tables, heads, recurrent)

    def multiply(self, x: FloatArray, *matrices: _core.Matrix) -> FloatArray:
        return _core.multiply(self.kernels, self.pool, np.ascontiguousarray(x), matrices)

    def _take(self, size: int) -> None:
        self._spare -= size
        self.weight_bytes += size
        self.budget.limit = self.kv_memory or self._spare // 2
