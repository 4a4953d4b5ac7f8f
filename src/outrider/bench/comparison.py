"""Timing several ways of decoding against each other, prompt by prompt."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

from outrider.engine.active_drafters import Drafters
from outrider.engine.engine import Engine
from outrider.errors import OutriderError
from outrider.sampling.options import Sampling


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    seconds_to_first_token: float | None  # None if the prompt was cached
    decode_seconds: float  # from the first token to the last
    steps: int | None = None
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Run:
    mode: str
    task: str
    prompt: int  # its place in the list
    answer: Answer


Mode = Callable[[list[int]], Answer]


def engine_mode(engine: Engine, drafters: Drafters, sampling: Sampling, cold: bool = True) -> Mode:
    """Make a mode whose drafters start from nothing on every prompt.

    If it is `cold`, the target reads the prompt anew too. Otherwise it may use the prefix cache.
    """

    def answer(prompt: list[int]) -> Answer:
        engine.forget(prefixes=cold)  # or the last mode's answer would be there to look up
        result = engine.generate(prompt, sampling, drafters=drafters)
        metrics = result.metrics
        return Answer(
            result.tokens,
            metrics.seconds_to_first_token if cold else None,
            metrics.decode_seconds,
            metrics.steps,
            metrics.drafted,
            metrics.accepted,
        )

    return answer


def interleave(
    modes: Mapping[str, Mode], prompts: Sequence[tuple[str, list[int]]]
) -> Iterator[Run]:
    """Give each (task, prompt) to every mode in turn, so that a noisy minute slows them all."""
    for number, (task, prompt) in enumerate(prompts):
        for name, mode in modes.items():
            yield Run(name, task, number, mode(prompt))


class Comparison:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        self.modes = list(dict.fromkeys(run.mode for run in runs))
        # A task has no decode speed if some mode never got past its first token.
        self.tasks = [
            task
            for task in dict.fromkeys(run.task for run in runs)
            if all(_decoded(self._answers(mode, task)) for mode in self.modes)
        ]
        if not self.tasks:
            raise OutriderError(
                "Every answer ended at its first token, so there is nothing to time."
            )

    def speed(self, mode: str, task: str | None = None) -> float:
        """Return decoded tokens per second: of one task, or the geometric mean over tasks."""
        if task is None:
            return statistics.geometric_mean(self.speed(mode, task) for task in self.tasks)
        answers = self._answers(mode, task)
        return _decoded(answers) / sum(answer.decode_seconds for answer in answers)

    def seconds_to_first_token(self, mode: str) -> float | None:
        times = [a.seconds_to_first_token for a in self._answers(mode) if a.seconds_to_first_token]
        return statistics.fmean(times) if times else None

    def whole_seconds(self, mode: str, reader: str | None = None) -> float:
        """Add up the requests. Where a prompt was cached, `reader`'s time to read it counts."""
        readers = self._answers(reader or self.modes[0])
        return sum(
            (answer.seconds_to_first_token or read.seconds_to_first_token or 0)
            + answer.decode_seconds
            for answer, read in zip(self._answers(mode), readers, strict=True)
        )

    def whole_speed(self, mode: str, reader: str | None = None) -> float:
        """Return tokens per second of whole requests, as engines' answers may differ in length."""
        tokens = sum(len(answer.tokens) for answer in self._answers(mode))
        return tokens / self.whole_seconds(mode, reader)

    def tokens_per_step(self, mode: str) -> float | None:
        answers = self._answers(mode)
        steps = sum(answer.steps or 0 for answer in answers)
        return _decoded(answers) / steps if steps else None

    def acceptance(self, mode: str) -> float | None:
        answers = self._answers(mode)
        drafted = sum(answer.drafted for answer in answers)
        return sum(answer.accepted for answer in answers) / drafted if drafted else None

    def same_tokens(self, mode: str, plain: str) -> tuple[int, int]:
        """Count the prompts on which two modes agree, and all the prompts."""
        pairs = list(zip(self._answers(mode), self._answers(plain), strict=True))
        return sum(ours.tokens == theirs.tokens for ours, theirs in pairs), len(pairs)

    def table(self, plain_of: Callable[[str], str]) -> list[list[str]]:
        """Return a header and a row for each mode. `plain_of` names the mode to compare it with."""
        figures = [
            "overall",
            "against plain",
            "tokens per step",
            "accepted",
            "first token, s",
            "whole time, s",
            "same tokens",
        ]
        rows = [["tokens per second", *self.tasks, *figures]]
        for mode in self.modes:
            plain, per_step = plain_of(mode), self.tokens_per_step(mode)
            first_token = self.seconds_to_first_token(mode)
            reader = plain if self.seconds_to_first_token(plain) else None
            rows.append(
                [
                    mode,
                    *(f"{self.speed(mode, task):.1f}" for task in [*self.tasks, None]),
                    f"{self.speed(mode) / self.speed(plain):.2f}x",
                    f"{per_step:.2f}" if per_step else "",
                    "" if (share := self.acceptance(mode)) is None else f"{share:.0%}",
                    f"{first_token:.2f}" if first_token else "",
                    f"{self.whole_seconds(mode, reader):.1f}",
                    "{} of {}".format(*self.same_tokens(mode, plain)),
                ]
            )
        return rows

    def as_dict(self) -> dict[str, object]:
        speeds = {
            mode: {
                "decode_tokens_per_second": self.speed(mode),
                "by_task": {task: self.speed(mode, task) for task in self.tasks},
            }
            for mode in self.modes
        }
        return {"version": 1, "modes": speeds, "runs": [asdict(run) for run in self.runs]}

    def _answers(self, mode: str, task: str | None = None) -> list[Answer]:
        return [run.answer for run in self.runs if run.mode == mode and task in (None, run.task)]


def _decoded(answers: Sequence[Answer]) -> int:
    return sum(len(answer.tokens) - 1 for answer in answers)
