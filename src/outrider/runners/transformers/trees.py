"""Attention models: we hold the keys and values, and a 4D mask says which rows see which.

The sequences of a batch are laid end to end as one long row, so nothing is padded.
"""

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from outrider.cache.kinds import PAGE_SLOTS, CacheKind
from outrider.runners.transformers.device.sampling import moved
from outrider.runners.transformers.network import Network
from outrider.runners.transformers.packed_attention import PackedAttention
from outrider.runners.transformers.state import TorchState, as_array
from outrider.sampling.logits import FloatArray
from outrider.speculation.runner import Feed

_MOST_PACKED = 32  # sequences in one forward call, as their mask grows with the square of that
_FULL, _SLIDING = "full_attention", "sliding_attention"
_LOCALITY = re.compile(
    r"window_size|attention_window|attention_chunk|attention_types|local_attention"
)


def obstacle_to_trees(config: Any) -> str | None:
    """Name what our masks cannot express. A short trial would not reach far enough to meet it."""
    kinds = set(getattr(config, "layer_types", None) or ()) - {_FULL, _SLIDING}
    keys = {key for key, value in config.to_dict().items() if value and _LOCALITY.match(key)}
    return f"it has {min(kinds | keys)}" if kinds or keys else None


def windows_by_kind(config: Any) -> dict[str, int]:
    """Return the window of each kind of layer that a model has; 0 stands for none."""
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or [_SLIDING if window else _FULL]
    return {kind: window if kind == _SLIDING else 0 for kind in kinds}


class TreeState(TorchState):
    kind = CacheKind()

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        # By layer and half, each (1, heads, slots, size).
        self._stores: dict[tuple[int, int], Tensor] = {}
        self.fixed_cache: Tensor | None = None  # if set, the stores are its parts

    def stacked(self) -> Tensor:
        """Return a copy of all stores, as (layers, 2, 1, heads, slots, size)."""
        stores = torch.stack([self._stores[key] for key in sorted(self._stores)])
        return stores.view(-1, 2, *stores.shape[1:])

    def keys_and_values(self, layers: Sequence[int], start: int, stop: int) -> FloatArray:
        parts = [self._stores[layer, half][0, :, start:stop] for layer in layers for half in (0, 1)]
        return as_array(torch.cat([part.transpose(0, 1).flatten(1) for part in parts], 1))

    def move_into(self, cache: Tensor) -> None:
        held = len(self.tokens) + len(self.nodes)
        cache.zero_()  # a masked slot is still multiplied by 0, so it must hold no NaN
        for key, store in self._stores.items():
            cache[key][:, :, :held] = store[:, :, :held]
        self._stores, self.fixed_cache = _stores_in(cache), cache

    def move_out(self) -> None:
        if self.fixed_cache is not None:
            held = self.fixed_cache[..., : len(self.tokens) + len(self.nodes), :]
            self._stores, self.fixed_cache = _stores_in(held.clone()), None

    def close(self, share: bool = True) -> None:
        try:
            super().close(share)
        finally:
            self._stores, self.fixed_cache = {}, None

    @classmethod
    def forward(cls, network: Network, feeds: Sequence[Feed]) -> list[Tensor]:
        groups = (feeds[at : at + _MOST_PACKED] for at in range(0, len(feeds), _MOST_PACKED))
        return [logits for group in groups for logits in cls._forward_packed(network, group)]

    @staticmethod
    def _forward_packed(network: Network, feeds: Sequence[Feed]) -> list[Tensor]:
        parts = [(state := cast(TreeState, f.state), state.add(f)) for f in feeds]
        views = [state._view(nodes) for state, nodes in parts]
        ends = list(itertools.accumulate(len(feed.tokens) for feed in feeds))
        tokens = [token for feed in feeds for token in feed.tokens]
        positions = [int(p) for seen, by_slot in views for p in by_slot[-len(seen) :]]
        outputs = [
            row for f, end in zip(feeds, ends, strict=True) for row in range(end - f.outputs, end)
        ]
        shapes = [(seen.shape[0], seen.shape[1]) for seen, _ in views]
        with PackedAttention(shapes) if feeds[1:] else contextlib.nullcontext():
            result = network.run(
                tokens, positions, outputs, _PackedCache(parts), _masks(network, views)
            )
        counts, shown = [feed.outputs for feed in feeds], 0
        for (state, nodes), end, count in zip(parts, ends, counts, strict=True):
            states = None if result.states is None else result.states[end - len(nodes) : end]
            final = None if result.final is None else result.final[shown : shown + count]
            state.note(nodes, states, final)
            shown += count
        return list(torch.split(result.logits, counts))

    def _copy_out(self, page: int) -> tuple[Any, int]:
        start, stop = page * PAGE_SLOTS, min((page + 1) * PAGE_SLOTS, len(self.tokens))
        if self.fixed_cache is None:
            stores = {key: store[:, :, start:stop].clone() for key, store in self._stores.items()}
        else:
            stores = _stores_in(self.fixed_cache[..., start:stop, :].clone())
        states, states_size = self._copied_states(start, stop)
        return (stores, states), states_size + sum(store.nbytes for store in stores.values())

    def _copy_in(self, values: list[Any]) -> None:
        pages = [stores for stores, _ in values]
        self._stores = {key: torch.cat([page[key] for page in pages], dim=2) for key in pages[0]}
        self._states = [state for _, states in values for state in states][: len(self.tokens)]

    def _keep(self, path: Sequence[int]) -> None:
        if path and path[-1] != len(path) - 1:  # otherwise the path already lies in place
            first = len(self.tokens) - len(path)
            slots = moved(np.add(path, first), next(iter(self._stores.values())))
            for store in self._stores.values() if self.fixed_cache is None else [self.fixed_cache]:
                store[..., first : len(self.tokens), :] = store[..., slots.to(store.device), :]

    def _view(self, nodes: range) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        """Return which slots each of these nodes sees, and every slot's position."""
        first, count = len(self.tokens), len(self.nodes)
        among_nodes = np.eye(count, dtype=bool)
        for node, parent in enumerate(self.nodes.parents):
            if parent >= 0:
                among_nodes[node] |= among_nodes[parent]
        seen = np.concatenate([np.ones((len(nodes), first), bool), among_nodes[nodes.start :]], 1)
        return seen, np.concatenate([np.arange(first), first - 1 + among_nodes.sum(axis=1)])

    def store(self, key: tuple[int, int], nodes: range, new: Tensor) -> Tensor:
        """Write the nodes' keys or values, and return all up to them."""
        start, stop = len(self.tokens) + nodes.start, len(self.tokens) + nodes.stop
        held = self._stores.get(key, new[:, :, :0])
        if held.shape[2] < stop:
            self.move_out()  # all layers at once, in case memory runs out before the last
            larger = new.new_empty((*new.shape[:2], stop + stop // 4 + 64, new.shape[3]))
            larger[:, :, :start] = held[:, :, :start]
            held = self._stores[key] = larger
        held[:, :, start:stop] = new
        return held[:, :, :stop]


def _stores_in(cache: Tensor) -> dict[tuple[int, int], Tensor]:
    return {divmod(number, 2): store for number, store in enumerate(cache.flatten(0, 1))}


class _PackedCache(DynamicCache):
    """What the model's layers see: each sequence's own store, joined for one pass."""

    def __init__(self, parts: Sequence[tuple[TreeState, range]]) -> None:
        super().__init__()
        self._parts = parts

    def update(  # type: ignore[override]
        self, keys: Tensor, values: Tensor, layer: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        return self._joined((layer, 0), keys), self._joined((layer, 1), values)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return sum(len(state.tokens) + nodes.start for state, nodes in self._parts)

    def _joined(self, key: tuple[int, int], new: Tensor) -> Tensor:
        pieces = torch.split(new, [len(nodes) for _, nodes in self._parts], dim=2)
        stores = [s.store(key, n, piece) for (s, n), piece in zip(self._parts, pieces, strict=True)]
        return torch.cat(stores, dim=2) if stores[1:] else stores[0]


def _masks(
    network: Network, views: list[tuple[NDArray[np.bool_], NDArray[np.int64]]]
) -> Tensor | dict[str, Tensor] | None:
    rows, slots = (sum(seen.shape[axis] for seen, _ in views) for axis in (0, 1))
    masks, windows = {}, windows_by_kind(network.config)
    sees_all = rows == 1 and views[0][0].all() and not any(windows.values())
    if sees_all and network.config._attn_implementation == "sdpa":
        return None  # with a mask, `transformers` copies the keys for each head that shares them
    for kind, window in windows.items():
        hidden, row, slot = np.ones((rows, slots), bool), 0, 0
        for seen, positions in views:
            if window:
                seen = seen & (positions[-len(seen) :, None] - positions < window)
            hidden[row : row + len(seen), slot : slot + len(positions)] = ~seen
            row, slot = row + len(seen), slot + len(positions)
        flags = torch.from_numpy(hidden).to(network.device)[None, None]
        masks[kind] = flags.to(network.dtype) * torch.finfo(network.dtype).min
    return masks if len(masks) > 1 else masks.popitem()[1]
