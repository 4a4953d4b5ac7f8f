"""Which layers a model can best do without, when it drafts for itself.

Layers are ranked by how little they turn the residual (Men et al., arXiv 2403.03853). The first few
of that ranking are then left out on a sample, and judged by how often the top token stays.
"""

from collections.abc import Sequence

import numpy as np

from outrider.runners.cpu.partial import PartialPasses
from outrider.runners.cpu.state import PagedState, Slot
from outrider.sampling.logits import FloatArray

_SHARES = (0.15, 0.25, 0.35, 0.5)  # of the layers, to try leaving out
_SWAPS = 3


def search(passes: PartialPasses, state: PagedState, tokens: Sequence[int]) -> tuple[int, ...]:
    """Judge on these tokens, which are read into an empty `state`."""
    layers = passes.programs.model.attention.layers
    state.reserve(len(tokens))
    chain = [state.add(token, parent) for parent, token in enumerate(tokens, -1)]
    ranking = _least_influence_first(passes, state, chain, layers)
    truth = passes.exit_logits([(state, chain[1:])]).argmax(axis=1)

    def score(skip: tuple[int, ...]) -> float:
        """Tokens per unit of work with one guess a step, each drafted after the true text."""
        state.reserve(len(tokens))
        work = [(state, [state.add(token, parent) for parent, token in enumerate(tokens[1:])])]
        passes.advance(work, layers, skip)
        agreement = (passes.exit_logits(work).argmax(axis=1) == truth).mean()
        state.drop_slots(len(chain))  # on a recurrent model, each takes megabytes
        return float(1 + agreement) / (2 - len(skip) / layers)

    counts = {max(1, round(share * layers)) for share in _SHARES}
    scores = {skip: score(skip) for skip in (tuple(ranking[:count]) for count in sorted(counts))}
    best = max(scores, key=scores.__getitem__)
    for newcomer in ranking[len(best) :][:_SWAPS]:  # in place of the most doubtful layer
        rival = (newcomer, *best[:-1])
        scores[rival] = score(rival)
        best = max(best, rival, key=scores.__getitem__)
    return tuple(sorted(best))


def _least_influence_first(
    passes: PartialPasses, state: PagedState, chain: list[Slot], layers: int
) -> list[int]:
    directions: list[FloatArray] = []  # (tokens, hidden) before each layer, and after the last
    for count in range(layers + 1):
        passes.advance([(state, chain)], count)
        vectors = np.stack([np.asarray(slot.vector) for slot in chain])
        directions.append(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-20))
    return sorted(range(layers), key=lambda n: -(directions[n] * directions[n + 1]).sum())
