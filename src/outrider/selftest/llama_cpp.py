"""The llama.cpp backend, on whichever device it finds: its tokens, and the cost of a pass."""

import dataclasses
import statistics
import time
from pathlib import Path

from outrider.convert.random_model import LLAMA_8B, random_model
from outrider.engine.answer.results import Result
from outrider.engine.engine import Engine
from outrider.errors import size_text
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf.llama_library import free_memory, gpus, library
from outrider.models.model import Model
from outrider.runners import machine
from outrider.runners.loading import Loader
from outrider.runners.protocol import ModelRunner, ModelState
from outrider.runners.runtime import Runtime
from outrider.selftest.guessing import PROMPTS, SAMPLINGS, KnownAnswers, check_same
from outrider.selftest.report import Report
from outrider.speculation.runner import Feed
from outrider.tokens import shared_length

_NEAR_TIE = 0.1  # between two tokens' log-probabilities
_ROWS, _ROUNDS, _CONTEXT = (1, 2, 4, 8, 16), 7, 32
_LAYER_BYTES, _MOST_LAYERS = 135e6, 8


def describe(report: Report) -> None:
    devices = [f"{gpu.name} ({size_text(free_memory(gpu))} free)" for gpu in gpus()]
    report.show(f"- llama-cpp-python {library().__version__}, on {', '.join(devices) or 'the CPU'}")


def check_tokens(report: Report, models: dict[str, Model]) -> None:
    """Its kernels round by the size of the batch, so two answers may part at a near tie."""
    sampling = dataclasses.replace(SAMPLINGS[0], repetition_penalty=None)
    for name, model in models.items():
        with Engine(model, backend="llama.cpp", drafters="none") as engine:
            plain = [engine.generate(prompt, sampling) for prompt in PROMPTS]
        drafter = KnownAnswers(result.tokens for result in plain)
        with Engine(model, backend="llama.cpp", drafters=drafter, draft_tokens=9) as engine:
            guessed = engine.generate_many(PROMPTS, sampling)
        same = all(map(_same_but_for_a_tie, plain, guessed))
        check_same(report, f"{name}: the same tokens, up to any near tie", same, engine)


def _same_but_for_a_tie(plain: Result, guessed: Result) -> bool:
    if (place := shared_length(plain.tokens, guessed.tokens)) == len(plain.tokens):
        return True
    best, second = (plain.logprobs or [])[place].top
    return best.logprob - second.logprob < _NEAR_TIE


def time_passes(report: Report, folder: Path) -> None:
    layers = max(1, min(_MOST_LAYERS, int(machine.usable_memory() / 4 / _LAYER_BYTES)))
    shape = LLAMA_8B | {"num_hidden_layers": layers, "vocab_size": 4096}
    model = dataclasses.replace(random_model(folder / "large", shape), backend="llama.cpp")
    runner = Loader(Runtime(), offline=True).runner(model, Checkpoint.find(model, offline=True))
    state = runner.open([])
    _pass_seconds(runner, state, _CONTEXT, keep=True)
    rounds = [[_pass_seconds(runner, state, rows) for rows in _ROWS] for _ in range(_ROUNDS)]
    report.show(
        f"Layers of Llama-3.1-8B at Q4_K_M: {runner.setting}. A pass is given in milliseconds, as "
        f"the median of {_ROUNDS} rounds. The less it grows, the more guessing gains.\n"
    )
    times = [f"{1000 * statistics.median(each):.1f}" for each in zip(*rounds, strict=True)]
    report.table([[f"{rows} row{'s' * (rows > 1)}" for rows in _ROWS], times])


def _pass_seconds(runner: ModelRunner, state: ModelState, rows: int, keep: bool = False) -> float:
    state.reserve(rows)
    start = time.perf_counter()
    runner.forward([Feed.chain(state, range(rows), outputs=rows)])
    state.commit(range(rows * keep))
    return time.perf_counter() - start
