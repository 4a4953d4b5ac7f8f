"""A sequence whose prompt the target reads, through the prefix cache."""

import logging

from outrider.cache.ends import ANYWHERE
from outrider.drafters.protocol import Drafter
from outrider.engine.active_drafters import release_text
from outrider.engine.answer.mailbox import Mailbox
from outrider.engine.scheduling.images import PromptImages
from outrider.errors import first_line
from outrider.runners.protocol import ModelRunner, ModelState
from outrider.speculation.drafter import Text
from outrider.speculation.sequence import Sequence

log = logging.getLogger("outrider")


class PromptedSequence(Sequence):
    def __init__(self, text: Text, drafters: list[Drafter], now: float) -> None:
        super().__init__(text, drafters, now)
        self.all_drafters = drafters  # with those that have failed, which may still hold memory
        self.salt = text.salt  # of its prefixes; drafters may get another
        self.ends = ANYWHERE  # where it may take up a cached prefix
        self.likely_branches: list[int] = []  # where later prompts may part from this one
        self.resume_points: set[int] = set()  # where its prefill pauses and is shared
        self.state: ModelState | None = None  # None while it waits
        self.images = PromptImages(text.tokens)
        self.mailbox = Mailbox(self.metrics)

    @property
    def read(self) -> int:
        """Count the tokens that the target has read."""
        return len(self.state.tokens) if self.state else 0

    def open(self, target: ModelRunner, tokens: list[int], reusable: int) -> None:
        """Begin with as many of these tokens as are cached, up to `reusable`."""
        self.state = target.open(tokens, self.salt, reusable, self.ends)
        self.resume_points = self.state.resume_points(len(tokens), self.likely_branches)

    def release(self, share: bool = True) -> None:
        """Free its memory. With `share`, later sequences may reuse what it has read."""
        state, self.state = self.state, None
        release_text(self.all_drafters, self.text)
        try:
            if state:
                state.close(share)
        except Exception as error:  # the answer does not depend on what is kept of it
            log.warning("A sequence could not be cached: %s.", first_line(error))
