"""A `transformers` model behind the backend protocol."""

import copy
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch

from outrider import _core
from outrider.runners.protocol import Feed
from outrider.runners.transformers.device_logits import DeviceRow
from outrider.runners.transformers.loading import memory_errors
from outrider.runners.transformers.network import Network
from outrider.runners.transformers.probe import probe
from outrider.runners.transformers.state import TorchState
from outrider.sampling.logits import FloatArray, Logits

_CACHED_SEQUENCES = 4
_UNBOUNDED_CONTEXT = 1 << 20  # for models that state no limit, such as recurrent ones


class TransformersRunner:
    def __init__(self, module: Any, name: str, max_context: int | None = None) -> None:
        self._network, self._name = Network(module), name
        config, head = self._network.config, module.get_output_embeddings()
        rows, width = module.get_input_embeddings().weight.shape
        self.vocab_size = int(getattr(head, "out_features", rows))
        self.hidden_size = int(getattr(config, "hidden_size", width))
        self.layers = int(getattr(config, "num_hidden_layers", 0))
        limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
        own = next((n for n in limits if isinstance(n, int) and n > 0), _UNBOUNDED_CONTEXT)
        self.max_context = min(own, max_context or own)
        self._kind, self.compatibility = probe(self._network, name)
        self._closed: deque[TorchState] = deque(maxlen=_CACHED_SEQUENCES)
        self._head_tokens: torch.Tensor | None = None

    @property
    def capacity(self) -> int:
        return self.max_context

    def open(self, tokens: Sequence[int], salt: Hashable = None) -> TorchState:
        state = self._kind(self._network)
        state.salt, state.on_close = salt, self._closed.append
        if len(tokens) < (self._network.original_context or 0):  # one more token follows these
            state.longest = cast(int, self._network.original_context)
        kind = (salt, state.kept, state.longest)
        alike = [old for old in self._closed if (old.salt, old.kept, old.longest) == kind]
        best = max(alike, key=lambda old: old.reusable(tokens), default=None)
        if best and (length := best.reusable(tokens)):
            with memory_errors(self._name):
                state.start_from(best, length)
            if length == len(best.tokens):  # the new sequence will hold all that it did
                self._closed.remove(best)
        return state

    def forget(self) -> None:
        self._closed.clear()

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        by_feed: dict[int, torch.Tensor] = {}
        for longest in {feed.state.longest for feed in feeds}:  # a pass for each kind of RoPE
            alike = {n: feed for n, feed in enumerate(feeds) if feed.state.longest == longest}
            self._network.long = longest != self._network.original_context
            with memory_errors(self._name):
                by_feed |= zip(
                    alike, self._kind.forward(self._network, [*alike.values()]), strict=True
                )
        scores = [by_feed[n] for n in range(len(feeds))]
        if self._head_tokens is not None:
            scores = [rows[:, self._head_tokens] if len(rows) else rows for rows in scores]
        if self._network.device.type == "cpu":
            return [rows.contiguous().numpy() for rows in scores]
        return [[DeviceRow(row) for row in rows] for rows in scores]

    def with_head(self, tokens: Sequence[int]) -> "TransformersRunner":
        twin = copy.copy(self)
        twin._head_tokens = torch.tensor(tokens, device=self._network.device)
        return twin

    def keep_states(self, layers: Iterable[int]) -> None:
        self._network.kept = tuple(sorted({*self._network.kept, *layers}))

    def embedding(self, token: int) -> FloatArray:
        return _array(self._network.module.get_input_embeddings().weight[token])

    def output_head(self) -> _core.Matrix:
        weight, q8 = self._network.module.get_output_embeddings().weight, _core.Format.q8
        packed = np.concatenate([_core.pack(q8, _array(rows)) for rows in weight.split(4096)])
        return _core.Matrix(q8, weight.shape[0], weight.shape[1], packed)


def _array(tensor: torch.Tensor) -> FloatArray:
    return tensor.detach().float().cpu().contiguous().numpy()
