"""One request while it runs: its tokens, its text, its limits and its metrics."""

from collections.abc import Collection
from typing import Any

from outrider import _core
from outrider.drafters.protocol import Drafter
from outrider.engine.mailbox import Mailbox
from outrider.engine.results import Checked, Chunk, FinishReason, Piece, Result
from outrider.models.tokenizer import Tokenizer
from outrider.runners.protocol import ModelState
from outrider.sampling.options import Sampling
from outrider.sampling.sampler import Sampler, logprob_of
from outrider.sampling.stops import TextStream
from outrider.speculation.drafter import Text
from outrider.speculation.sequence import Sequence
from outrider.speculation.tree import Node, Tree


class Request(Sequence):
    def __init__(
        self,
        text: Text,
        options: Sampling,
        *,
        limit: int,
        end_tokens: Collection[int],
        drafters: list[Drafter],
        tokenizer: Tokenizer,
        is_answer: bool,
        now: float,
        pool: _core.Pool | None = None,
    ) -> None:
        super().__init__(text, drafters, now)
        self.all_drafters = drafters  # with those that have failed, which may still hold memory
        self.likely_branches: list[int] = []  # where later prompts may part from this one
        self.resume_points: set[int] = set()  # where its prefill pauses and is shared
        self.awaited: set[int] = set()  # lengths of its prompt that other requests wait for
        self.state: ModelState | None = None  # None while it waits for memory
        self.mailbox = Mailbox()
        self.finish_reason: FinishReason | None = None
        self.ran_alone = True  # whether no other request has shared a pass with it
        self._options = options
        self._limit = limit
        self._end_tokens = end_tokens
        self._tokenizer = tokenizer
        self._sampler = Sampler(options, text.seed, text.tokens, end_tokens, text.grammar, pool)
        self._stream = TextStream(options.stop or (), is_answer and tokenizer.pads_first_word)
        self._pieces: list[Piece] = []
        self._sent = 0
        self._accepted: list[Node] = []  # since the last chunk

    @property
    def room(self) -> int:
        return self._limit - len(self._pieces)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def read(self) -> int:
        """Count the tokens that the target has read."""
        return len(self.state.tokens) if self.state else 0

    @property
    def unread(self) -> int:
        """Count the tokens that the target has to read before the root."""
        return len(self.text.tokens) - 1 - self.read

    def pick(self, output: Any) -> int:
        return self._sampler.pick(output)

    def append(self, token: int, output: Any, guess: Node | None) -> None:
        super().append(token, output, guess)
        self._accepted += [guess] if guess else []
        wanted = self._options.logprobs
        logprob = None if wanted is None else logprob_of(output, token, wanted)
        ended, text = token in self._end_tokens, ""
        if not ended:
            may_stop = self.written >= (self._options.min_tokens or 0)
            text = self._add_text(token, may_stop)
        if ended or self._stream.stopped:
            self.finish_reason = "stop"
        elif self.room == 1:
            self.finish_reason = "length"
        if self.finish_reason:
            text += self._stream.flush()
        self._pieces.append(Piece(token, text, guess.drafter if guess else None, logprob))

    def _add_text(self, token: int, may_stop: bool) -> str:
        if not self._tokenizer.is_special(token):
            return self._stream.add(self._tokenizer.bytes_of(token), may_stop)
        spelling = self._tokenizer.spelling(token)
        if spelling in (self._options.keep_special or ()):
            return self._stream.add(spelling.encode(), may_stop)
        return self._stream.add(b"", may_stop, special=spelling)

    def take_chunk(self, tree: Tree) -> Chunk:
        """Return what the step with this tree has added."""
        verified = [
            Checked(
                node.token,
                (node.parent.row or 0) - 1,
                node.drafter,
                node.chance,
                node in self._accepted,
            )
            for node in tree.rows
            if node.parent
        ]
        new, self._sent, self._accepted = self._pieces[self._sent :], len(self._pieces), []
        return Chunk(new, self.finish_reason, verified)

    def result(self) -> Result:
        assert self.finish_reason is not None
        whole = Chunk(self._pieces, self.finish_reason)
        return Result(
            whole.text,
            whole.tokens,
            self.finish_reason,
            self.text.seed,
            whole.logprobs,
            self.metrics,
        )
