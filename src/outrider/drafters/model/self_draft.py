"""`self`: the target drafts for itself with some of its layers, in its own pages."""

import logging
import math
from collections.abc import Sequence

from outrider import stored
from outrider.drafters.protocol import Drafter, RunningTarget, Target
from outrider.drafters.top_k import top_guesses
from outrider.errors import OutriderError, real_number, whole_number
from outrider.runners.abilities import Line, RunsSomeLayers
from outrider.sampling.logits import ArrayRow, FloatArray
from outrider.speculation.drafter import Ask, Guess

log = logging.getLogger("outrider.progress")

# The text on which the layers to skip are searched.
_SAMPLE = (
    "A river begins as rain that falls on high ground. The water runs downhill, and small streams "
    "join to form larger ones until they reach the sea.\n\nTo add up a list in Python:\n\n"
    "def total(numbers):\n    result = 0\n    for number in numbers:\n        result += number\n"
    "    return result\n\nFor the numbers 2, 3 and 4, the function returns 9."
)


class SelfDraft(Drafter):
    """Skips layers or, if `exits` are given, leaves early.

    Args:
        skip: The layers to leave out, from 0. By default a short search finds and stores them.
        exits: Try the output head after this many layers, and after each further count. Checking a
            guess then goes on from the layers that were run for it.
        confidence: The probability of the top token at which an exit is taken.
    """

    name = "self"

    def __init__(
        self,
        *,
        skip: Sequence[int] | None = None,
        exits: Sequence[int] | None = None,
        confidence: float = 0.6,
    ) -> None:
        if skip is not None and exits is not None:
            raise OutriderError("self either skips layers or exits early. Give skip or exits.")
        self.skip, self.exits = _layers("skip", skip, 0), _layers("exits", exits, 1)
        self.confidence = real_number("self's confidence", confidence, 0, 1)
        self.name = str(self)

    def load(self, target: Target) -> None:
        self.prefetch_weights(target)
        self._passes = self._model.partial_passes()

    def prefetch_weights(self, target: Target) -> None:
        """The search for layers takes seconds. Its result is stored, so a second call is quick."""
        host = target.host_for(self)
        if not isinstance(host.runner, RunsSomeLayers):
            raise OutriderError(
                "self needs the native backend. Load the model with backend=native."
            )
        self._model, self._state_of = host.runner, host.state_of
        last = self._model.layers - 1
        for layer in self.exits or ():
            whole_number(f"An exit layer of {target.name}", layer, 1, last)
        for layer in self.skip or ():
            whole_number(f"A layer of {target.name} to skip", layer, 0, last)
        if not self.exits:
            self.skipped = self.skip or _layers_to_skip(self._model, target, host)

    def guess_many(self, asks: Sequence[Ask]) -> list[list[Guess]]:
        if not self.exits:
            rows = self._logits(asks, self._model.layers, self.skipped)
            return [top_guesses(rows[ask], ask, None) for ask in asks]
        found: dict[Ask, list[Guess]] = {}
        for layers in self.exits:
            for ask, row in self._logits([a for a in asks if a not in found], layers).items():
                if row is not None and _top_probability(row) >= self.confidence:
                    found[ask] = top_guesses(row, ask, None, f"layer {layers}")
        return [found.get(ask, []) for ask in asks]

    def _logits(
        self, asks: Sequence[Ask], layers: int, skipped: tuple[int, ...] = ()
    ) -> dict[Ask, FloatArray | None]:
        lines = [Line(self._state_of(text), [text.tokens[-1], *path]) for text, path in asks]
        return dict(zip(asks, self._passes.logits(lines, layers, skipped), strict=True))


def _top_probability(logits: FloatArray) -> float:
    row = ArrayRow(logits)
    return math.exp(row.best(1)[0][1] - row.log_total())


def _layers_to_skip(model: RunsSomeLayers, target: Target, host: RunningTarget) -> tuple[int, ...]:
    """The search is made once for a model's weights, and its result is stored."""
    path = stored.SKIPPED_LAYERS.path(host.cache, f"{host.checkpoint.label}-{model.format}.json")
    weights = host.checkpoint.version()

    def parse(record: stored.Record) -> tuple[int, ...] | None:
        fits = record["weights"] == weights and set(record["skip"]) < set(range(model.layers))
        return tuple(map(int, record["skip"])) if fits else None

    if (skip := stored.SKIPPED_LAYERS.read(path, parse)) is not None:
        return skip
    if model.layers < 2:
        raise OutriderError(f"{target.name} has one layer, so self can skip none.")
    log.info("Searching for the layers of %s to skip, once.", target.name)
    tokens = target.known_tokenizer.encode(_SAMPLE, opening=True)[: min(96, model.max_context)]
    skip = model.layers_to_skip([token for token in tokens if token < model.vocab_size])
    stored.SKIPPED_LAYERS.write(path, {"weights": weights, "skip": skip})
    return skip


def _layers(name: str, layers: Sequence[int] | None, low: int) -> tuple[int, ...] | None:
    if layers is None:
        return None
    if not isinstance(layers, Sequence) or not layers:
        raise OutriderError(f"self's {name} must be a list of layers, not {layers!r}.")
    return tuple(sorted({whole_number(f"A layer in self's {name}", n, low) for n in layers}))
