"""One request while it runs: its tokens, its text, its limits and its metrics."""

from collections.abc import Collection

from outrider.drafters.protocol import Drafter
from outrider.engine.mailbox import Mailbox
from outrider.engine.results import Checked, Chunk, FinishReason, Piece, Result
from outrider.models.tokenizer import Tokenizer
from outrider.runners.protocol import State
from outrider.sampling.logits import Logits
from outrider.sampling.options import Sampling
from outrider.sampling.sampler import Logprob, Sampler, logprob_of
from outrider.sampling.stops import TextStream
from outrider.speculation.batch import Plan
from outrider.speculation.counting import count_step
from outrider.speculation.drafter import Text
from outrider.speculation.metrics import Metrics
from outrider.speculation.tree import Node, walk


class Request:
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
    ) -> None:
        self.text = text
        self.drafters = drafters
        self.asking = list(drafters)  # less those that have failed
        self.state: State | None = None  # None while it waits for memory
        self.mailbox = Mailbox()
        self.metrics = Metrics(requests=1, prompt_tokens=text.prompt_length)
        self.finish_reason: FinishReason | None = None
        self.ran_alone = True  # whether no other request has shared a pass with it
        self._options = options
        self._limit = limit
        self._end_tokens = end_tokens
        self._tokenizer = tokenizer
        self._sampler = Sampler(options, text.seed, text.tokens, end_tokens, text.grammar)
        self._stream = TextStream(options.stop or (), is_answer and tokenizer.pads_first_word)
        self._pieces: list[Piece] = []
        self._sent = 0
        self._priced = 0  # decoded tokens that `plain_seconds` covers
        self._tree: list[Checked] = []
        self._last_time = now

    @property
    def written(self) -> int:
        return len(self._pieces)

    @property
    def room(self) -> int:
        return self._limit - self.written

    def advance(self, plan: Plan, logits: Logits) -> list[tuple[Node, int]]:
        """Commit the target's tokens along the tree, and return each with the node before it."""
        decoding, wanted = bool(self.written), self._options.logprobs
        path, accepted = [], []
        for node, token in walk(plan.tree, lambda node: self._sampler.pick(logits[node.row or 0])):
            path.append((node, token))
            drafter = None
            if (guess := node.children.get(token)) and guess.row is not None:
                accepted.append(guess)
                drafter = guess.drafter
            logprob = None if wanted is None else logprob_of(logits[node.row or 0], token, wanted)
            self._append(token, drafter, logprob)
            if self.finish_reason:
                break
        if decoding:
            count_step(self.metrics, plan, accepted)
        self._tree = [
            Checked(
                node.token, (node.parent.row or 0) - 1, node.drafter, node.chance, node in accepted
            )
            for node in plan.tree.rows
            if node.parent
        ]
        return path

    def _append(self, token: int, drafter: str | None, logprob: Logprob | None) -> None:
        self.text.tokens.append(token)
        ended, text = token in self._end_tokens, ""
        if not ended:
            may_stop = self.written + 1 >= (self._options.min_tokens or 0)
            text = self._add_text(token, may_stop)
        if ended or self._stream.stopped:
            self.finish_reason = "stop"
        elif self.room == 1:
            self.finish_reason = "length"
        if self.finish_reason:
            text += self._stream.flush()
        self._pieces.append(Piece(token, text, drafter, logprob))

    def _add_text(self, token: int, may_stop: bool) -> str:
        if not self._tokenizer.is_special(token):
            return self._stream.add(self._tokenizer.bytes_of(token), may_stop)
        spelling = self._tokenizer.spelling(token)
        if spelling in (self._options.keep_special or ()):
            return self._stream.add(spelling.encode(), may_stop)
        return self._stream.add(b"", may_stop, special=spelling)

    def take_chunk(
        self, started: float, drafted: float, now: float, plain_step_seconds: float
    ) -> Chunk:
        """Close the books on a step, and return what it added."""
        metrics, new = self.metrics, self._pieces[self._sent :]
        if self._sent:
            metrics.decode_seconds += now - self._last_time
            metrics.drafting_seconds += drafted - started
            metrics.checking_seconds += now - drafted
            metrics.decoded_tokens += len(new)
            if plain_step_seconds:  # the steps before one was timed are taken to be alike
                metrics.plain_seconds += plain_step_seconds * (
                    metrics.decoded_tokens - self._priced
                )
                self._priced = metrics.decoded_tokens
        else:
            metrics.seconds_to_first_token = now - self._last_time
        metrics.output_tokens = self._sent = self.written
        self._last_time = now
        return Chunk(new, self.finish_reason, self._tree)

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
