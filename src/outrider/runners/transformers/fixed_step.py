"""One sequence's passes in a few fixed sizes, each replayed as a CUDA graph.

Launching a pass's thousand kernels from Python takes several times as long as a GPU needs to run
them. A captured graph launches them all at once, but only with the shapes and at the addresses that
it was captured with. So rows are padded, and the sequence moves into a cache that stays in place.
"""

import contextlib
import logging
import math
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from outrider.errors import first_line
from outrider.runners.transformers import fixed_model
from outrider.runners.transformers.fixed_model import MOST_NODES, NODES, FixedModel
from outrider.runners.transformers.loading import OutOfDeviceMemory, memory_errors
from outrider.runners.transformers.network import Network
from outrider.runners.transformers.trees import TreeState
from outrider.speculation.runner import Feed

log = logging.getLogger("outrider")

ROW_COUNTS = (2, 8, 16, 32, 72)  # none is 1, for which `torch.compile` would make a graph apart
FEWEST_SLOTS = 512  # each doubling has a cache of its own
# Compiling takes about as long as so many passes, and a program cannot end while it goes on.
_PASSES_BEFORE_COMPILING = 2000
_compiling = threading.Lock()  # one for the target and all draft models

Pass = Callable[[Tensor], tuple[Tensor, Tensor]]


class FixedStep:
    def __init__(self, network: Network, slot: Tensor) -> None:
        """`slot` is any one slot of a cache, which shows its shape and type."""
        self._network, self._slot = network, slot
        self._model = FixedModel(network)
        self._caches: dict[int, Tensor] = {}  # by slots
        self._resident: Callable[[], TreeState | None] = lambda: None
        self._graphs: dict[tuple[int, int], Pass] = {}  # by rows and slots
        self._graph_memory: Any = None
        self._kept = network.kept  # the layers whose inputs those graphs return
        self._passes = 0
        self._too_many = math.inf  # slots, for which there was no memory
        self.compiles_by_itself = True
        self._compiled: FixedModel | None = None  # until the next pass takes it up

    def takes(self, feed: Feed) -> bool:
        """Move the sequence in, unless the pass is too large or its cache does not fit."""
        state, slots = cast(TreeState, feed.state), _slots_for(feed)
        if (
            0 < _padded(len(feed.tokens)) <= MOST_NODES - len(state.nodes)
            and slots < self._too_many
        ):
            with contextlib.suppress(OutOfDeviceMemory), memory_errors("a cache of fixed size"):
                self._cache_for(state, slots)
                return True
            self._too_many = slots
        return False

    def forward(self, feed: Feed) -> Tensor:
        state = feed.state
        assert isinstance(state, TreeState)
        count, rows = len(feed.tokens), _padded(len(feed.tokens))
        cache = self._cache_for(state, _slots_for(feed))
        nodes = state.add(feed)
        inputs = torch.from_numpy(_inputs(state, nodes, feed, rows))
        logits, states = self._pass_for(inputs, cache)(inputs)
        shown = slice(count - feed.outputs, count)
        states = states[:count].clone()  # the next replay overwrites them, and the logits
        state.note(nodes, states[:, :-1] if self._kept else None, states[shown, -1])
        self._passes += 1
        if self._passes == _PASSES_BEFORE_COMPILING and self.compiles_by_itself:
            threading.Thread(target=self.compile, name="outrider-compiler").start()
        return logits[shown].clone()

    def compile(self, backend: Any = "inductor") -> None:
        """Fuse each layer's small kernels. Passes go on meanwhile, and change over afterwards."""
        self._passes = max(self._passes, _PASSES_BEFORE_COMPILING)
        with _compiling:
            try:
                model = FixedModel(self._network)
                model.compile(backend)
                # Given a second size, torch compiles for all sizes.
                for rows, slots in ((7, 776), (13, 1032)):
                    model.run(*self._blank_pass(rows, slots))
                self._compiled = model
            except Exception as error:  # torch wraps whatever its compilers raise
                log.warning("Going on without torch.compile: %s.", first_line(error))

    def drop_unused_caches(self) -> bool:
        """Free those that no sequence is in, and say whether there were any."""
        resident = self._resident()
        used = {n: c for n, c in self._caches.items() if resident and resident.fixed_cache is c}
        if len(used) == len(self._caches):
            return False
        self._caches, self._graphs = used, {}
        return True

    def check_that_it_never_waits(self) -> None:
        """Raise if a pass reads from the device, as experts may. A capture would fail halfway."""
        blank = self._blank_pass(ROW_COUNTS[0], 8)
        self._model.run(*blank)  # libraries may wait while they start up
        if self._slot.is_cuda:
            before = torch.cuda.get_sync_debug_mode()
            with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
            try:
                self._model.run(*blank)
            finally:
                torch.cuda.set_sync_debug_mode(before)

    def _blank_pass(self, rows: int, slots: int) -> tuple[Tensor, Tensor]:
        inputs = self._slot.new_zeros((rows, NODES + MOST_NODES), dtype=torch.long)
        return inputs, self._new_cache(slots)

    def _new_cache(self, slots: int) -> Tensor:
        return self._slot.new_zeros((*self._slot.shape[:-2], slots, self._slot.shape[-1]))

    def _cache_for(self, state: TreeState, slots: int) -> Tensor:
        if (resident := self._resident()) is not state:
            if resident:
                resident.move_out()
            self._resident = weakref.ref(state)
        if state.fixed_cache is None or state.fixed_cache.shape[-2] < slots:
            if slots not in self._caches:
                self._caches[slots] = self._new_cache(slots)
            state.move_into(self._caches[slots])
        assert state.fixed_cache is not None
        return state.fixed_cache

    def _pass_for(self, inputs: Tensor, cache: Tensor) -> Pass:
        if self._compiled or self._kept != self._network.kept:
            self._model, self._compiled = self._compiled or self._model, None
            self._kept = self._network.kept
            self._graphs = {}
        size = (len(inputs), cache.shape[-2])
        # The compiler waits for the whole device at times, which a capture does not allow.
        if size not in self._graphs and cache.is_cuda and _compiling.acquire(blocking=False):
            try:
                self._graphs[size] = self._captured(inputs.to(cache.device), cache)
            finally:
                _compiling.release()
        return self._graphs.get(size) or (
            lambda rows: self._model.run(rows.to(cache.device), cache, self._kept)
        )

    def _captured(self, inputs: Tensor, cache: Tensor) -> Pass:
        """The first run only warms up. What it writes to the cache, the replay writes again."""
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(cache.device)
        if not self._graphs:  # a pool lasts only as long as one of its graphs
            self._graph_memory = torch.cuda.graph_pool_handle(), torch.cuda.Stream(cache.device)  # type: ignore[no-untyped-call]
        pool, stream = self._graph_memory
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            self._model.run(inputs, cache, self._kept)
            torch.cuda.empty_cache()  # which torch cannot do during a capture, if it runs short
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                outputs = self._model.run(inputs, cache, self._kept)
            finally:
                graph.capture_end()
        main.wait_stream(stream)

        def replay(rows: Tensor) -> tuple[Tensor, Tensor]:
            inputs.copy_(rows, non_blocking=True)
            graph.replay()
            return outputs

        return replay


def _padded(rows: int) -> int:
    """Return the size that holds so many rows, or 0 if none does."""
    return next((size for size in ROW_COUNTS if size >= rows), 0)


def _slots_for(feed: Feed) -> int:
    state = cast(TreeState, feed.state)
    needed = len(state.tokens) + len(state.nodes) + _padded(len(feed.tokens))
    return max(FEWEST_SLOTS, 1 << (needed - 1).bit_length())


def _inputs(state: TreeState, nodes: range, feed: Feed, size: int) -> np.ndarray:
    """Rows of padding come after the real ones. Each is a root, and no real row sees it."""
    committed, rows = len(state.tokens), np.zeros((size, NODES + MOST_NODES), np.int64)
    rows[: len(nodes), fixed_model.TOKEN] = feed.tokens
    rows[:, fixed_model.POSITION] = rows[:, fixed_model.COMMITTED] = committed
    rows[:, fixed_model.SLOT] = committed + nodes.start + np.arange(size)
    rows[range(size), range(NODES + nodes.start, NODES + nodes.start + size)] = 1
    for row, node in enumerate(nodes):
        line = state.nodes.line(node)
        rows[row, fixed_model.POSITION] += len(line) - 1
        rows[row, NODES:][line] = range(len(line), 0, -1)
    return rows
