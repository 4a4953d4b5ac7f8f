"""One text that is being written, as a step sees it."""

import abc
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar

from outrider.errors import OutriderError
from outrider.speculation.drafter import Guesser, Text
from outrider.speculation.metrics import Metrics
from outrider.speculation.planner.calibration import Correction
from outrider.speculation.tree import Node


class Sequence(abc.ABC):
    has_logits: ClassVar[bool] = True  # False if its runner's outputs are sampled tokens

    def __init__(self, text: Text, drafters: Iterable[Guesser], now: float) -> None:
        self.text = text
        self.drafters = list(drafters)  # one that fails is taken off this list
        self.corrections: defaultdict[str, Correction] = defaultdict(Correction)  # by drafter
        self.metrics = Metrics(requests=1, prompt_tokens=text.prompt_length)
        self.error: OutriderError | None = None
        self.has_retried_drafter = False  # after one ran out of memory
        self.last_time = now  # of its arrival, and then of its latest tokens
        self.compared_tokens = 0  # the decoded tokens that `metrics.plain_seconds` covers

    @property
    def written(self) -> int:
        return len(self.text.tokens) - self.text.prompt_length

    @property
    def finished(self) -> bool:
        return False

    @property
    def scores_prompt(self) -> bool:
        """Whether it wants the logits after each token of its prompt."""
        return False

    def score(self, outputs: list[Any]) -> None:
        """Take the runner's outputs for the part of the prompt that is being read."""
        raise NotImplementedError

    @abc.abstractmethod
    def pick(self, output: Any) -> int:
        """Return the target's next token, given the runner's output for the last one."""

    def append(self, token: int, output: Any, guess: Node | None) -> None:
        """Add the token that was picked. `guess` is the node that foresaw it."""
        self.text.tokens.append(token)
