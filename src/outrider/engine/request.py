"""One request while it runs: its tokens, its text, its limits and its metrics."""

from collections import Counter
from collections.abc import Collection

from outrider.backends.protocol import State
from outrider.decoding.drafter import Text
from outrider.decoding.metrics import Metrics
from outrider.decoding.sampler import FloatArray, Logprob, Sampler, logprob_of
from outrider.decoding.sampling import Sampling
from outrider.decoding.stops import TextStream
from outrider.decoding.tree import Node, Tree, walk
from outrider.drafters.protocol import Drafter
from outrider.engine.mailbox import Mailbox
from outrider.engine.results import Chunk, FinishReason, Piece, Result
from outrider.models.tokenizer import Tokenizer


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
        self._options = options
        self._limit = limit
        self._end_tokens = end_tokens
        self._tokenizer = tokenizer
        self._sampler = Sampler(options, text.seed, text.tokens, end_tokens)
        self._stream = TextStream(options.stop or (), is_answer and tokenizer.pads_first_word)
        self._pieces: list[Piece] = []
        self._sent = 0
        self._priced = 0  # decoded tokens that `plain_seconds` covers
        self._accepted_by: Counter[str] = Counter()
        self._last_time = now

    @property
    def written(self) -> int:
        return len(self._pieces)

    @property
    def room(self) -> int:
        return self._limit - self.written

    def advance(self, tree: Tree, logits: FloatArray) -> list[tuple[Node, int]]:
        """Commit the target's tokens along the tree, and return each with the node before it."""
        if self.written:
            self.metrics.steps += 1
            self.metrics.drafted += len(tree.rows) - 1
        path = []
        for node, token in walk(tree, lambda node: self._sampler.pick(logits[node.row])):
            path.append((node, token))
            guess = node.children.get(token)
            drafter = guess.drafter if guess and guess.row is not None else None
            wanted = self._options.logprobs
            logprob = None if wanted is None else logprob_of(logits[node.row], token, wanted)
            self._append(token, drafter, logprob)
            if self.finish_reason:
                break
        return path

    def _append(self, token: int, drafter: str | None, logprob: Logprob | None) -> None:
        self.text.tokens.append(token)
        ended, text = token in self._end_tokens, ""
        if not ended:
            may_stop = self.written + 1 >= (self._options.min_tokens or 0)
            text = self._stream.add(self._tokenizer.bytes_of(token), may_stop)
        if ended or self._stream.stopped:
            self.finish_reason = "stop"
        elif self.room == 1:
            self.finish_reason = "length"
        if self.finish_reason:
            text += self._stream.flush()
        if drafter is not None:
            self._accepted_by[drafter] += 1
        self._pieces.append(Piece(token, text, drafter, logprob))

    def take_chunk(self, now: float, plain_step_seconds: float) -> Chunk:
        """Close the books on a step, and return what it added."""
        metrics, new = self.metrics, self._pieces[self._sent :]
        if self._sent:
            metrics.decode_seconds += now - self._last_time
            metrics.decoded_tokens += len(new)
            if plain_step_seconds:  # the steps before one was timed are taken to be alike
                metrics.plain_seconds += plain_step_seconds * (
                    metrics.decoded_tokens - self._priced
                )
                self._priced = metrics.decoded_tokens
        else:
            metrics.seconds_to_first_token = now - self._last_time
        metrics.output_tokens = self._sent = self.written
        metrics.accepted = self._accepted_by.total()
        metrics.accepted_by_drafter = dict(self._accepted_by)
        self._last_time = now
        return Chunk(new, self.finish_reason)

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
