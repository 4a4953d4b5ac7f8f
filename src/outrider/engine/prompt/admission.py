"""From a prompt and options to a request, refusing what is wrong before any work starts."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from outrider import _core
from outrider.chat.replies.tools import Tools
from outrider.chat.template import CONTINUE, Message, Variables
from outrider.chat.tokenizer import ChatTokenizer
from outrider.drafters.forced import Forced
from outrider.drafters.protocol import Drafter
from outrider.engine.prompt.encoder import Encoder, Prompt, is_chat
from outrider.engine.prompt.privacy import Client, RecentAnswers
from outrider.engine.prompt.reply_rules import ReplyRules, reply_rules
from outrider.engine.scheduling.sequence import Request
from outrider.errors import AnswerTooLong, OutriderError, PromptTooLong
from outrider.models.text.vocabulary import Vocabulary
from outrider.runners.protocol import ModelRunner
from outrider.sampling.options import Sampling, drawn_seed, with_defaults
from outrider.speculation.drafter import Text
from outrider.speculation.planner.costs import Clock
from outrider.tokens import shared_length

if TYPE_CHECKING:
    from outrider.sampling.grammar import Grammars


_USUAL_TOKEN = 8  # characters, at most


class Asked(NamedTuple):
    """The arguments of `Engine.generate`."""

    prompt: Prompt
    sampling: Sampling | None = None
    prediction: str | Sequence[int] | None = None
    salt: str | Client | None = None
    variables: Variables | None = None
    tools: Tools | None = None
    cache_prompt: bool = True
    first_scored: int = 1  # of the prompt's tokens, with `prompt_logprobs`

    def for_template(self, tokenizer: ChatTokenizer) -> tuple[Prompt, Variables | None]:
        if self.tools is None:
            return self.prompt, self.variables
        if not is_chat(self.prompt):
            raise OutriderError("tools need a prompt that is a list of messages.")
        messages = cast(Sequence[Message], self.prompt)
        return tokenizer.dialect.prepared(messages, self.variables, self.tools)


class Admission:
    def __init__(
        self,
        defaults: Sampling,
        end_tokens: Collection[int],
        suppressed: Collection[int],
        encoder: Encoder,
        target: ModelRunner,
        clock: Clock,
        prefill_chunk: int,
        pool: _core.Pool | None,
        recent_answers: RecentAnswers,
    ) -> None:
        self.defaults = defaults
        self.end_tokens = {token for token in end_tokens if token < target.vocab_size}
        self._suppressed = {token: -100.0 for token in suppressed if token < target.vocab_size}
        self._encoder = encoder
        self._target, self._pool = target, pool
        self._clock, self._prefill_chunk = clock, prefill_chunk
        self._forced, self._recent_answers = Forced(), recent_answers

    def request(self, asked: Asked, drafters: list[Drafter]) -> Request:
        encoder, now, options = self._encoder, self._clock(), self._options(asked.sampling)
        prompt, variables = asked.for_template(encoder.tokenizer)
        tokens = encoder.encode_to_answer(prompt, variables)
        seed = drawn_seed() if options.seed is None else options.seed
        if not isinstance(asked.salt, str | Client | None):
            raise OutriderError(f"cache_salt must be text, not a {type(asked.salt).__name__}.")
        expected = self._predicted(asked.prediction)
        salt = asked.salt.salt if isinstance(asked.salt, Client) else asked.salt
        text = Text(tokens, len(tokens), options.temperature or 0.0, seed, expected, salt=salt)
        rules = ReplyRules(format := options.format)
        if is_chat(prompt):
            text.messages = [dict(message) for message in cast(Sequence[Message], prompt)]
            continues = (variables or {}).get(CONTINUE)
            begun = str(text.messages[-1].get("content")) if continues else None
            rules = reply_rules(encoder.tokenizer, tokens, begun, rules.format, asked.tools)
        if rules.format:
            options = self._keeping_markers(options, (format or {}).get("grammar"))
            spelt = [
                *(options.keep_special or ()),
                *(rules.splitting.marks if rules.splitting else ()),
            ]
            kept = {
                token for token in map(encoder.tokenizer.special_token, spelt) if token is not None
            }
            text.grammar = self._grammars.compile(rules.format, kept - self.end_tokens)
            drafters = drafters and [self._forced, *drafters]
        request = Request(
            text,
            options,
            limit=self._limit(len(tokens), options.max_tokens),
            end_tokens=self.end_tokens.union(options.stop_tokens or ()),
            drafters=drafters,
            tokenizer=encoder.tokenizer,
            is_answer=is_chat(prompt),
            now=now,
            pool=self._pool,
            splitting=rules.splitting,
            cache_prompt=asked.cache_prompt,
            first_scored=asked.first_scored,
        )
        if text.messages and not self._target.resumes_anywhere:
            request.likely_branches = self._likely_branches(text, variables)
        if isinstance(asked.salt, Client) and not asked.salt.is_one_person:
            self._limit_reuse(request, asked.salt, asked.prompt)
        return request

    def _limit_reuse(self, request: Request, client: Client, prompt: Prompt) -> None:
        """Keep a request from finding out what strangers who look like its client have written."""
        text, tokenizer = request.text, self._encoder.tokenizer
        messages = cast(Sequence[Message], prompt) if is_chat(prompt) else ()
        listed = tokenizer.boundaries.message_ends(text.tokens)
        request.ends = self._recent_answers.ends(client.salt, text.tokens, messages, listed)
        text.shared_salt, text.salt = client.salt, client.drafters_salt(text.tokens)

    def _options(self, sampling: Sampling | None) -> Sampling:
        if not isinstance(sampling, Sampling | None):
            raise OutriderError(f"sampling must be a Sampling, not a {type(sampling).__name__}.")
        encoder, options = self._encoder, with_defaults(sampling or Sampling(), self.defaults)
        for name in ("stop_tokens", "logit_bias"):
            if (token := max(getattr(options, name) or [0])) >= encoder.vocab_size:
                raise OutriderError(
                    f"{name} names token {token:,}, but {encoder.model_name} has only the tokens "
                    f"0 to {encoder.vocab_size - 1:,}."
                )
        if not self._suppressed:
            return options
        bias = {**self._suppressed, **(options.logit_bias or {})}
        return dataclasses.replace(options, logit_bias=bias)

    def _predicted(self, prediction: str | Sequence[int] | None) -> list[int]:
        if prediction is None:
            return []
        if isinstance(prediction, str):
            self._encoder.check_characters("The prediction", prediction)
            prediction = prediction[: _USUAL_TOKEN * self._encoder.max_context]
        return self._encoder.loose_tokens("prediction", prediction)[: self._encoder.max_context]

    def _likely_branches(self, text: Text, variables: Variables | None) -> list[int]:
        """Find where two kinds of later prompt would part from this one.

        One asks another question after the same history. The other is the next turn, for which a
        template may write the start of this answer differently, as when it drops the thinking.
        """
        *earlier, last = text.messages
        next_turn = [{"role": role, "content": "."} for role in ("assistant", "user")]
        branches = []
        for chat in ([*earlier, {**last, "content": "."}], [*text.messages, *next_turn]):
            with contextlib.suppress(OutriderError):
                other = self._encoder.encode(chat, variables=variables)
                branches.append(shared_length(text.tokens, other))
        return branches

    def _keeping_markers(self, options: Sampling, lark: object) -> Sampling:
        """A special token that a grammar quotes is part of the text that it describes."""
        tokenizer = self._encoder.tokenizer
        quoted = tokenizer.special_tokens_in(lark) if isinstance(lark, str) else set()
        spellings = set(map(tokenizer.spelling, quoted - self.end_tokens))
        return dataclasses.replace(
            options, keep_special=sorted(spellings.union(options.keep_special or ()))
        )

    @functools.cached_property
    def _grammars(self) -> "Grammars":
        from outrider.sampling.grammar import Grammars

        size = self._target.vocab_size
        vocabulary_of = functools.partial(Vocabulary, self._encoder.tokenizer, size)
        return Grammars(vocabulary_of, size, self.end_tokens)

    def _limit(self, prompt_length: int, max_tokens: int | None) -> int:
        in_context = self._encoder.max_context - prompt_length
        capacity = self._target.capacity(at_once=self._prefill_chunk + 1)
        in_memory = capacity - prompt_length + 1  # the last token is never stored
        needed = min(max_tokens or 1, in_context)
        if needed > in_memory:
            message = (
                f"The request needs room for {prompt_length + needed - 1:,} tokens, but kv_memory "
                f"holds {capacity:,}. Shorten it, or raise kv_memory."
            )
            if in_memory > 0:
                raise AnswerTooLong(message, in_memory)
            raise PromptTooLong(message, prompt_length, capacity)
        return needed if max_tokens else min(in_context, in_memory)
