"""A pass whose shapes are fixed, and that never waits for the device, so it can be captured.

It runs on a twin of the user's model: the same weights, with our attention in place of its own.
"""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from outrider.runners.transformers.network import Network
from outrider.runners.transformers.trees import windows_by_kind

MOST_NODES = 128  # of one sequence's tree

# The columns of a pass's input, which has a row for each of the pass's. From NODES on, each node of
# the tree has one: 0 if the row does not see it, and else 1 more than their distance.
TOKEN, POSITION, SLOT, COMMITTED, NODES = range(5)


class FixedModel:
    def __init__(self, network: Network) -> None:
        module = network.module
        shared = {id(each): each for each in itertools.chain(module.parameters(), module.buffers())}
        self._twin = copy.deepcopy(module, shared)
        self._twin.config._attn_implementation = "outrider"
        self._windows, self._dtype = windows_by_kind(network.config), network.dtype
        self._layers = [
            m
            for m in self._twin.get_decoder().modules()
            if isinstance(m, GradientCheckpointingLayer)
        ]
        self._pass: dict[str, Tensor] = {}  # what the hooks and `run` hand each other
        for number, layer in enumerate(self._layers):
            hook = functools.partial(_add_cache, self._pass, number)
            layer.register_forward_pre_hook(hook, with_kwargs=True)
        head = self._twin.get_output_embeddings()
        head.register_forward_pre_hook(
            functools.partial(_note_input, self._pass, len(self._layers))
        )

    def compile(self, backend: Any) -> None:
        """Each layer is one graph. Layers are alike, so it is compiled once, and not for each."""
        for layer in self._layers:
            layer.forward = torch.compile(layer.forward, fullgraph=True, backend=backend)

    @torch.no_grad()
    def run(self, rows: Tensor, cache: Tensor, kept: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """Return each row's logits, and its states: the `kept` layers' inputs, and the head's.

        `cache` is (layers, 2, 1, KV heads, slots, head size).
        """
        self._pass |= {"cache": cache, "slots": rows[:, SLOT].contiguous()}
        result = self._twin(
            input_ids=rows[None, :, TOKEN].contiguous(),
            position_ids=rows[None, :, POSITION].contiguous(),
            attention_mask=self._masks(rows, cache.shape[-2]),
            use_cache=False,
        )
        states = [self._pass[f"input {number}"] for number in (*kept, len(self._layers))]
        self._pass.clear()
        return result.logits[0].float(), torch.stack(states, dim=1)

    def _masks(self, rows: Tensor, count: int) -> Tensor | dict[str, Tensor]:
        slots = torch.arange(count, device=rows.device)
        nodes = slots - rows[:1, COMMITTED]
        in_tree = rows[:, NODES:][:, nodes.clamp(0, MOST_NODES - 1)] * (nodes < MOST_NODES) - 1
        distances = torch.where(nodes < 0, rows[:, POSITION, None] - slots, in_tree)
        masks = {}
        for kind, window in self._windows.items():
            hidden = (distances < 0) | (distances >= (window or count))
            masks[kind] = hidden[None, None].to(self._dtype) * torch.finfo(self._dtype).min
        return masks if len(masks) > 1 else masks.popitem()[1]


def _add_cache(
    shared: dict[str, Tensor], number: int, _: object, args: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """A layer passes the arguments that it does not know on to its attention."""
    _note_input(shared, number, _, args)
    return args, options | {"layer_cache": shared["cache"][number], "slots": shared["slots"]}


def _note_input(shared: dict[str, Tensor], number: int, _: object, inputs: tuple[Tensor]) -> None:
    shared[f"input {number}"] = inputs[0][0]


def _attend(
    _: object,
    queries: Tensor,  # (1, heads, rows, size)
    keys: Tensor,  # (1, KV heads, rows, size)
    values: Tensor,
    mask: Tensor,  # (1, 1, rows, slots)
    *,
    layer_cache: Tensor,
    slots: Tensor,
    scaling: float,
    **others: Any,
) -> tuple[Tensor, None]:
    """Two plain products. With few rows, a fused kernel would leave most of a GPU idle."""
    if others.get("softcap") or others.get("s_aux") is not None:
        raise NotImplementedError("its attention has a cap or sinks")
    layer_cache[:, :, :, slots] = torch.stack([keys, values])
    _, heads, rows, size = queries.shape
    kv_heads = keys.shape[1]
    # The heads that share a KV head count as more rows, so that its keys are read once.
    scores = (queries * scaling).reshape(kv_heads, -1, size) @ layer_cache[0, 0].mT
    weights = (scores.view(heads, rows, -1).float() + mask[0]).softmax(-1).to(values.dtype)
    mixed = weights.view(scores.shape) @ layer_cache[1, 0]
    return mixed.view(1, heads, rows, size).transpose(1, 2), None


AttentionInterface.register("outrider", _attend)
