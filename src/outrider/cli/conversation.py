"""A chat's turns, kept in a context so that only the newest is read each time."""

import dataclasses

from outrider.chat.template import THINK, THOUGHT, Message
from outrider.engine.engine import Engine
from outrider.engine.stream import Stream
from outrider.sampling.options import Sampling
from outrider.tokens import shared_length

_ANSWER_ROOM = 512  # tokens kept free for an answer, in a context that is large enough


class Conversation:
    def __init__(self, engine: Engine, sampling: Sampling, system: str | None) -> None:
        self.turns: list[tuple[str, str]] = []  # (question, answer)
        self._engine = engine
        self._context = engine.context()
        # A template finds an earlier answer's thinking by its tags, so those must be in the text.
        kept = [*(sampling.keep_special or ()), THINK, THOUGHT]
        self._sampling = dataclasses.replace(sampling, keep_special=kept)
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []

    def ask(self, question: str, attempt: int = 0) -> tuple[Stream, int]:
        """Start an answer, and say how many of the oldest turns had to make way for it."""
        wanted = self._sampling.max_tokens or _ANSWER_ROOM
        longest = self._engine.max_context - min(wanted, self._engine.max_context // 4)
        dropped = 0
        tokens = self._encode(self.turns, question)
        while len(tokens) > longest and dropped < len(self.turns):
            dropped += 1
            tokens = self._encode(self.turns[dropped:], question)

        # A template may rewrite earlier turns, so go back to where the two readings part.
        kept = shared_length(self._context.tokens, tokens)
        self._context.rewind(kept)
        self._context.append(tokens[kept:])
        stream = self._context.stream(self._sampling_for(attempt))
        del self.turns[:dropped]
        return stream, dropped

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

    def _encode(self, turns: list[tuple[str, str]], question: str) -> list[int]:
        messages = list(self._system)
        for asked, answer in turns:
            messages += [
                {"role": "user", "content": asked},
                {"role": "assistant", "content": answer},
            ]
        return self._engine.encode([*messages, {"role": "user", "content": question}])
