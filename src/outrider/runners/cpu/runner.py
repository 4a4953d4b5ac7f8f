"""A model, loaded into a program of the core."""

import bisect
from collections.abc import Hashable, Iterable, Sequence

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
from outrider.runners.cpu.cut_head import CutHead
from outrider.runners.cpu.partial import PartialPasses
from outrider.runners.cpu.passes import CpuPasses
from outrider.runners.cpu.programs import Programs
from outrider.runners.cpu.skip_search import search
from outrider.runners.cpu.state import PagedState, salt_for
from outrider.runners.cpu.weight_cache import cached_weights, format_name
from outrider.runners.limits import PassLimits
from outrider.runners.runtime import Runtime
from outrider.sampling.logits import FloatArray
from outrider.speculation.runner import Feed
from outrider.speculation.undo import Compatibility, Undo


class CpuRunner:
    on_gpu, pauses_in_grids = False, True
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
        self._embedding = self.weights.matrix(architecture.embedding)
        self.attention_kinds = attention_kinds(
            architecture.caches, runtime.pool, model.kv_bits or 16
        )
        self._recurrent = _recurrent_kind(architecture.caches, runtime)
        slides = any(isinstance(kind, SlidingAttention) for kind in self.attention_kinds)
        self.resumes_anywhere = not slides and not self._recurrent
        self._kept: tuple[int, ...] = ()  # the layers whose inputs are cached too
        self._prefixes = runtime.prefix_tree(self)
        self._passes = CpuPasses(Programs(architecture, self.weights, self.new_program))

    def pass_limits(self, sequences: int, prefill_rows: int) -> PassLimits:
        return PassLimits(sequences, prefill_rows)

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
        longest = self._longest(len(tokens))
        return PagedState(
            tokens[:most], salt, self._kinds(), self._prefixes, self._recurrent, ends, longest
        )

    def partial_passes(self) -> PartialPasses:
        if not isinstance(self._passes, PartialPasses):
            self._passes = PartialPasses(self._passes.programs)
        return self._passes

    def layers_to_skip(self, tokens: Sequence[int]) -> tuple[int, ...]:
        return search(PartialPasses(self._passes.programs), self.open_apart(), tokens)

    def open_apart(self) -> PagedState:
        """Start a sequence outside the cache and the budget, which any thread may use."""
        prefixes, longest = PrefixTree(Budget(1 << 62)), min(self._passes.programs.by_longest_text)
        return PagedState([], None, self._kinds(), prefixes, self._recurrent, longest=longest)

    def keep_prompts_in(self, files: PromptFiles, writes_all: bool) -> None:
        self._prefixes = DiskBackedTree(self._prefixes.budget, files, writes_all)

    def keep_on_disk(self, tokens: Sequence[int], salt: Hashable, prompt_length: int) -> None:
        assert isinstance(self._prefixes, DiskBackedTree)
        kinds = [*self._kinds(), *filter(None, [self._recurrent])]
        self._prefixes.keep(tokens, salt_for(salt, self._longest(prompt_length - 1)), kinds)

    def forget(self) -> None:
        self._prefixes.clear()

    def keep_states(self, layers: Iterable[int]) -> None:
        self._kept = tuple(sorted({*self._kept, *layers}))

    def embedding(self, token: int) -> FloatArray:
        return self._embedding.row(token)

    def output_head(self) -> _core.Matrix:
        return self.weights.matrix(self.architecture.head)

    def with_head(self, tokens: Sequence[int]) -> CpuPasses:
        weights = CutHead(self.weights, tokens)
        return CpuPasses(Programs(self.architecture, weights, self.new_program))

    def forward(self, feeds: Sequence[Feed]) -> list[FloatArray]:
        return self._passes.forward(feeds)

    def new_program(self) -> _core.Program:
        tables, recurrent = [kind.shape for kind in self.attention_kinds], self._recurrent
        return self._runtime.program(
            tables, self.architecture.attention.heads, recurrent.shape if recurrent else None
        )

    def _longest(self, length: int) -> int:
        """Return the longest text of the program that reads one more token after so many."""
        return min(n for n in self._passes.programs.by_longest_text if n > length)

    def _kinds(self) -> list[PagedKind]:
        hidden = [HiddenStates(self._kept, self.hidden_size)] if self._kept else []
        return [*self.attention_kinds, *hidden]


def _recurrent_kind(caches: Caches, runtime: Runtime) -> RecurrentLayers | None:
    if caches.recurrence is None:
        return None
    shape = _core.RecurrentShape(caches.recurrent_layers, *caches.recurrence)
    return RecurrentLayers(shape, runtime.kernels, runtime.pool)
