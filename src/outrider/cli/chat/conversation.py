"""A chat's turns. Each question sends them all, and the prefix cache spares reading them again."""

import bisect
import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.chat.replies.parts import text_of
from outrider.chat.template import THINK, THOUGHT, Message, Variables
from outrider.cli.chat.dropped import DroppedImages
from outrider.engine.answer.prefill import Prefill
from outrider.engine.answer.results import Chunk
from outrider.engine.answer.stream import Stream
from outrider.engine.engine import Engine
from outrider.errors import PromptTooLong
from outrider.sampling.options import Sampling, drawn_seed

_ANSWER_ROOM = 512  # tokens kept free for an answer, in a context that is large enough


class Turn(NamedTuple):
    question: str
    answer: str


@dataclass
class Conversation:
    sampling: Sampling
    system: str | None = None
    think: bool | None = None  # if unset, the engine decides
    turns: list[Turn] = field(default_factory=list)
    _dropped: DroppedImages = field(default_factory=DroppedImages, compare=False, repr=False)

    def messages(self, stop: int | None = None) -> list[Message]:
        """Return the system message, and the turns up to `stop`."""
        messages: list[Message] = []
        if self.system:
            messages.append({"role": "system", "content": self.system})
        for question, answer in self.turns[:stop]:
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": answer})
        return messages

    def ask(
        self, engine: Engine, question: str, attempt: int = 0, before: int | None = None
    ) -> tuple[Stream, int]:
        """Start an answer, and say how many of the oldest turns had to be left out for it.

        With `before`, the question stands in the place of that turn.
        """
        prompt, start = self._prompt(engine, question, before)
        sampling = self._sampling_for(attempt)
        return engine.stream(prompt, sampling, chat_template_kwargs=self._variables), start

    def read_ahead(self, engine: Engine, draft: str) -> Prefill:
        """Have the engine read what it would be sent if this were the next question."""
        prompt, _ = self._prompt(engine, draft, None)
        return engine.prefill(prompt, chat_template_kwargs=self._variables)

    @property
    def _variables(self) -> Variables:
        return {} if self.think is None else {"enable_thinking": self.think}

    def _prompt(
        self, engine: Engine, question: str, before: int | None
    ) -> tuple[list[Message], int]:
        wanted = self.sampling.max_tokens or _ANSWER_ROOM
        longest = engine.max_context - min(wanted, engine.max_context // 4)
        variables = self._variables

        chat = [*self.messages(before), {"role": "user", "content": question}]
        if engine.sees_images:
            chat = self._dropped.added_to(chat)
        opening = bool(self.system)

        def prompt(start: int) -> list[Message]:
            return [*chat[:opening], *chat[opening + 2 * start :]]

        def fits(start: int) -> bool:
            try:
                tokens = engine.encode(prompt(start), check=True, chat_template_kwargs=variables)
            except PromptTooLong:
                return False
            return len(tokens) <= longest

        starts = range(len(self.turns[:before]))
        start = 0 if fits(0) else bisect.bisect_left(starts, True, key=fits)
        return prompt(start), start

    def _sampling_for(self, attempt: int) -> Sampling:
        # A template finds an earlier answer's thinking by its tags, so those must be in the text.
        kept = [*(self.sampling.keep_special or ()), THINK, THOUGHT]
        sampling = dataclasses.replace(self.sampling, keep_special=kept)
        if not attempt:
            return sampling
        # A retry is meant to differ, so it is sampled, with a seed of its own.
        return dataclasses.replace(
            sampling,
            temperature=0.7 if sampling.temperature is None else sampling.temperature,
            seed=drawn_seed() if sampling.seed is None else (sampling.seed + attempt) % 2**64,
        )


def remembered(engine: Engine, chunk: Chunk) -> str:
    """Return what later turns see: thinking stays only if the template can recognise its tags."""
    is_own = engine.tokenizer.dialect.writes_think_tags
    return chunk.text if is_own else text_of(chunk.parts, "content")
