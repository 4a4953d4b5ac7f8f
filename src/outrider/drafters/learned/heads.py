"""What learned drafters share: weights that were trained for one target, and must fit it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from outrider import _core
from outrider.architectures.drafters.protocol import FusingNetwork, MadeFor
from outrider.architectures.weight import Weight
from outrider.drafters.learned.trained import find_heads
from outrider.drafters.protocol import Drafter, Target
from outrider.errors import OutriderError, whole_number
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model, PathName
from outrider.models.weights.tensors import Shards
from outrider.runners.cpu.weight_cache import cached_weights
from outrider.runners.cpu.weights import MappedWeights
from outrider.sampling.logits import FloatArray

Embedding = Callable[[int], FloatArray]


class Heads(Drafter):
    """Args:
    source: A hub name or a folder.
    weights: "q8" or "q4".
    revision: A branch, tag or commit on the hub.
    """

    def __init__(
        self, source: PathName, *, weights: str = "q8", revision: str | None = None
    ) -> None:
        if weights not in ("q8", "q4"):
            raise OutriderError(f"{self.name}'s weights must be q8 or q4, not {weights!r}.")
        self.source = Model(source, revision=revision).name
        self.weights, self.revision = weights, revision
        self.name = str(self)
        self._fetched_for: Target | None = None
        self._loaded = False
        self._ids: NDArray[np.int32] | None = None  # if its head has a vocabulary of its own

    def prefetch_weights(self, target: Target) -> None:
        if self._loaded:
            raise OutriderError(f"This {self.name} serves another engine. Make a new one.")
        if self._fetched_for is not target:
            self._target, self._host = target, target.host_for(self)
            self._runner = self._host.states_for(self.name)
            self._fetch()
            self._fetched_for = target

    def load(self, target: Target) -> None:
        self.prefetch_weights(target)
        self._build()
        self._loaded = True

    def _fetch(self) -> None:
        """Check the config against the target. Only then download and convert the weights."""
        raise NotImplementedError

    def _build(self) -> None:
        """Do what must be done on the engine's thread."""
        raise NotImplementedError

    def _checkpoint(self) -> Checkpoint:
        model = Model(self.source, revision=self.revision, cache_dir=self._host.cache)
        return find_heads(model, self._host.offline)

    def _shards(self, checkpoint: Checkpoint) -> Shards:
        if not isinstance(shards := checkpoint.tensors(), Shards):
            raise OutriderError(f"{self.source} is a GGUF file. Name the original checkpoint.")
        return shards

    def _converted(self, checkpoint: Checkpoint, wanted: Mapping[str, Weight]) -> MappedWeights:
        host = self._host
        return cached_weights(checkpoint, wanted, self.weights, host.cache, host.runtime)

    def _fetch_weights_of(self, network: FusingNetwork, checkpoint: Checkpoint) -> None:
        self._check_fits(network.made_for)
        self._check_layers(network.target_layers)
        shards = self._shards(checkpoint)
        self._wanted = network.find_weights(shards.has)
        self._ids = self._draft_vocabulary(shards, network.draft_vocab_size)
        self._weights = self._converted(checkpoint, self._wanted)

    def _own_or_targets(self) -> tuple[Embedding, _core.Matrix]:
        """Return a `FusingNetwork`'s embedding and output head. It may borrow either."""
        runner, weights, wanted = self._runner, self._weights, self._wanted
        embedding = weights.matrix("embedding").row if "embedding" in wanted else runner.embedding
        return embedding, weights.matrix("head") if "head" in wanted else runner.output_head()

    def _check_fits(self, made_for: MadeFor) -> None:
        runner = self._runner
        ours = MadeFor(runner.hidden_size, runner.vocab_size, runner.layers)
        words = ("hidden size", "vocabulary", "layer count")
        for what, needed, found in zip(words, made_for, ours, strict=True):
            if needed is not None and needed != found:
                raise OutriderError(
                    f"{self.source} was made for a {what} of {needed:,}, but {self._target.name} "
                    f"has {found:,}. Use a drafter that was trained for it."
                )

    def _check_layers(self, layers: Sequence[int]) -> None:
        for layer in layers:
            what = f"A layer of {self._target.name} that {self.source} reads"
            whole_number(what, layer, 0, self._runner.layers)

    def _draft_vocabulary(self, shards: Shards, size: int) -> NDArray[np.int32] | None:
        """Return the target's token for each row of the head, or None if those are the same."""
        if size == self._target.vocab_size and not shards.has("d2t"):
            return None
        return self._token_ids("d2t", np.arange(size) + shards.integers("d2t", size))

    def _token_ids(self, name: str, ids: NDArray[np.int64]) -> NDArray[np.int32]:
        if not 0 <= ids.min() <= ids.max() < self._target.vocab_size:
            raise OutriderError(
                f"{name} in {self.source} names tokens outside the vocabulary of "
                f"{self._target.name} ({self._target.vocab_size:,}). Use heads trained for it."
            )
        return ids.astype(np.int32)
