"""One request while it runs: its tokens, its text, its limits and its metrics."""

import sys
from typing import Any

from outrider.cache.instructions import Instructions
from outrider.chat.replies.parts import Part, calls_in, merged, text_of
from outrider.drafters.protocol import Drafter
from outrider.engine.answer.results import Checked, Chunk, FinishReason, Piece, Result
from outrider.engine.answer.text import AnswerText
from outrider.engine.request import Request, Scoring
from outrider.engine.scheduling.prompted import PromptedSequence
from outrider.sampling.sampler import Logprob, Sampler, logprob_of
from outrider.speculation.drafter import Text
from outrider.speculation.tree import Node, Tree


class RequestSequence(PromptedSequence):
    def __init__(
        self,
        request: Request,
        text: Text,
        drafters: list[Drafter],
        sampler: Sampler,
        answer: AnswerText,
        limit: int,
        now: float,
    ) -> None:
        """`limit` is the most tokens that it may write."""
        super().__init__(text, drafters, now)
        self.encoded = 0  # the tokens before the first image that is still being encoded
        self.most_rows = sys.maxsize  # of its prompt in one pass, where memory allows no more
        self.awaited: set[int] = set()  # lengths of its prompt that other requests wait for
        self.instructions: Instructions | None = None  # if the disk may keep its system prompt
        self.finish_reason: FinishReason | None = None
        self.ran_alone = True  # whether no other request has shared a pass with it
        self.request, self._sampler, self._answer, self._limit = request, sampler, answer, limit
        self._options = sampler.options  # the request's, with the model's defaults
        self._prompt_logprobs: list[Logprob] = []
        self._pieces: list[Piece] = []
        self._sent = self._sent_parts = 0
        self._accepted: list[Node] = []  # since the last chunk

    @property
    def room(self) -> int:
        return self._limit - len(self._pieces)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def parts(self) -> list[Part]:
        return self._answer.parts

    @property
    def unread(self) -> int:
        """Count the tokens that the target has to read before the root."""
        return len(self.text.tokens) - 1 - self.read

    @property
    def reusable(self) -> int:
        """Count the first tokens that may come from the prefix cache."""
        if self.scores_prompt:
            unscored = self.request.unscored_tokens if isinstance(self.request, Scoring) else 1
            return unscored + len(self._prompt_logprobs) - 1
        return len(self.text.tokens) - 1 if self.request.cache_prompt or self.written else 0

    @property
    def scores_prompt(self) -> bool:
        return self._options.prompt_logprobs is not None and not self.written

    def score(self, outputs: list[Any]) -> None:
        """Note the logprobs of prompt tokens. The logits at one token score the next."""
        done = self.reusable  # the position of the first logits that are still needed
        following = self.text.tokens[done + 1 :]
        self._prompt_logprobs += [
            logprob_of(output, token, self._options.prompt_logprobs or 0)
            for output, token in zip(outputs[done - self.read :], following, strict=False)
        ]

    def pick(self, output: Any) -> int:
        return self._sampler.pick(output)

    def append(self, token: int, output: Any, guess: Node | None) -> None:
        super().append(token, output, guess)
        self._accepted += [guess] if guess else []
        wanted = self._options.logprobs
        logprob = None if wanted is None else logprob_of(output, token, wanted)
        ended, text = token in self._sampler.end_tokens, ""
        if not ended:
            may_stop = self.written >= (self._options.min_tokens or 0)
            text = self._answer.add(token, may_stop)
        if ended or self._answer.stream.stopped:
            self.finish_reason = "stop"
        elif self.room == 1:
            self.finish_reason = "length"
        if self.finish_reason:
            text += self._answer.flush(is_cut_off=not ended)
        self._pieces.append(Piece(token, text, guess.drafter if guess else None, logprob))

    def take_chunk(self, tree: Tree) -> Chunk:
        """Return what the step with this tree has added."""
        guesses = [node for node in tree.rows if node.parent]
        verified = [
            Checked(
                node.token,
                ((node.parent and node.parent.row) or 0) - 1,
                node.drafter,
                node.chance,
                node in self._accepted,
            )
            for node in guesses
        ]
        chunk = Chunk(
            self._pieces[self._sent :],
            self.finish_reason,
            verified,
            merged(self._answer.parts[self._sent_parts :]),
            [number for number, node in enumerate(guesses) if self._is_from_memory(node)],
            () if self._sent else self._prompt_logprobs,
            () if self._options.logprobs is None else self._take_content_logprobs(),
        )
        self._sent, self._sent_parts = len(self._pieces), len(self._answer.parts)
        self._accepted = []
        return chunk

    def _take_content_logprobs(self) -> list[Logprob]:
        pieces = (self._pieces[number] for number in self._answer.take_content_tokens())
        return [piece.logprob for piece in pieces if piece.logprob]

    def _is_from_memory(self, node: Node) -> bool:
        voters = (drafter for drafter in self.all_drafters if drafter.name in node.sources)
        return any(drafter.is_from_memory(node.sources[drafter.name]) for drafter in voters)

    def result(self) -> Result:
        assert self.finish_reason is not None
        whole, parts = Chunk(self._pieces, self.finish_reason), self._answer.parts
        format = self._options.response_format
        return Result(
            whole.text,
            whole.tokens,
            self.finish_reason,
            self.text.seed,
            whole.logprobs,
            self.metrics,
            reasoning=text_of(parts, "reasoning"),
            content=text_of(parts, "content"),
            tool_calls=calls_in(parts),
            reasoning_tokens=self._answer.reasoning_tokens,
            stop_string=self._answer.stream.stop,
            prompt_logprobs=None
            if self._options.prompt_logprobs is None
            else self._prompt_logprobs,
            response_class=format if isinstance(format, type) else None,
        )
