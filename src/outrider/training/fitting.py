"""The training loop. Its schedule follows the clock, and it goes on from where it was killed."""

import io
import logging
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from outrider.errors import OutriderError
from outrider.files.writing import write_whole
from outrider.training.corpus import Corpus
from outrider.training.student import Lesson, Student, Teacher, likeliest_tokens

log = logging.getLogger("outrider.progress")

_VERSION = 1
_MOST_EPOCHS = 8  # beyond that, heads only learn the answers by heart
_TOKENS_PER_STEP = 256
_THOROUGH = 4  # on a CPU, one lesson in this many trains the deeper guesses too
_WARM_UP = 0.03
_HELD_OUT, _MOST_HELD_OUT = 20, 48  # one example in 20, up to 48 of them
SAVE_EVERY = 60.0  # seconds


@dataclass
class _Progress:
    seconds: float = 0.0
    lessons: int = 0


class Fitting:
    def __init__(
        self,
        make: type[Student],
        teacher_for: Callable[[torch.Tensor], Teacher],
        vocab_size: int,
        corpus: Corpus,
        resume_file: Path,
    ) -> None:
        answers = {number: corpus[number].top for number in corpus.numbers}
        usable = [number for number, answer in answers.items() if len(answer) > 3]
        if len(usable) < 2:
            raise OutriderError(
                "There are too few answers to learn from. Give more prompts or time."
            )
        self._held_out = usable[::_HELD_OUT][:_MOST_HELD_OUT]
        self._taught = sorted(set(usable) - set(self._held_out))
        self._corpus, self._resume_file = corpus, resume_file
        teacher = teacher_for(likeliest_tokens((answers[n] for n in self._taught), vocab_size))
        self._device = teacher.head.device
        torch.manual_seed(0)
        self.student = make(teacher, [self._lesson(n) for n in self._taught[:32]]).to(self._device)
        matrices, vectors = (
            [p for p in self.student.parameters() if p.dim() == dimensions] for dimensions in (2, 1)
        )
        self._optimiser = torch.optim.AdamW(
            [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}],
            betas=(0.9, 0.98),
            fused=True,
        )
        self._progress = _Progress()
        self._resume()

    def run(self, seconds: float, show: Callable[[float], None]) -> None:
        progress, lessons = self._progress, self._lessons()
        started = time.monotonic() - progress.seconds
        saved, most = progress.seconds, _MOST_EPOCHS * len(self._taught)
        while (done := max(progress.seconds / seconds, progress.lessons / most)) < 1:
            pace = min((done + 1e-3) / _WARM_UP, (1 - done) / 0.7, 1)
            self._step(lessons, self.student.learning_rate * pace)
            progress.seconds = time.monotonic() - started
            show(done)
            if progress.seconds - saved >= SAVE_EVERY:
                saved = progress.seconds
                self._save()
                log.info(
                    "%.0f%% trained. Held-out accuracy: %.1f%%.", 100 * done, 100 * self.accuracy()
                )

    @torch.no_grad()
    def accuracy(self) -> float:
        """How often the first guess is the target's likeliest token, on unseen answers."""
        self.student.eval()
        right = [
            self.student.teacher.ids[self.student.first_logits(lesson).argmax(1)] == lesson.top[1:]
            for lesson in map(self._lesson, self._held_out)
        ]
        return float(torch.cat(right).float().mean())

    def _step(self, lessons: Iterator[Lesson], learning_rate: float) -> None:
        self.student.train()
        tokens = 0
        while tokens < _TOKENS_PER_STEP:
            lesson = next(lessons)
            thorough = self._device.type != "cpu" or self._progress.lessons % _THOROUGH == 0
            torch.autograd.backward(self.student.loss(lesson, thorough) / _TOKENS_PER_STEP)
            tokens += len(lesson.final)
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), 2.0)
        for group in self._optimiser.param_groups:
            group["lr"] = learning_rate
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _lessons(self) -> Iterator[Lesson]:
        while True:
            epoch, place = divmod(self._progress.lessons, len(self._taught))
            for number in random.Random(epoch).sample(self._taught, len(self._taught))[place:]:
                self._progress.lessons += 1
                yield self._lesson(number)

    def _lesson(self, number: int) -> Lesson:
        return Lesson.of(self._corpus[number], self._device)

    def _save(self) -> None:
        state = {
            "version": _VERSION,
            "taught": self._taught,
            "progress": asdict(self._progress),
            "student": self.student.state_dict(),
            "optimiser": self._optimiser.state_dict(),
        }
        torch.save(state, data := io.BytesIO())  # torch's own writer hides a full disk's error
        with write_whole(self._resume_file) as file:
            file.write(data.getbuffer())

    def _resume(self) -> None:
        try:
            state = torch.load(self._resume_file, map_location=self._device, weights_only=True)
            if (state["version"], state["taught"]) != (_VERSION, self._taught):
                return
        except Exception:  # there is none, or it is damaged: start over
            return
        self.student.load_state_dict(state["student"])
        self._optimiser.load_state_dict(state["optimiser"])
        self._progress = _Progress(**state["progress"])
        log.info("Going on after %.0f s of training.", self._progress.seconds)
