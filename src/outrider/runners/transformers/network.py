"""One forward call of a `transformers` model, whatever it names its arguments."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider.runners.transformers import few_rows, long_rope

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Output(NamedTuple):
    logits: Tensor  # (outputs, vocab)
    final: Tensor | None  # (outputs, hidden): what the head read
    states: Tensor | None  # (rows, kept layers, hidden)
    cache: Any  # None if the model keeps none


class Network:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.config = module.config.get_text_config(decoder=True)
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self.kept: tuple[int, ...] = ()  # the layers whose inputs are returned
        self.original_context = long_rope.original_context(self.config)
        self.long = False  # whether the next pass takes LongRoPE's long factors
        self._sliced_rows = few_rows.rows_that_gain(module)
        self._takes = inspect.signature(module.forward).parameters
        self._cache_name = next((n for n in _CACHE_NAMES if n in self._takes), "past_key_values")

    @torch.no_grad()
    def run(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        outputs: Sequence[int],
        cache: Any,
        mask: Tensor | dict[str, Tensor] | None = None,
    ) -> Output:
        """Read the tokens as one row of a batch, and return logits at the places in `outputs`."""
        kept, wanted = self.kept, self._tensor(outputs or [len(tokens) - 1])
        optional = {"position_ids": self._tensor(positions)[None], "logits_to_keep": wanted}
        options: dict[str, Any] = {k: v for k, v in optional.items() if k in self._takes}
        options |= {self._cache_name: cache, "use_cache": True, "output_hidden_states": bool(kept)}
        if mask is not None:
            options["attention_mask"] = mask
        read: list[Tensor] = []
        head = self.module.get_output_embeddings()
        with contextlib.ExitStack() as changes:
            if head:
                hook = head.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0]))
                changes.enter_context(hook)
            if len(tokens) in self._sliced_rows:
                changes.enter_context(few_rows.FewRows())
            if self.long and self.original_context:
                changes.enter_context(long_rope.long_factors(self.module, self.original_context))
            result = self.module(input_ids=self._tensor(tokens)[None], **options)
        rows = slice(len(outputs)) if "logits_to_keep" in options else wanted[: len(outputs)]
        return Output(
            result.logits[0][rows].float(),
            read[-1][rows] if read else None,
            torch.stack([result.hidden_states[n][0] for n in kept], dim=1) if kept else None,
            result.get(self._cache_name),
        )

    def _tensor(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(list(numbers), dtype=torch.long, device=self.device)
