"""Counting one step into a request's metrics."""

from collections.abc import Iterator, Sequence

from outrider.speculation.batch import Plan
from outrider.speculation.metrics import DrafterMetrics, Metrics, SourceMetrics
from outrider.speculation.tree import Node
from outrider.speculation.undo import UndoCost


def count_step(metrics: Metrics, plan: Plan, accepted: Sequence[Node]) -> None:
    tree = plan.tree
    metrics.steps += 1
    metrics.drafted += len(tree.rows) - 1
    metrics.extra_rows += plan.size - len(tree.rows)
    metrics.accepted += len(accepted)
    # The likeliest chain lies in the first rows, so a node on it has its depth for a row.
    metrics.accepted_on_chain += sum(node.row == len(node.path) for node in accepted)
    _count_depths(metrics.drafted_by_depth, max(len(node.path) for node in tree.rows))
    _count_depths(metrics.accepted_by_depth, len(accepted))
    for node in (tree.root, *tree.guesses):
        for drafter in node.asked:
            metrics.drafters.setdefault(drafter, DrafterMetrics()).asks += 1
            if (token := node.top_guess(drafter)) is not None:
                for counts in _counts(metrics, node.children[token], drafter):
                    counts.hits += 1
    for node in tree.rows[1:]:
        for drafter in node.votes:
            for counts in _counts(metrics, node, drafter):
                counts.drafted += 1
                counts.accepted += node in accepted
    credits = metrics.accepted_by_drafter
    for node in accepted:
        credits[node.drafter] = credits.get(node.drafter, 0) + 1


def count_undo(metrics: Metrics, cost: UndoCost) -> None:
    metrics.checkpoints += cost.checkpoints
    metrics.checkpoint_bytes += cost.bytes
    metrics.checkpoint_seconds += cost.seconds
    metrics.replayed_tokens += cost.replayed


def _counts(metrics: Metrics, node: Node, drafter: str) -> Iterator[SourceMetrics]:
    yield (whole := metrics.drafters[drafter])
    if source := node.sources.get(drafter):
        yield whole.sources.setdefault(source, SourceMetrics())


def _count_depths(counts: list[int], deepest: int) -> None:
    counts += [0] * (deepest - len(counts))
    for depth in range(deepest):
        counts[depth] += 1
