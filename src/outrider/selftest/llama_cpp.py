"""The llama.cpp backend, on whichever device it finds: its tokens, and the cost of a pass."""

import dataclasses
import statistics
from pathlib import Path

from outrider.engine.answer.results import Result
from outrider.engine.engine import Engine
from outrider.errors import size_text
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf.llama_library import free_memory, gpus, library
from outrider.models.model import Model
from outrider.runners.loading import Loader
from outrider.runners.runtime import Runtime
from outrider.selftest.guessing import PROMPTS, SAMPLINGS, KnownAnswers, check_same
from outrider.selftest.passes import CONTEXT, ROUNDS, ROWS, large_model, pass_seconds, prefilled
from outrider.selftest.report import Report
from outrider.tokens import shared_length

_NEAR_TIE = 0.1  # between two tokens' log-probabilities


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
    model = dataclasses.replace(large_model(folder)[0], backend="llama.cpp")
    runner = Loader(Runtime(), offline=True).runner(model, Checkpoint.find(model, offline=True))
    state = prefilled(runner, CONTEXT)
    rounds = [[pass_seconds(runner, state, rows) for rows in ROWS] for _ in range(ROUNDS)]
    report.show(
        f"Layers of Llama-3.1-8B at Q4_K_M: {runner.setting}. A pass is given in milliseconds, as "
        f"the median of {ROUNDS} rounds. The less it grows, the more guessing gains.\n"
    )
    times = [f"{1000 * statistics.median(each):.1f}" for each in zip(*rounds, strict=True)]
    report.table([[f"{rows} row{'s' * (rows > 1)}" for rows in ROWS], times])
