"""What the networks of learned drafters have in common."""

from collections.abc import Callable
from typing import NamedTuple

from outrider.models.config import Config

HasTensor = Callable[[str], bool]


class MadeFor(NamedTuple):
    """The target that a drafter's config describes. None stands for what it does not say."""

    hidden_size: int | None
    vocab_size: int | None
    layers: int | None = None

    @classmethod
    def of(cls, config: Config, hidden_size: str, vocab_size: str, layers: str = "") -> "MadeFor":
        """Read the keys of these names."""
        keys = (hidden_size, vocab_size, layers)
        return cls(*(config.count(key) if config.get(key) else None for key in keys))


class StepPorts(NamedTuple):
    """The buffers of a network that guesses one token after another."""

    joined: int  # filled with a token's embedding, and then the state before that token
    fed_back: int  # the state for the next step
    normed: int  # what the head reads


def flattened(config: Config) -> Config:
    """Put all settings at the top. `speculators` and DFlash keep some in sections."""
    values = dict(config.values)
    for section in ("transformer_layer_config", "dflash_config"):
        values |= {k: v for k, v in config.section(section).values.items() if v is not None}
    flat = Config(config.path, values)
    # As in `speculators`, which copies the RoPE of a target that has one for each type of layer.
    if sliding := flat.section("rope_parameters").section("sliding_attention").values:
        values["rope_parameters"] = sliding
    values["target_hidden_size"] = flat.get("target_hidden_size", flat.get("hidden_size"))
    return flat
