"""Which layers the target can best do without: a short search, whose result is stored.

Layers are ranked by how little they turn the residual (Men et al., arXiv 2403.03853). The first few
of that ranking are then left out on a sample, and judged by how often the top token stays.
"""

import logging

import numpy as np

from outrider import stored
from outrider.drafters.protocol import RunningTarget, Target
from outrider.errors import OutriderError
from outrider.runners.abilities import RunsSomeLayers
from outrider.runners.cpu.state import PagedState, Slot
from outrider.sampling.logits import FloatArray

log = logging.getLogger("outrider.progress")

_SHARES = (0.15, 0.25, 0.35, 0.5)  # of the layers, to try leaving out
_SWAPS = 3
_SAMPLE = (
    "A river begins as rain that falls on high ground. The water runs downhill, and small streams "
    "join to form larger ones until they reach the sea.\n\nTo add up a list in Python:\n\n"
    "def total(numbers):\n    result = 0\n    for number in numbers:\n        result += number\n"
    "    return result\n\nFor the numbers 2, 3 and 4, the function returns 9."
)


def layers_to_skip(model: RunsSomeLayers, target: Target, host: RunningTarget) -> tuple[int, ...]:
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
    skip = _search(model, [token for token in tokens if token < model.vocab_size])
    stored.SKIPPED_LAYERS.write(path, {"weights": weights, "skip": skip})
    return skip


def _search(model: RunsSomeLayers, tokens: list[int]) -> tuple[int, ...]:
    state, chain = model.open_apart(), list[Slot]()
    state.reserve(len(tokens))
    for token in tokens:
        chain.append(state.draft_slot(token, chain[-1] if chain else None))
    ranking = _least_influence_first(model, state, chain)
    truth = model.partial.exit_logits([(state, chain[1:])]).argmax(axis=1)

    def score(skip: tuple[int, ...]) -> float:
        """Tokens per unit of work with one guess a step, each drafted after the true text."""
        state.reserve(len(tokens))
        slots = [
            state.draft_slot(t, parent, skip) for t, parent in zip(tokens[1:], chain, strict=False)
        ]
        model.partial.advance([(state, slots)], model.layers, skip)
        agreement = (model.partial.exit_logits([(state, slots)]).argmax(axis=1) == truth).mean()
        state.drop_draft_slots(skip)  # on a recurrent model, each takes megabytes
        return float(1 + agreement) / (2 - len(skip) / model.layers)

    counts = {max(1, round(share * model.layers)) for share in _SHARES}
    scores = {skip: score(skip) for skip in (tuple(ranking[:count]) for count in sorted(counts))}
    best = max(scores, key=scores.__getitem__)
    for newcomer in ranking[len(best) :][:_SWAPS]:  # in place of the most doubtful layer
        rival = (newcomer, *best[:-1])
        scores[rival] = score(rival)
        best = max(best, rival, key=scores.__getitem__)
    return tuple(sorted(best))


def _least_influence_first(
    model: RunsSomeLayers, state: PagedState, chain: list[Slot]
) -> list[int]:
    directions: list[FloatArray] = []  # (tokens, hidden) before each layer, and after the last
    for layers in range(model.layers + 1):
        model.partial.advance([(state, chain)], layers)
        vectors = np.stack([np.asarray(slot.vector) for slot in chain])
        directions.append(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-20))
    return sorted(range(model.layers), key=lambda n: -(directions[n] * directions[n + 1]).sum())
