"""Accepting guesses: follow the tree for as long as it foresaw the target's own tokens."""

from outrider.errors import OutriderError
from outrider.speculation.batch import Path, Plan
from outrider.speculation.runner import Outputs


def accept(plan: Plan, outputs: Outputs) -> Path:
    """Add the target's tokens to the sequence: one for each accepted guess, and one more."""
    sequence, nodes, tokens = plan.sequence, [plan.tree.root], list[int]()
    while plan.decodes and len(tokens) < len(nodes) and not sequence.finished:
        output = outputs[nodes[-1].row]
        try:
            token = sequence.pick(output)  # never sees the guesses, so they cannot change the text
        except OutriderError as error:  # such as options that forbid every token
            sequence.error = error
            break
        guess = nodes[-1].children.get(token)
        # Another engine may stop sampling early, and then returns fewer rows.
        if guess and guess.row is not None and guess.row < len(outputs):
            nodes.append(guess)
            sequence.append(token, output, guess)
        else:
            sequence.append(token, output, None)
        tokens.append(token)
    return Path(nodes, tokens, len(tokens), outputs if sequence.has_logits else None)
