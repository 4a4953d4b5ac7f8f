"""A model, loaded into a program of the core."""

import copy
import itertools
import re
from collections.abc import Sequence
from typing import cast

from outrider import _core
from outrider.backends.native import machine
from outrider.backends.native.architectures import architecture_of
from outrider.backends.native.pages import PAGE_SLOTS, Budget
from outrider.backends.native.prefixes import PrefixCache
from outrider.backends.native.state import PagedState
from outrider.backends.native.weights import FOLDER, Layout, MappedWeights
from outrider.backends.protocol import Feed
from outrider.decoding.sampler import FloatArray
from outrider.errors import OutriderError, size_text
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model


class Runtime:
    """What the models of one engine share: threads, kernels and memory."""

    def __init__(self, threads: int | None = None, kv_memory: int | None = None) -> None:
        self.kernels = machine.kernel_set()
        self.threads = threads or machine.usable_cores()
        try:
            self.pool = _core.Pool(self.threads)
        except RuntimeError as error:
            raise OutriderError(f"Cannot start {self.threads} threads. Ask for fewer.") from error
        self._kv_memory = kv_memory
        self._spare = machine.usable_memory()
        self.budget = Budget(kv_memory or self._spare // 2)

    def check_room(self, name: str, size: int, format: str) -> None:
        if size > self._spare:
            smaller = "weights=q4 or a smaller model" if format == "q8" else "a smaller model"
            raise OutriderError(
                f"{name} needs {size_text(size)} of memory at {format}, "
                f"but {size_text(self._spare)} is free. Try {smaller}."
            )

    def add_weights(self, size: int) -> None:
        self._spare -= size
        self.budget.limit = self._kv_memory or self._spare // 2


class NativeBackend:
    def __init__(
        self, checkpoint: Checkpoint, model: Model, runtime: Runtime, max_context: int | None = None
    ) -> None:
        architecture = architecture_of(checkpoint)
        self.vocab_size = architecture.vocab_size
        self.max_context = min(architecture.max_context, max_context or architecture.max_context)
        self.format = model.weights or "q8"
        layout = Layout(architecture.weights(), self.format)
        runtime.check_room(checkpoint.short_name, layout.size, self.format)
        self.weights = _cached_weights(checkpoint, model, layout, self.format, runtime.threads)
        runtime.add_weights(layout.size)

        shape = architecture.attention
        self._page_shape = _core.PageShape(shape.layers, shape.kv_heads, shape.head_size)
        self._architecture, self._runtime = architecture, runtime
        self._build()
        # An idle engine keeps one context's worth of pages at most.
        self._prefixes = PrefixCache(runtime.budget, -(-self.max_context // PAGE_SLOTS))

    @property
    def capacity(self) -> int:
        return self._prefixes.budget.limit // self._page_shape.bytes * PAGE_SLOTS

    def open(self, tokens: Sequence[int]) -> PagedState:
        return PagedState(tokens, self._page_shape, self._prefixes)

    def with_head(self, tokens: Sequence[int]) -> "NativeBackend":
        twin = copy.copy(self)
        twin.weights = copy.copy(self.weights)
        twin.weights.head_tokens = tokens
        twin._build()
        return twin

    def _build(self) -> None:
        runtime, shape = self._runtime, self._architecture.attention
        self._program = _core.Program(
            runtime.kernels, runtime.pool, self._page_shape, shape.heads, shape.frequencies
        )
        self._logits = self._architecture.build(self._program, self.weights)

    def score(self, feeds: Sequence[Feed]) -> list[FloatArray]:
        if len(feeds) > 1 and sum(len(feed.tokens) for feed in feeds) > _core.MOST_ROWS:
            half = len(feeds) // 2
            return self.score(feeds[:half]) + self.score(feeds[half:])
        segments = [cast(PagedState, feed.state).segment(feed) for feed in feeds]
        logits = self._program.run(segments, self._logits)  # (outputs, vocab)
        ends = itertools.accumulate((feed.outputs for feed in feeds), initial=0)
        return [logits[start:end] for start, end in itertools.pairwise(ends)]


def _cached_weights(
    checkpoint: Checkpoint, model: Model, layout: Layout, format: str, threads: int
) -> MappedWeights:
    label = re.sub(r"[^\w.-]", "_", checkpoint.short_name, flags=re.ASCII)
    path = model.cache / FOLDER / f"{label[:64]}-{checkpoint.origin()}.{format}"
    if weights := MappedWeights.open(path, layout, checkpoint.version(), threads):
        return weights
    from outrider.backends.native.conversion import convert  # slow to import, and seldom needed

    return convert(checkpoint, layout, path, threads)
