"""What only some runners can do. A runner has an ability by having its methods."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from outrider import _core
from outrider.architectures.drafters.protocol import DraftPorts
from outrider.architectures.llama import Llama
from outrider.architectures.protocol import Weights
from outrider.architectures.weight import Weight
from outrider.cache.disk import PromptFiles
from outrider.cache.kinds import FullAttention
from outrider.models.checkpoint import Checkpoint
from outrider.runners.protocol import ModelRunner, ModelState
from outrider.sampling.logits import FloatArray, Row

Path = tuple[int, ...]  # guessed tokens after the committed ones


@runtime_checkable
class KeepsPromptsOnDisk(Protocol):
    def keep_prompts_in(self, files: PromptFiles, writes_all: bool) -> None:
        """Read prefixes from these files. Unless it `writes_all`, only `keep_on_disk` writes."""

    def keep_on_disk(self, tokens: Sequence[int], salt: Hashable, prompt_length: int) -> None:
        """Write the cache of these tokens, with which a prompt of that length began."""


@runtime_checkable
class ReadsImages(Protocol):
    """Its passes take `ImageToken`s."""

    pauses_in_grids: bool  # whether a prompt's chunk may end inside an image that has `columns`


@runtime_checkable
class HasHiddenStates(ModelRunner, Protocol):
    """Learned drafters need this. Its states then answer `hidden_states` and `final_state`."""

    hidden_size: int
    layers: int

    def keep_states(self, layers: Iterable[int]) -> None:
        """Keep these layers' inputs too, for every token of the sequences opened from now on."""

    def embedding(self, token: int) -> FloatArray: ...

    def output_head(self) -> _core.Matrix: ...


class Line(NamedTuple):
    """Tokens that follow a state's committed ones: a root, and guesses below it."""

    state: ModelState
    tokens: Sequence[int]


class SomeLayers(Protocol):
    def logits(
        self, lines: Sequence[Line], layers: int, skipped: tuple[int, ...] = ()
    ) -> Sequence[FloatArray | None]:
        """Run the first `layers` and the head, and return the logits after each line.

        A line for which memory is short gets None. What was run is kept until the next commit.
        """


@runtime_checkable
class RunsSomeLayers(HasHiddenStates, Protocol):
    """`self` needs this."""

    def partial_passes(self) -> SomeLayers: ...

    def layers_to_skip(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """Search for the layers that these tokens can best do without. Any thread may call it."""


@runtime_checkable
class SharesPages(Protocol):
    """Its keys and values are in our core's pages, where a drafter can attend to them."""

    @property
    def attention_kinds(self) -> Sequence[FullAttention]: ...


@runtime_checkable
class CopiesKeys(Protocol):
    """A state whose cache is not in our core's pages, but can be copied there."""

    def keys_and_values(self, layers: Sequence[int], start: int, stop: int) -> FloatArray:
        """Return a row for each committed token: by layer, its rotated keys and then its values."""


class LayersState(Protocol):
    """What a drafter's layers hold of a text. A row pairs a target's state with the next token."""

    @property
    def rows_read(self) -> int: ...

    def catch_up(self, target: ModelState, tokens: Sequence[int]) -> None:
        """Read all rows but the root's."""

    def logits(
        self, target: ModelState, tokens: Sequence[int], paths: Sequence[Path]
    ) -> Mapping[Path, Row]:
        """Return the logits after each path, as far as the target has kept the states for them."""


class DraftLayers(Protocol):
    def open(self) -> LayersState: ...


class DraftNetwork(NamedTuple):
    """The layers of `mtp` or `eagle`."""

    model: Llama
    layers: Sequence[int]  # those of `model` that are run
    target_layers: Sequence[int]  # whose inputs it reads
    wanted: Mapping[str, Weight]
    weights: Weights  # by the same names
    list_operations: Callable[[_core.Program, Weights], DraftPorts]


@runtime_checkable
class RunsDraftLayers(Protocol):
    def draft_layers(self, network: DraftNetwork) -> DraftLayers | None:
        """Run a drafter's layers beside the target's states. Return None if our core is faster."""


@runtime_checkable
class RunsOwnMtp(Protocol):
    def mtp_layer(self, files: Checkpoint | None) -> DraftLayers:
        """Run the MTP layer in these files, or with None the one in the model's own."""
