"""What the networks of learned drafters have in common."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from outrider.architectures.weight import Weight
from outrider.files.config import Config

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


class DraftPorts(NamedTuple):
    step: StepPorts  # of the last stage
    fusing: tuple[int, int] | None = None  # before and after a stage that fuses the target's states


class FusingNetwork(Protocol):
    """A network that fuses the states of several of the target's layers: EAGLE-3 or DFlash."""

    made_for: MadeFor
    hidden_size: int
    vocab_size: int
    draft_vocab_size: int
    target_hidden_size: int
    target_layers: list[int]  # whose inputs it reads

    def find_weights(self, has: HasTensor) -> dict[str, Weight]:
        """Return the weights. Which there are depends on the tensors that the checkpoint has."""


def own_embedding_and_head(network: FusingNetwork, has: HasTensor) -> dict[str, Weight]:
    """Return the drafter's embedding and head, unless it borrows them from the target."""
    hidden, weights = network.hidden_size, {}
    cannot_borrow = hidden != network.target_hidden_size
    if cannot_borrow or has("embed_tokens.weight"):
        weights["embedding"] = Weight({"embed_tokens": network.vocab_size}, hidden)
    if cannot_borrow or has("lm_head.weight") or network.draft_vocab_size != network.vocab_size:
        weights["head"] = Weight({"lm_head": network.draft_vocab_size}, hidden, sensitive=True)
    return weights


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
