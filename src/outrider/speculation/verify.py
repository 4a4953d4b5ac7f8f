"""Verifying guesses: one pass of the target over the trees of all sequences."""

from collections.abc import Sequence

from outrider.sampling.logits import Logits, as_row
from outrider.speculation.batch import Batch, Plan, dropped_if_it_fails
from outrider.speculation.drafter import ReviewsLogits, ability_of
from outrider.speculation.runner import Feed, Outputs, Runner


def verify(batch: Batch, runner: Runner) -> Sequence[Outputs]:
    """Return, for each plan, the target's output after the root and after each guess."""
    outputs = list(runner.forward([_feed(plan) for plan in batch.plans]))
    for number, plan in enumerate(batch.plans):
        if plan.sequence.scores_prompt:
            rows = [outputs[number][row] for row in range(len(plan.prefill) + plan.tree_rows)]
            plan.sequence.score(rows[: len(plan.prefill)])
            outputs[number] = rows[len(plan.prefill) :]
    return outputs


def _feed(plan: Plan) -> Feed:
    """Lay out a plan's rows: its part of the prompt, and then its tree."""
    tokens, parents = list(plan.prefill), list(range(-1, len(plan.prefill) - 1))
    root = len(tokens)
    for node in plan.tree.in_pass if plan.decodes else ():
        tokens.append(node.token)
        parents.append(root + (node.parent.row or 0) if node.parent else root - 1)
    outputs = len(tokens) - (0 if plan.sequence.scores_prompt else root)
    return Feed(plan.state, tokens, parents, outputs)


def show_logits(plan: Plan, logits: Logits) -> None:
    """Show the pass to the drafters that review logits."""
    for drafter in plan.sequence.drafters:
        if reviewer := ability_of(drafter, ReviewsLogits):
            rows = zip(plan.tree.rows, logits, strict=False)
            with dropped_if_it_fails(drafter, [plan]):
                reviewer.review(plan.text, [(node.token, as_row(row)) for node, row in rows])
