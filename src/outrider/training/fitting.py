"""The training loop. Its schedule follows the clock, and it goes on from where it was killed."""

import io
import itertools
import logging
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from outrider import stored
from outrider.drafters.protocol import RunningTarget
from outrider.errors import OutriderError
from outrider.tokens import shared_length
from outrider.training.corpus import Corpus
from outrider.training.recorder import UNANSWERED
from outrider.training.student import Lesson, Student, Teacher

log = logging.getLogger("outrider.progress")

_MOST_EPOCHS = 8  # beyond that, heads only learn the answers by heart
_TOKENS_PER_STEP = 384
_FIRST_TOKENS = 64_000  # from which a student's first weights are computed
_REPORTS = 6  # of the held-out accuracy
_THOROUGH = 4  # on a CPU, one lesson in this many trains the deeper guesses too
_WARM_UP, _COOL_DOWN = 0.03, 0.7  # the shares of a run in which the learning rate rises and falls
_HELD_OUT, _MOST_HELD_OUT = 20, 32  # one example in 20, up to 32 of them
SAVE_EVERY = 60.0  # seconds


@dataclass
class _Progress:
    seconds: float = 0.0
    lessons: int = 0


class Fitting:
    def __init__(
        self,
        make: type[Student],
        host: RunningTarget,
        device: torch.device,
        corpus: Corpus,
        resume_file: Path,
    ) -> None:
        examples = {number: corpus.example(number) for number in corpus.numbers}
        usable = [n for n, example in examples.items() if (example.top != UNANSWERED).sum() > 3]
        if len(usable) < 2:
            raise OutriderError(
                "There are too few answers to learn from. Give more prompts or time."
            )
        self._held_out = usable[::_HELD_OUT][:_MOST_HELD_OUT]
        self._taught = sorted(set(usable) - set(self._held_out))
        self._corpus, self._resume_file, self._device = corpus, resume_file, device
        self._layers = make.layers(host.runner_with_states.layers)
        # All chats begin with the template's own words.
        beginnings = [examples[n].tokens.tolist() for n in usable]
        self._shared = shared_length(min(beginnings), max(beginnings))
        totals = itertools.accumulate(len(examples[n].top) for n in self._taught)
        first = self._taught[: 1 + sum(total < _FIRST_TOKENS for total in totals)]
        teacher = Teacher.of(host, (examples[n] for n in self._taught), device)
        torch.manual_seed(0)
        self.student = make(teacher, list(map(self._lesson, first))).to(device)
        groups = self.student.parameter_groups()
        self._rates = [group["lr"] for group in groups]
        self._optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
        self._progress = _Progress()
        self._resume()

    def run(self, seconds: float, show: Callable[[float], None]) -> None:
        progress, lessons = self._progress, self._lessons()
        started = time.monotonic() - progress.seconds
        saved, most = progress.seconds, _MOST_EPOCHS * len(self._taught)
        reported = -1
        while (done := max(progress.seconds / seconds, progress.lessons / most)) < 1:
            if int(done * _REPORTS) > reported:
                reported, accuracy = int(done * _REPORTS), 100 * self.accuracy()
                log.info(
                    "Trained for %.0f s. Held-out accuracy: %.1f%%.", progress.seconds, accuracy
                )
            self._step(lessons, pace=min((done + 1e-3) / _WARM_UP, (1 - done) / _COOL_DOWN, 1))
            progress.seconds = time.monotonic() - started
            show(done)
            if progress.seconds - saved >= SAVE_EVERY:
                saved = progress.seconds
                self._save()

    @torch.no_grad()
    def accuracy(self) -> float:
        """How often the first guess is the target's likeliest token, on unseen answers."""
        self.student.eval()
        right = [
            self.student.first_guesses(lesson) == lesson.top[lesson.first + 1 :][lesson.is_answer]
            for lesson in map(self._lesson, self._held_out)
        ]
        return float(torch.cat(right).float().mean())

    def _step(self, lessons: Iterator[Lesson], pace: float) -> None:
        """Take one step of the optimiser, at `pace` times the full learning rate."""
        self.student.train()
        tokens = 0
        while tokens < _TOKENS_PER_STEP:
            lesson = next(lessons)
            thorough = self._device.type != "cpu" or self._progress.lessons % _THOROUGH == 0
            torch.autograd.backward(self.student.loss(lesson, thorough) / _TOKENS_PER_STEP)
            tokens += len(lesson.tokens) - lesson.first
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), 2.0)
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * pace
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _lessons(self) -> Iterator[Lesson]:
        while True:
            epoch, place = divmod(self._progress.lessons, len(self._taught))
            for number in random.Random(epoch).sample(self._taught, len(self._taught))[place:]:
                self._progress.lessons += 1
                yield self._lesson(number)

    def _lesson(self, number: int) -> Lesson:
        return Lesson.of(self._corpus.example(number, self._layers), self._shared, self._device)

    def _save(self) -> None:
        state = {
            "version": stored.TRAINING.version,
            "taught": self._taught,
            "progress": asdict(self._progress),
            "student": self.student.state_dict(),
            "optimiser": self._optimiser.state_dict(),
        }
        torch.save(state, data := io.BytesIO())  # torch's own writer hides a full disk's error
        with stored.TRAINING.writing(self._resume_file) as file:
            file.write(data.getbuffer())

    def _resume(self) -> None:
        try:
            state = torch.load(self._resume_file, map_location=self._device, weights_only=True)
            if (state["version"], state["taught"]) != (stored.TRAINING.version, self._taught):
                return
        except Exception:  # there is none, or it is damaged: start over
            return
        self.student.load_state_dict(state["student"])
        self._optimiser.load_state_dict(state["optimiser"])
        self._progress = _Progress(**state["progress"])
        log.info("Going on after %.0f s of training.", self._progress.seconds)
