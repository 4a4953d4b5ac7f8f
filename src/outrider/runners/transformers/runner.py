"""A `transformers` model as a `ModelRunner`."""

import contextlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from outrider import _core
from outrider.cache.budget import Budget
from outrider.cache.ends import ANYWHERE, Ends
from outrider.errors import MayFitNow
from outrider.runners.abilities import DraftNetwork
from outrider.runners.protocol import UNBOUNDED_CONTEXT, in_passes_by_longest
from outrider.runners.runtime import Runtime
from outrider.runners.transformers.device.draft_layers import DeviceLayers
from outrider.runners.transformers.device.logits import Reader
from outrider.runners.transformers.limits import ShrinkingLimits
from outrider.runners.transformers.loading import OutOfDeviceMemory, memory_errors, wait_for
from outrider.runners.transformers.network import Network
from outrider.runners.transformers.probe import probe, probe_fixed_step
from outrider.runners.transformers.state import TorchState, as_array
from outrider.sampling.logits import FloatArray, Logits
from outrider.speculation.runner import Feed


class TransformersRunner:
    pool: _core.Pool | None = None  # our threads would spin while torch's own want the cores

    def __init__(
        self, module: Any, name: str, runtime: Runtime, max_context: int | None = None
    ) -> None:
        self._network, self._name, self._runtime = Network(module), name, runtime
        config, head = self._network.config, module.get_output_embeddings()
        rows, width = module.get_input_embeddings().weight.shape
        self.vocab_size = int(getattr(head, "out_features", rows))
        self.hidden_size = int(getattr(config, "hidden_size", width))
        self.layers = int(getattr(config, "num_hidden_layers", 0))
        limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
        own = next((n for n in limits if isinstance(n, int) and n > 0), UNBOUNDED_CONTEXT)
        self.max_context = min(own, max_context or own)
        self.on_gpu: bool = self._network.device.type != "cpu"
        self.lone_chunk = 1024 if self.on_gpu else 192
        self._kind, self.compatibility = probe(self._network, name)
        # On a CPU, launching costs little and rows of padding cost much.
        on_cuda = self._network.device.type == "cuda"
        device = torch.cuda.get_device_name(module.device) if on_cuda else module.device.type
        self.format = str(self._network.dtype)
        self.setting = f"{self.format} on {device}, torch {torch.__version__}"
        fixed = on_cuda and self.compatibility.trees and not self._network.original_context
        self.fixed_step = probe_fixed_step(self._network) if fixed else None
        self.reader = Reader() if self.on_gpu else None
        self.resumes_anywhere = self._kind.kind.resumes_mid_page
        self._prefixes = runtime.prefix_tree(self, _device_budget(self._network.device, runtime))

    def pass_limits(self, sequences: int, prefill_rows: int) -> ShrinkingLimits:
        return ShrinkingLimits(sequences, prefill_rows)

    def draft_layers(self, network: DraftNetwork) -> DeviceLayers | None:
        return DeviceLayers(self._network.module, network, self._runtime) if self.reader else None

    def capacity(self, at_once: int) -> int:
        return self.max_context

    def open(
        self,
        tokens: Sequence[int],
        salt: Hashable = None,
        most: int | None = None,
        ends: Ends = ANYWHERE,
    ) -> TorchState:
        def opened(wanted: Sequence[int]) -> TorchState:
            state = self._kind(self._network)
            if len(tokens) < (self._network.original_context or 0):  # one more token follows these
                state.longest = cast(int, self._network.original_context)
            with memory_errors(self._name):
                state.resume(wanted, salt, self._prefixes, ends)
            return state

        with contextlib.suppress(OutOfDeviceMemory):  # for a copy of the cached prefix
            return opened(tokens[:most])
        self._free_memory()
        return opened([])

    def forget(self) -> None:
        self._prefixes.clear()

    def forward(self, feeds: Sequence[Feed], head: torch.Tensor | None = None) -> list[Logits]:
        """`head` has the only tokens to return logits for."""
        try:
            with memory_errors(self._name):
                return self._forward(feeds, head)
        except OutOfDeviceMemory as error:
            message = str(error)
        # Out here the first error is gone, and so are the failed pass's tensors, which it held.
        for feed in feeds:
            cast(TorchState, feed.state).abandon_pass()
        raise MayFitNow(message) if self._free_memory() else OutOfDeviceMemory(message)

    def _free_memory(self) -> bool:
        """Drop what is only kept in case it is needed, and say whether there was any."""
        had_caches = bool(self.fixed_step and self.fixed_step.drop_unused_caches())
        return self._runtime.evict_prefixes() or had_caches

    def _forward(self, feeds: Sequence[Feed], head: torch.Tensor | None) -> list[Logits]:
        scores = in_passes_by_longest(feeds, self._pass)
        if head is not None:
            scores = [rows[:, head] if len(rows) else rows for rows in scores]
        if self.reader is None:
            return [rows.contiguous().numpy() for rows in scores]
        if not any(feed.outputs for feed in feeds):  # or the next pass would be timed for this one
            wait_for(self._network.device)
        self.reader.start_pass()
        return [
            self.reader.rows(rows, cast(TorchState, feed.state).last_lines(feed.outputs))
            for feed, rows in zip(feeds, scores, strict=True)
        ]

    def _pass(self, feeds: Sequence[Feed]) -> list[torch.Tensor]:
        longest = cast(TorchState, feeds[0].state).longest
        self._network.long = longest != self._network.original_context
        if self.fixed_step and len(feeds) == 1 and self.fixed_step.takes(feeds[0]):
            return [self.fixed_step.forward(feeds[0])]
        return self._kind.forward(self._network, feeds)

    def with_head(self, tokens: Sequence[int]) -> "_CutHead":
        return _CutHead(self, torch.tensor(tokens, device=self._network.device))

    def keep_states(self, layers: Iterable[int]) -> None:
        self._network.kept = tuple(sorted({*self._network.kept, *layers}))

    def embedding(self, token: int) -> FloatArray:
        return as_array(self._network.module.get_input_embeddings().weight[token])

    def output_head(self) -> _core.Matrix:
        weight, q8 = self._network.module.get_output_embeddings().weight, _core.Format.q8
        packed = np.concatenate([_core.pack(q8, as_array(rows)) for rows in weight.split(4096)])
        return _core.Matrix(q8, weight.shape[0], weight.shape[1], packed)


class _CutHead(NamedTuple):
    runner: TransformersRunner
    tokens: torch.Tensor

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        return self.runner.forward(feeds, self.tokens)


def _device_budget(device: torch.device, runtime: Runtime) -> Budget | None:
    """A GPU with memory of its own keeps cached prefixes in a quarter of what is free there."""
    if device.type != "cuda" or runtime.kv_memory:
        return None
    return Budget(torch.cuda.mem_get_info(device)[0] // 4)
