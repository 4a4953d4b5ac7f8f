"""A model, loaded into a program of the core."""

import copy
import itertools
import logging
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import cast

import numpy as np

from outrider import _core
from outrider.architectures import architecture_of
from outrider.architectures.protocol import Weight
from outrider.cache.budget import PAGE_SLOTS, Budget, PageFormat
from outrider.cache.prefix_tree import PrefixCache
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.runners.cpu.runtime import Runtime
from outrider.runners.cpu.state import PagedState, Slot
from outrider.runners.cpu.weights import FOLDER, Layout, MappedWeights, check_shapes, uniform
from outrider.runners.protocol import Feed
from outrider.sampling.logits import FloatArray
from outrider.speculation.undo import Compatibility, Undo

log = logging.getLogger("outrider")

FORMATS = ("q8", "q4", "bf16")

Work = Sequence[tuple[PagedState, Sequence[Slot]]]


class CpuRunner:
    """Stage 0 of its program is the embedding, stage n is layer n - 1, and the last is the head."""

    compatibility = Compatibility(
        Undo.FULL, True, "the native backend keeps each node's keys apart"
    )

    def __init__(
        self, checkpoint: Checkpoint, model: Model, runtime: Runtime, max_context: int | None = None
    ) -> None:
        architecture = architecture_of(checkpoint, max_context)
        self.vocab_size, self.hidden_size = architecture.vocab_size, architecture.hidden_size
        self.layers = architecture.attention.layers
        self.max_context = min(architecture.max_context, max_context or architecture.max_context)
        self.format = model.weights or ("gguf" if checkpoint.gguf else "q8")
        layout = _layout(checkpoint, architecture.weights(), model.weights)
        runtime.check_room(checkpoint.short_name, layout.size, self.format)
        self.weights = _cached_weights(checkpoint, model, layout, self.format, runtime.threads)
        runtime.add_weights(layout.size)

        self.architecture, self._runtime = architecture, runtime
        self._embedding = self.weights.matrix(architecture.embedding)
        self._build()
        self._page_format = PageFormat(architecture.attention.page, (), self.hidden_size)
        self._prefixes = self._new_cache()

    @property
    def capacity(self) -> int:
        return self._runtime.budget.limit // self._page_format.bytes * PAGE_SLOTS

    def open(self, tokens: Sequence[int], salt: Hashable = None) -> PagedState:
        if self._prefixes.format != self._page_format:  # its pages lack some hidden states
            self._prefixes.retire()
            self._prefixes = self._new_cache()
        return PagedState(tokens, salt, self._prefixes)

    def open_apart(self) -> PagedState:
        """Start a sequence outside the cache and the budget, which any thread may use."""
        return PagedState([], None, PrefixCache(self._page_format, Budget(1 << 62), 0))

    def forget(self) -> None:
        self._prefixes.clear()

    def keep_states(self, layers: Iterable[int]) -> None:
        kept = tuple(sorted({*self._page_format.kept, *layers}))
        self._page_format = self._page_format._replace(kept=kept)

    def embedding(self, token: int) -> FloatArray:
        return self._embedding.row(token)

    def output_head(self) -> _core.Matrix:
        return self.weights.matrix(self.architecture.head)

    def with_head(self, tokens: Sequence[int]) -> "CpuRunner":
        twin = copy.copy(self)
        twin.weights = copy.copy(self.weights)
        twin.weights.head_tokens = tokens
        twin._build()
        return twin

    def forward(self, feeds: Sequence[Feed]) -> list[FloatArray]:
        if len(feeds) > 1 and sum(len(feed.tokens) for feed in feeds) > _core.MOST_ROWS:
            half = len(feeds) // 2
            return self.forward(feeds[:half]) + self.forward(feeds[half:])
        states = [cast(PagedState, feed.state) for feed in feeds]
        work = [(state, state.place(feed)) for state, feed in zip(states, feeds, strict=True)]
        # Where an early exit has run some rows' first layers, the others catch up with them.
        start = max(slot.stage for _, slots in work for slot in slots)
        if start:
            self.advance(work, start - 1)
        head, ports, outputs = self.layers + 1, self._ports, [feed.outputs for feed in feeds]
        final, logits = self._run(
            work, range(start, head + 1), [(head, ports.normed), (head, ports.logits)], outputs
        )
        shown = (
            slots[len(slots) - count :] for (_, slots), count in zip(work, outputs, strict=True)
        )
        for slot, vector in zip(itertools.chain(*shown), final, strict=True):
            slot.vector = vector
        ends = itertools.accumulate(outputs, initial=0)
        return [logits[first:end] for first, end in itertools.pairwise(ends)]

    def advance(self, work: Work, layers: int, skipped: Collection[int] = ()) -> None:
        """Take each slot on from where it is, until it has been through the first `layers`."""
        starts = {slot.stage for _, slots in work for slot in slots if slot.stage <= layers}
        for start, end in itertools.pairwise([*sorted(starts), layers + 1]):
            due = [(state, [s for s in slots if s.stage == start]) for state, slots in work]
            due = [(state, slots) for state, slots in due if slots]
            stages = [stage for stage in range(start, end) if stage - 1 not in skipped]
            (residuals,) = self._run(due, stages, [(stages[-1], self._ports.residual)])
            for slot, vector in zip((s for _, slots in due for s in slots), residuals, strict=True):
                slot.stage, slot.vector = end, vector

    def exit_logits(self, work: Work) -> FloatArray:
        """Put each slot through the head as it is, and return (slots, vocab)."""
        head = self.layers + 1
        return self._run(work, [head], [(head, self._ports.logits)])[0]

    def _run(
        self,
        work: Work,
        stages: Sequence[int],
        wanted: list[tuple[int, int]],
        outputs: Sequence[int] | None = None,
    ) -> list[FloatArray]:
        residual, given = self._ports.residual, []
        if stages[0]:
            vectors = [cast(FloatArray, slot.vector) for _, slots in work for slot in slots]
            given = [(residual, np.stack(vectors))]
        segments = [
            state.segment(slots, outputs[i] if outputs else len(slots))
            for i, (state, slots) in enumerate(work)
        ]
        kept = [layer for layer in self._prefixes.format.kept if layer in stages]
        taps = [(layer, residual) for layer in kept]  # a stage's output is that layer's input
        results = self._program.run(segments, stages, given, taps + wanted)
        for layer, inputs in zip(kept, results, strict=False):
            rows = iter(inputs)
            for state, slots in work:
                state.keep(layer, zip(slots, rows, strict=False))
        return results[len(kept) :]

    def _build(self) -> None:
        self._program = self._runtime.program(self.architecture.attention)
        self._ports = self.architecture.build(self._program, self.weights)

    def _new_cache(self) -> PrefixCache:
        most_pages = -(-self.max_context // PAGE_SLOTS)  # an idle engine keeps one context's worth
        return PrefixCache(self._page_format, self._runtime.budget, most_pages)


def _layout(checkpoint: Checkpoint, weights: dict[str, Weight], format: str | None) -> Layout:
    if (file := checkpoint.gguf) is None:
        return Layout(weights, uniform(format or "q8"))
    check_shapes(file, weights.values())
    file.check_all_read([part for weight in weights.values() for part in weight.parts])
    if format:
        return Layout(weights, uniform(format))
    matrices = (w for w in weights.values() if w.inputs and not w.exact)
    if others := {file.type_of(p) for w in matrices for p in w.parts if not file.format_of(p)}:
        log.warning(
            "%s has tensors in %s, which are converted to q8.",
            checkpoint.short_name,
            " and ".join(sorted(others)),
        )
    return Layout(weights, lambda weight, part: file.format_of(part) or uniform("q8")(weight, part))


def _cached_weights(
    checkpoint: Checkpoint, model: Model, layout: Layout, format: str, threads: int
) -> MappedWeights:
    path = model.cache / FOLDER / f"{checkpoint.label}.{format}"
    if weights := MappedWeights.open(path, layout, checkpoint.version(), threads):
        return weights
    from outrider.runners.cpu.conversion import convert  # slow to import, and seldom needed

    return convert(checkpoint, layout, path, threads)
