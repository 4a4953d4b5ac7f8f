"""Finding out by trial how a model can take guesses back, since no list of names stays right.

Each way reads a few tokens at once with wrong ones among them, takes those back and reads on. Its
logits must be those of single steps, before the undo and after it.
"""

import logging

import torch
from torch import Tensor

from outrider.errors import OutriderError, explained, first_line
from outrider.runners.transformers.chains import ChainState, PlainState, SnapshotState
from outrider.runners.transformers.fixed_step import FixedStep
from outrider.runners.transformers.loading import memory_errors
from outrider.runners.transformers.network import Network
from outrider.runners.transformers.state import TorchState
from outrider.runners.transformers.trees import TreeState, obstacle_to_trees
from outrider.speculation.runner import Feed
from outrider.speculation.undo import Compatibility, Undo

log = logging.getLogger("outrider")

_TOLERANCE = {torch.float32: 2e-3, torch.float64: 2e-3, torch.float16: 0.02}
_ROUGH_TOLERANCE = 0.08  # for bfloat16 and below; relative to the spread of the logits
_WAYS: list[tuple[type[TorchState], Undo, str]] = [
    (TreeState, Undo.FULL, "a masked tree"),
    (ChainState, Undo.FULL, "cutting the cache back"),
    (SnapshotState, Undo.CHECKPOINT, "restoring a copy of the cache"),
]


def probe(
    network: Network, name: str, trees: bool = True
) -> tuple[type[TorchState], Compatibility]:
    prompt, truth, wrong = _trial_tokens(network)
    with explained(f"{name} does not run on text alone"), memory_errors(name):
        state = PlainState(network)
        _read(network, state, prompt, 1)
        expected = torch.cat([_read(network, state, [token], 1) for token in truth])

    failures: list[str] = []
    for kind, undo, way in _WAYS[0 if trees else 1 :]:
        fault = obstacle_to_trees(network.config) if kind is TreeState else None
        try:
            with memory_errors(name):
                fault = fault or _fault(
                    network, _trial(network, kind, prompt, truth, wrong), expected
                )
        except OutriderError:
            raise
        except Exception as error:  # a model can refuse a way in any manner
            fault = f"{type(error).__name__}: {first_line(error)[:80]}"
        if fault is None:
            reason = "; ".join([f"{way} gave the logits of single steps", *failures])
            return kind, Compatibility(undo, kind is TreeState, reason)
        failures.append(f"{way} failed ({fault})")
    return PlainState, Compatibility(Undo.NONE, False, "; ".join(failures))


def probe_fixed_step(network: Network) -> FixedStep | None:
    """Return a step of fixed shape, if it gives the logits of the model's own pass."""
    prompt, truth, wrong = _trial_tokens(network)
    try:
        states = [TreeState(network), TreeState(network)]
        for state in states:
            _read(network, state, prompt, 0)
        feeds = [Feed(s, [*truth[:2], *wrong], [-1, 0, 0, 2], 4) for s in states]
        step = FixedStep(network, states[0].stacked()[..., :1, :])
        step.check_that_it_never_waits()
        (expected,) = TreeState.forward(network, feeds[:1])
        if not (fault := _fault(network, step.forward(feeds[1]), expected)):
            return step
    except Exception as error:  # a model can refuse in any manner
        fault = f"{type(error).__name__}: {first_line(error)[:80]}"
    log.info("Each pass is launched from Python, as a step of fixed shape failed (%s).", fault)
    return None


def _trial_tokens(network: Network) -> tuple[list[int], list[int], list[int]]:
    """Return a prompt, the tokens that follow it, and two wrong guesses."""
    size = network.module.get_input_embeddings().weight.shape[0]
    tokens = [(size // 7 + 37 * n * n) % size for n in range(11)]
    return tokens[:5], tokens[5:9], tokens[9:]


def _trial(
    network: Network, kind: type[TorchState], prompt: list[int], truth: list[int], wrong: list[int]
) -> Tensor:
    state = kind(network)
    _read(network, state, prompt, 0)
    if kind is TreeState:  # the right guess is a second child, and another sequence comes first
        neighbour = Feed.chain(kind(network), wrong, 1)
        tree = Feed(state, [truth[0], *wrong, truth[1]], [-1, 0, 1, 0], 4)
        path, logits = [0, 3], kind.forward(network, [neighbour, tree])[1]
    else:
        path, logits = [0, 1], kind.forward(network, [Feed.chain(state, truth[:2] + wrong, 4)])[0]
    state.commit(path)
    return torch.cat([logits[path], *(_read(network, state, [token], 1) for token in truth[2:])])


def _fault(network: Network, found: Tensor, expected: Tensor) -> str | None:
    finite = expected.isfinite().all(dim=0)  # some models rule tokens out with -inf
    errors = (found - expected)[:, finite].std(dim=1) / expected[:, finite].std(dim=1)
    for rows, when in ((errors[:2], "in a pass of several tokens"), (errors[2:], "after the undo")):
        if not rows.mean() <= _TOLERANCE.get(network.dtype, _ROUGH_TOLERANCE):
            return f"logits were off by {rows.mean():.1%} {when}"
    return None


def _read(network: Network, state: TorchState, tokens: list[int], outputs: int) -> Tensor:
    (logits,) = state.forward(network, [Feed.chain(state, tokens, outputs)])
    state.commit(range(len(tokens)))
    return logits
