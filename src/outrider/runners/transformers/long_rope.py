"""LongRoPE, which turns every position more slowly once a text outgrows the original context.

`transformers` switches by the largest position in a pass, so one long sequence would change its
neighbours' logits. Here each sequence is either short or long, and a pass holds only one kind. A
sequence that outgrows the short kind is read again as a long one, as Phi-3's `generate` does.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def original_context(config: Any) -> int | None:
    """Return the longest text that takes the short factors, or None if there is no LongRoPE."""
    settings = getattr(config, "rope_parameters", None) or {}
    for each in (settings, *settings.values()):  # they may be keyed by the kind of layer
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    return None


@contextlib.contextmanager
def long_factors(model: torch.nn.Module, original: int) -> Iterator[None]:
    """Show the rotary embedding one more position, past the original context, and drop it again."""

    def extended(positions: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(positions, (0, 1), value=original)

    def add(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": extended(kwargs["position_ids"])}
        return (args[0], extended(args[1]), *args[2:]), kwargs

    def drop(_: object, __: object, output: Any) -> Any:
        return output[:, :-1] if torch.is_tensor(output) else tuple(t[:, :-1] for t in output)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if hasattr(module, "rope_type"):
                hooks.enter_context(module.register_forward_pre_hook(add, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(drop))
        yield
