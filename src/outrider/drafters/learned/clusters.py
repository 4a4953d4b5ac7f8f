"""The head of Gemma 4's small assistants: it scores clusters, then the best clusters' tokens."""

from outrider import _core
from outrider.drafters.learned.draft_head import DraftHead, Numbers, Scores
from outrider.runners.runtime import Runtime
from outrider.sampling.logits import FloatArray


class ClusteredHead(DraftHead):
    """`ordering` has the token of each row of `head`. The rows of a cluster lie together."""

    def __init__(
        self,
        head: _core.Matrix,
        centroids: _core.Matrix,
        ordering: Numbers,
        top: int,
        runtime: Runtime,
    ) -> None:
        self._centroids, self._top, self._multiply = centroids, top, runtime.multiply
        self._tokens = ordering.reshape(centroids.outputs, -1)  # (clusters, size)
        size = self._tokens.shape[1]
        self._clusters = [head.rows(first, first + size) for first in range(0, head.outputs, size)]

    def scores(self, salt: str | None, x: FloatArray) -> list[Scores]:
        scores = []
        for row, by_cluster in zip(x, self._multiply(x, self._centroids), strict=True):
            best = [cluster for cluster, _ in _core.rank(by_cluster, self._top)]
            logits = self._multiply(row[None], *(self._clusters[cluster] for cluster in best))
            scores.append(Scores(logits[0], self._tokens[best].ravel()))
        return scores
