"""Counting one step into a request's metrics."""

from collections.abc import Iterator

from outrider.speculation.batch import Batch, Path, Plan
from outrider.speculation.metrics import DrafterMetrics, Metrics, SourceMetrics
from outrider.speculation.tree import Node
from outrider.speculation.undo import UndoCost


def count_step(plan: Plan, path: Path) -> None:
    metrics, tree, accepted = plan.sequence.metrics, plan.tree, path.nodes[1:]
    metrics.output_tokens += path.written
    if not path.written or (plan.is_first and plan.tree_rows == 1):
        return  # that was prefill
    metrics.decoded_tokens += path.written
    metrics.steps += 1
    metrics.drafted += len(tree.rows) - 1
    metrics.accepted += len(accepted)
    # `Tree.select` gives the likeliest chain the rows 1, 2, 3 and so on. So a node is on that chain
    # if its row is its depth.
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


def count_times(batch: Batch, paths: list[Path], plain_step_seconds: float) -> None:
    for plan, path in zip(batch.plans, paths, strict=True):
        if not path.written:
            continue
        sequence, metrics = plan.sequence, plan.sequence.metrics
        elapsed, sequence.last_time = batch.ended - sequence.last_time, batch.ended
        if plan.is_first:
            metrics.seconds_to_first_token += elapsed
            continue
        metrics.decode_seconds += elapsed
        metrics.drafting_seconds += batch.drafted - batch.started
        metrics.checking_seconds += batch.ended - batch.drafted
        if plain_step_seconds:  # the steps before one was timed are taken to be alike
            tokens = metrics.decoded_tokens - sequence.compared_tokens
            metrics.plain_seconds += tokens * plain_step_seconds
            sequence.compared_tokens += tokens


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
