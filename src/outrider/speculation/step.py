"""The one step. Plain decoding, speculation, prefill and batches are all this function.

Plain decoding is a tree of one node. Prefill is a chain of prompt tokens in front of the root.
"""

from outrider.speculation.accept import accept
from outrider.speculation.batch import Batch, Path
from outrider.speculation.counting import count_step, count_times, count_undo
from outrider.speculation.planner.planner import Planner
from outrider.speculation.runner import Runner
from outrider.speculation.verify import show_logits, verify


def step(batch: Batch, planner: Planner, runner: Runner) -> None:
    draft(batch, planner)
    outputs = verify(batch, runner)
    paths = [accept(plan, rows) for plan, rows in zip(batch.plans, outputs, strict=True)]
    commit(batch, paths, planner)


def draft(batch: Batch, planner: Planner) -> None:
    """Grow each sequence's tree by the guesses that are worth their cost, which may be none."""
    batch.started = planner.clock()
    planner.draft(batch)
    for plan in batch.plans:
        if plan.tree_rows > 1 and not plan.state.reserve(plan.tree_rows):
            plan.tree.select(set())  # no memory for guesses
    batch.drafted = planner.clock()


def commit(batch: Batch, paths: list[Path], planner: Planner) -> None:
    """Keep the rows that came true, and let the planner and the drafters learn from them."""
    for plan, path in zip(batch.plans, paths, strict=True):
        if undo := plan.state.commit(plan.kept_rows(path)):
            batch.undo += undo
            count_undo(plan.sequence.metrics, undo)
        for node, token in zip(path.nodes, path.tokens, strict=False):
            planner.learn(plan.sequence, node, token)
        if path.tokens and path.logits is not None:
            show_logits(plan, path.logits)
            planner.extra_rows.show_logits(plan, path.logits)
        count_step(plan, path)
    batch.ended = planner.clock()
    planner.record(batch, sum(path.written for path in paths))
    count_times(batch, paths, planner.plain_seconds(batch))
