"""A chat's turns, of which the prefix cache leaves only the newest to be read."""

import dataclasses

from outrider.chat.replies.parts import text_of
from outrider.chat.template import THINK, THOUGHT, Message
from outrider.engine.engine import Engine
from outrider.engine.results import Chunk
from outrider.engine.stream import Stream
from outrider.sampling.options import Sampling

_ANSWER_ROOM = 512  # tokens kept free for an answer, in a context that is large enough


class Conversation:
    def __init__(self, engine: Engine, sampling: Sampling, system: str | None) -> None:
        self.turns: list[tuple[str, str]] = []  # (question, answer)
        self._engine = engine
        # A template finds an earlier answer's thinking by its tags, so those must be in the text.
        kept = [*(sampling.keep_special or ()), THINK, THOUGHT]
        self._sampling = dataclasses.replace(sampling, keep_special=kept)
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []

    def ask(self, question: str, attempt: int = 0) -> tuple[Stream, int]:
        """Start an answer, and say how many of the oldest turns had to make way for it."""
        wanted = self._sampling.max_tokens or _ANSWER_ROOM
        longest = self._engine.max_context - min(wanted, self._engine.max_context // 4)
        dropped = 0
        tokens = self._engine.encode(self._messages(self.turns, question))
        while len(tokens) > longest and dropped < len(self.turns):
            dropped += 1
            tokens = self._engine.encode(self._messages(self.turns[dropped:], question))

        messages = self._messages(self.turns[dropped:], question)
        stream = self._engine.stream(messages, self._sampling_for(attempt))
        del self.turns[:dropped]
        return stream, dropped

    def remembered(self, chunk: Chunk) -> str:
        """Return what later turns see. A template knows thinking only by its own marks."""
        is_own = self._engine.tokenizer.dialect.writes_think_tags
        return chunk.text if is_own else text_of(chunk.parts, "content")

    def _sampling_for(self, attempt: int) -> Sampling:
        """A retry is meant to differ, so it is sampled, with a seed of its own."""
        if not attempt:
            return self._sampling
        temperature, seed = self._sampling.temperature, self._sampling.seed
        return dataclasses.replace(
            self._sampling,
            temperature=0.7 if temperature is None else temperature,
            seed=None if seed is None else (seed + attempt) % 2**64,
        )

    def _messages(self, turns: list[tuple[str, str]], question: str) -> list[Message]:
        messages = list(self._system)
        for asked, answer in turns:
            messages += [
                {"role": "user", "content": asked},
                {"role": "assistant", "content": answer},
            ]
        return [*messages, {"role": "user", "content": question}]
