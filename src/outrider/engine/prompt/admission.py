"""From a request to the sequence that answers it, refusing what is wrong before any work starts."""

import dataclasses
import functools
import time
from array import array
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from outrider.cache.ends import ANYWHERE
from outrider.cache.instructions import Instructions
from outrider.chat.images import PICTURES, without_marks
from outrider.chat.model_defaults import ModelOptions
from outrider.chat.replies.thought_ending import ThoughtEnding
from outrider.chat.replies.tools import NO_TOOLS
from outrider.chat.template import CONTINUE, Message
from outrider.drafters.forced import Forced
from outrider.drafters.protocol import Drafter
from outrider.engine.answer.results import Result
from outrider.engine.answer.text import AnswerText
from outrider.engine.prompt.encoder import Encoder
from outrider.engine.prompt.expecting import Expecting
from outrider.engine.prompt.privacy import RecentAnswers, drafters_salt
from outrider.engine.prompt.reply_rules import Format, ReplyRules, reply_rules
from outrider.engine.prompt.truncation import truncated
from outrider.engine.request import Client, FollowUp, Request, is_chat
from outrider.engine.scheduling.prompted import PromptedSequence
from outrider.engine.scheduling.reading_ahead import ExpectedPrompt
from outrider.engine.scheduling.sequence import RequestSequence
from outrider.errors import AnswerTooLong, OutriderError, PromptTooLong, about, optional_number
from outrider.models.text.vocabulary import Vocabulary
from outrider.runners.protocol import ModelRunner
from outrider.sampling.options import Sampling, drawn_seed, with_defaults
from outrider.sampling.sampler import Sampler
from outrider.speculation.drafter import Text

if TYPE_CHECKING:
    from outrider.sampling.grammar import Grammars, Matcher


_USUAL_TOKEN = 8  # characters, at most


class Admission:
    def __init__(
        self,
        model: ModelOptions,
        encoder: Encoder,
        target: ModelRunner,
        prefill_chunk: int,
        recent_answers: RecentAnswers,
    ) -> None:
        self.defaults, size = model.sampling, target.vocab_size
        self.end_tokens = {token for token in model.end_tokens if token < size}
        self._suppressed = {token: -100.0 for token in model.suppressed if token < size}
        self._encoder, self._target, self._prefill_chunk = encoder, target, prefill_chunk
        self._forced, self._recent_answers = Forced(), recent_answers
        self._expecting = Expecting(encoder)
        self.keeps_instructions = False  # whether the disk may keep system prompts

    def admit(self, request: Request, drafters: list[Drafter]) -> RequestSequence:
        arrived, tokenizer = time.perf_counter(), self._encoder.tokenizer
        options = self._options(request.sampling)
        answers_chat = is_chat(request.prompt)
        request = self._truncated(self._after_earlier(request), options.max_tokens)
        prompt, variables = self._encoder.fitted(request)
        text = self._text(request, self._encoder.encode_to_answer(prompt, variables), options)
        rules, begun = ReplyRules(format := options.format), None
        if is_chat(prompt):
            text.messages = without_marks(prompt) if PICTURES in variables else prompt
            begun = str(prompt[-1].get("content")) if variables.get(CONTINUE) else None
        if answers_chat:
            tools = request.checked_tools or NO_TOOLS
            rules = reply_rules(tokenizer, text.tokens, begun, format, tools, self._compiled)
        if rules.format:
            options = self._keeping_markers(options, (format or {}).get("grammar"))
            marks = rules.splitting.marks if rules.splitting else ()
            text.grammar = self._compiled(rules.format, [*(options.keep_special or ()), *marks])
            drafters = drafters and [self._forced, *drafters]

        ends = self.end_tokens.union(options.stop_tokens or ())
        steering, pool = self._thought_ending(request, rules), self._target.pool
        sampler = Sampler(options, text.seed, text.tokens, ends, text.grammar, pool, steering)
        answer = AnswerText(
            tokenizer, options, answers_chat, rules.splitting, request.skip_special_tokens
        )
        limit = self._limit(len(text.tokens), options.max_tokens)
        sequence = RequestSequence(request, text, drafters, sampler, answer, limit, arrived)
        sequence.instructions = self._plan_reuse(sequence, request)
        sequence.mailbox.prompt = array("i", text.tokens)
        return sequence

    def expected(self, request: Request, drafters: list[Drafter]) -> ExpectedPrompt:
        """Return a prompt to read ahead. Of one that is too long, nothing will be read."""
        options = self._options(request.sampling)
        request = self._truncated(request, options.max_tokens)
        try:
            tokens = self._encoder.encode_to_answer(*self._encoder.fitted(request))
            self._limit(len(tokens), 1)
        except PromptTooLong:
            return ExpectedPrompt(self._text(request, [], options), [])
        prompt = ExpectedPrompt(self._text(request, tokens, options), drafters)
        self._plan_reuse(prompt, request)
        prompt.being_typed = range(len(tokens) - 1)
        is_shared = prompt.ends is not ANYWHERE
        if is_chat(request.prompt) and (is_shared or not self._target.resumes_anywhere):
            end = self._expecting.end_of_typed(request, request.prompt, tokens)
            opening = prompt.likely_branches[0] if prompt.likely_branches else 0
            prompt.being_typed = range(opening + 1, max(end, opening + 1))
            prompt.likely_branches.append(end)
            if is_shared:
                # Each pause in the typing would end a message, and a stranger who looks like this
                # client could then find out the text a few letters at a time.
                prompt.tokens = tokens[: prompt.ends.round_down(end) + 1]
        return prompt

    def next_turn(
        self, answered: RequestSequence, chat: Sequence[Message], result: Result
    ) -> ExpectedPrompt | None:
        """Return the start of the prompt that will follow this answer to a chat."""
        request = answered.request
        tokens = self._expecting.next_turn(request, chat, result)
        if not 1 < len(tokens) < min(self._encoder.max_context, self._capacity):
            return None
        prompt = ExpectedPrompt(self._text(request, tokens, Sampling()), answered.all_drafters)
        self._limit_reuse(prompt, request, [result.message])
        return prompt

    def _plan_reuse(self, sequence: PromptedSequence, request: Request) -> Instructions | None:
        chat = request.prompt if is_chat(request.prompt) else ()
        self._limit_reuse(sequence, request, chat)
        if not chat:
            return None
        tokens, found = sequence.text.tokens, None
        if self.keeps_instructions:
            found = self._expecting.instructions(request, chat, tokens)
        if not self._target.resumes_anywhere:
            branches = self._expecting.branches(request, chat, tokens)
            sequence.likely_branches = [*branches, found.length] if found else branches
        return found

    def prompt_tokens(self, request: Request) -> list[int]:
        request = self._truncated(request, self._options(request.sampling).max_tokens)
        return self._encoder.encode(*self._encoder.fitted(request))

    def _after_earlier(self, request: Request) -> Request:
        """Turn a follow-up into a request for the tokens of its whole conversation."""
        if not isinstance(request, FollowUp):
            return request
        earlier, variables = request.earlier, request.chat_template_kwargs
        added = self._encoder.encode_after(earlier, request.prompt, variables)
        return dataclasses.replace(request, prompt=[*earlier, *added])

    def _truncated(self, request: Request, max_tokens: int | None) -> Request:
        """A chat that is cut short leaves up to a quarter of the context for its answer."""
        if request.truncation not in ("auto", "disabled"):
            raise OutriderError("truncation must be auto or disabled.", field="truncation")
        request = self._encoder.with_pictures(request)
        if request.truncation == "disabled" or not is_chat(request.prompt):
            return request

        def count(chat: Sequence[Message]) -> int:
            fitted = self._encoder.fitted(request, chat)
            return len(self._encoder.encode_to_answer(*fitted))

        room = min(self._encoder.max_context, self._capacity)
        most = max(1, room - min(max_tokens or room, room // 4))
        image_rows = functools.partial(self._encoder.image_rows, request)
        chat = truncated(request.prompt, count, most, self._encoder.tokenizer, image_rows)
        return dataclasses.replace(request, prompt=chat)

    @property
    def _capacity(self) -> int:
        return self._target.capacity(at_once=self._prefill_chunk + 1)

    def _text(self, request: Request, tokens: list[int], options: Sampling) -> Text:
        salt = request.cache_salt
        if isinstance(salt, Client):
            salt = salt.salt
        elif not isinstance(salt, str | None):
            raise OutriderError(f"cache_salt must be text, not a {type(salt).__name__}.")
        seed = drawn_seed() if options.seed is None else options.seed
        predicted = self._predicted(request.prediction)
        return Text(tokens, len(tokens), options.temperature or 0.0, seed, predicted, salt=salt)

    @about("response_format")
    def _compiled(self, format: Format, spelt: Collection[str]) -> "Matcher":
        tokens = map(self._encoder.tokenizer.special_token, spelt)
        kept = {token for token in tokens if token is not None}
        return self._grammars.compile(format, kept - self.end_tokens)

    @about("thinking_budget")
    def _thought_ending(self, request: Request, rules: ReplyRules) -> ThoughtEnding | None:
        budget = optional_number("thinking_budget", request.thinking_budget, 0)
        if budget is not None and not is_chat(request.prompt):
            raise OutriderError("thinking_budget needs a prompt that is a list of messages.")
        tokenizer = self._encoder.tokenizer
        if (budget is None and not rules.may_end_in) or not (form := tokenizer.dialect.thinking):
            return None
        may_end = rules.may_end_in or (lambda text, is_thought: True)
        return ThoughtEnding(tokenizer, form, rules.is_thinking, self.end_tokens, budget, may_end)

    def _limit_reuse(
        self, sequence: PromptedSequence, request: Request, messages: Sequence[Message]
    ) -> None:
        """Keep a request from finding out what strangers who look like its client have written."""
        if not isinstance(client := request.cache_salt, Client) or client.is_one_person:
            return
        text = sequence.text
        listed = self._encoder.tokenizer.boundaries.message_ends(text.tokens)
        sequence.ends = self._recent_answers.ends(client.salt, text.tokens, messages, listed)
        text.shared_salt, text.salt = client.salt, drafters_salt(client, text.tokens)

    def _options(self, sampling: Sampling | None) -> Sampling:
        if not isinstance(sampling, Sampling | None):
            raise OutriderError(f"sampling must be a Sampling, not a {type(sampling).__name__}.")
        encoder, options = self._encoder, with_defaults(sampling or Sampling(), self.defaults)
        for name in ("stop_tokens", "logit_bias"):
            if (token := max(getattr(options, name) or [0])) >= encoder.vocab_size:
                raise OutriderError(
                    f"{name} names token {token:,}, but {encoder.model_name} has only the tokens "
                    f"0 to {encoder.vocab_size - 1:,}.",
                    field=name,
                )
        if not self._suppressed:
            return options
        bias = {**self._suppressed, **(options.logit_bias or {})}
        return dataclasses.replace(options, logit_bias=bias)

    @about("prediction")
    def _predicted(self, prediction: str | Sequence[int] | None) -> list[int]:
        if prediction is None:
            return []
        if isinstance(prediction, str):
            self._encoder.check_characters("The prediction", prediction)
            prediction = prediction[: _USUAL_TOKEN * self._encoder.max_context]
        return self._encoder.loose_tokens("prediction", prediction)[: self._encoder.max_context]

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
        capacity = self._capacity
        in_memory = capacity - prompt_length + 1  # the last token is never stored
        needed = min(max_tokens or 1, in_context)
        if needed > in_memory:
            message = (
                f"The request needs room for {prompt_length + needed - 1:,} tokens, but kv_memory "
                f"holds {capacity:,}. Shorten it, or raise kv_memory."
            )
            if in_memory > 0:
                raise AnswerTooLong(message, in_memory)
            raise PromptTooLong(message, prompt_length, capacity + 1)
        return needed if max_tokens else min(in_context, in_memory)
