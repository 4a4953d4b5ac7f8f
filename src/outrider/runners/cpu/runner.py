"""A model, loaded into a program of the core."""

import bisect
import copy
import itertools
import sys
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import cast

import numpy as np

from outrider import _core
from outrider.architectures import architecture_of
from outrider.architectures.caches import Caches
from outrider.cache.budget import Budget
from outrider.cache.disk import DiskBackedTree, PromptFiles
from outrider.cache.ends import ANYWHERE, Ends
from outrider.cache.kinds import (
    HiddenStates,
    PagedKind,
    RecurrentLayers,
    SlidingAttention,
    attention_kinds,
)
from outrider.cache.prefix_tree import PrefixTree
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.runners.cpu.state import PagedState, Slot
from outrider.runners.cpu.weight_cache import cached_weights, format_name
from outrider.runners.runtime import Runtime
from outrider.sampling.logits import FloatArray
from outrider.speculation.runner import Feed
from outrider.speculation.undo import Compatibility, Undo

FORMATS = ("q8", "q5", "q4", "bf16")

Work = Sequence[tuple[PagedState, Sequence[Slot]]]


class CpuRunner:
    """Stage 0 of its program is the embedding, stage n is layer n - 1, and the last is the head.

    A model with LongRoPE has a second program, for texts within its original context. A sequence
    that outgrows it is read again by the first, as Phi-3's `generate` does.
    """

    on_device = None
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
        self.lone_chunk = min(512, max(192, 32 * runtime.threads))  # so a pass stays brief
        self.format = format_name(checkpoint, model.weights)
        self.setting = f"{self.format} on {runtime.kernels} {_core.ARITHMETIC}"
        self.setting += " with 8-bit keys" if model.kv_bits == 8 else ""
        wanted = architecture.weights()
        if checkpoint.gguf:
            checkpoint.gguf.check_all_read(wanted.values())
        self.weights = cached_weights(checkpoint, wanted, model.weights, model.cache, runtime)

        self.architecture, self._runtime = architecture, runtime
        self.pool: _core.Pool | None = runtime.pool
        self._short = architecture.for_short_texts()
        self._embedding = self.weights.matrix(architecture.embedding)
        self.attention_kinds = attention_kinds(
            architecture.caches, runtime.pool, model.kv_bits or 16
        )
        self._recurrent = _recurrent_kind(architecture.caches, runtime)
        slides = any(isinstance(kind, SlidingAttention) for kind in self.attention_kinds)
        self.resumes_anywhere = not slides and not self._recurrent
        self._kept: tuple[int, ...] = ()  # the layers whose inputs are cached too
        self._prefixes = runtime.prefix_tree(self)
        self._original: CpuRunner | None = None  # its memory counts for as long as a twin lives
        self._build()

    def capacity(self, at_once: int) -> int:
        def size(length: int) -> int:  # without hidden states, which give way
            kinds = self.attention_kinds
            return sum(kind.block_bytes * kind.most_pages(length, at_once) for kind in kinds)

        lengths = range(1, self.max_context + 1)
        room = self._runtime.budget.limit
        if self._recurrent:  # the root leaves a record, and so does a scored row before it
            room -= self._recurrent.block_bytes + 2 * self._recurrent.record_bytes
        return bisect.bisect_right(lengths, room, key=size)

    def open(
        self,
        tokens: Sequence[int],
        salt: Hashable = None,
        most: int | None = None,
        ends: Ends = ANYWHERE,
    ) -> PagedState:
        longest = min(n for n in self._programs if n > len(tokens))  # one more token follows these
        return PagedState(
            tokens[:most], salt, self._kinds(), self._prefixes, self._recurrent, ends, longest
        )

    def open_apart(self) -> PagedState:
        """Start a sequence outside the cache and the budget, which any thread may use."""
        prefixes, longest = PrefixTree(Budget(1 << 62)), min(self._programs)
        return PagedState([], None, self._kinds(), prefixes, self._recurrent, longest=longest)

    def keep_prompts_in(self, files: PromptFiles) -> None:
        self._prefixes = DiskBackedTree(self._prefixes.budget, files)

    def forget(self) -> None:
        self._prefixes.clear()

    def keep_states(self, layers: Iterable[int]) -> None:
        self._kept = tuple(sorted({*self._kept, *layers}))

    def embedding(self, token: int) -> FloatArray:
        return self._embedding.row(token)

    def output_head(self) -> _core.Matrix:
        return self.weights.matrix(self.architecture.head)

    def with_head(self, tokens: Sequence[int]) -> "CpuRunner":
        twin = copy.copy(self)
        twin._original, twin.weights = self, copy.copy(self.weights)
        twin.weights.head_tokens = tokens
        twin._build()
        return twin

    def forward(self, feeds: Sequence[Feed]) -> list[FloatArray]:
        if len(feeds) > 1 and sum(len(feed.tokens) for feed in feeds) > _core.MOST_ROWS:
            half = len(feeds) // 2
            return self.forward(feeds[:half]) + self.forward(feeds[half:])
        states = [cast(PagedState, feed.state) for feed in feeds]
        if len(limits := {state.longest for state in states}) > 1:  # a pass for each program
            by_feed: dict[int, FloatArray] = {}
            for longest in limits:
                alike = [n for n, state in enumerate(states) if state.longest == longest]
                by_feed |= zip(alike, self.forward([feeds[n] for n in alike]), strict=True)
            return [by_feed[n] for n in range(len(feeds))]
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
        skipped = set(skipped) - self.architecture.caches.sources  # or others would read no keys
        starts = {slot.stage for _, slots in work for slot in slots if slot.stage <= layers}
        for start, end in itertools.pairwise([*sorted(starts), layers + 1]):
            due = [(state, [s for s in slots if s.stage == start]) for state, slots in work]
            due = [(state, slots) for state, slots in due if slots]
            stages = [stage for stage in range(start, end) if stage - 1 not in skipped]
            residuals = self._read_buffer(due, stages, self._ports.residual)
            for slot, vector in zip((s for _, slots in due for s in slots), residuals, strict=True):
                slot.stage, slot.vector = end, vector

    def exit_logits(self, work: Work) -> FloatArray:
        """Put each slot through the head as it is, and return (slots, vocab)."""
        return self._read_buffer(work, [self.layers + 1], self._ports.logits)

    def _read_buffer(self, work: Work, stages: Sequence[int], buffer: int) -> FloatArray:
        """Run these stages, and return every slot's row of a buffer after the last."""
        groups = itertools.groupby(work, key=lambda each: each[0].longest)
        parts = [self._run([*alike], stages, [(stages[-1], buffer)])[0] for _, alike in groups]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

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
        kept = [layer for layer in self._kept if layer in stages]
        # A stage's output is that layer's input.
        taps = [(n, residual if n < self.layers else self._ports.normed) for n in kept]
        results = self._programs[work[0][0].longest].run(segments, stages, given, taps + wanted)
        for layer, inputs in zip(kept, results, strict=False):
            rows = iter(HiddenStates.stored(inputs))
            for state, slots in work:
                state.keep(layer, zip(slots, rows, strict=False))
        return results[len(kept) :]

    def new_program(self) -> _core.Program:
        tables, recurrent = [kind.shape for kind in self.attention_kinds], self._recurrent
        return self._runtime.program(
            tables, self.architecture.attention.heads, recurrent.shape if recurrent else None
        )

    def _build(self) -> None:
        self._programs: dict[int, _core.Program] = {}  # by the longest text that each takes
        for longest, model in filter(None, [self._short, (sys.maxsize, self.architecture)]):
            program = self._programs[longest] = self.new_program()
            self._ports = model.build(program, self.weights)  # which are the same in both

    def _kinds(self) -> list[PagedKind]:
        hidden = [HiddenStates(self._kept, self.hidden_size)] if self._kept else []
        return [*self.attention_kinds, *hidden]


def _recurrent_kind(caches: Caches, runtime: Runtime) -> RecurrentLayers | None:
    if caches.recurrence is None:
        return None
    shape = _core.RecurrentShape(caches.recurrent_layers, *caches.recurrence)
    return RecurrentLayers(shape, runtime.kernels, runtime.pool)
