"""The object that users hold."""

import dataclasses
import datetime
import functools
import logging
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self, cast

from outrider.chat.replies.tools import AnyTool
from outrider.chat.template import Message, Variables
from outrider.chat.tokenizer import ChatTokenizer
from outrider.drafters.forms import split_list
from outrider.drafters.lookup.merging import MemoryFiles
from outrider.drafters.protocol import Drafter
from outrider.engine.active_drafters import Drafters, listed
from outrider.engine.answer.async_stream import AsyncStream
from outrider.engine.answer.mailbox import Mailbox
from outrider.engine.answer.prefill import Prefill
from outrider.engine.answer.results import Result, Score, Status
from outrider.engine.answer.stream import Stream
from outrider.engine.context import Context
from outrider.engine.parts import Parts, Settings
from outrider.engine.request import Prompt, Request, Scoring, is_chat, takes_fields_of
from outrider.engine.stored_prompts import PromptCache
from outrider.errors import OutriderError, optional_number, real_number, whole_number
from outrider.models.model import Model, PathName, Source
from outrider.pairing.automatic import Confirm
from outrider.sampling.options import Sampling
from outrider.speculation.metrics import Metrics
from outrider.speculation.planner.constants import MOST_GUESSES
from outrider.speculation.undo import Compatibility

log = logging.getLogger("outrider")

_CLOSED = "The engine is closed."


class Engine:
    """A target model with its drafters. Any number of threads and coroutines may share one.

    `close`, or a `with` block, frees it at once. One that is dropped is freed by the collector.

    Args:
        target: A hub name, a folder, a loaded `transformers` model or a `Model`.
        weights: For the target, as in `Model`.
        drafters: "auto", "none", a list such as "lookup,model:ID", or `Drafter` objects.
        draft_tokens: Check up to this many guesses at every step, whatever they cost.
        backend: For the target, as in `Model`.
        threads: By default, the cores that this process may use.
        max_context: The most tokens in a prompt and its answer. By default, the model's own limit.
        max_sequences: The most requests in one pass. Others wait their turn.
        kv_memory: Bytes for the caches of all models, with earlier prefixes.
            By default, half of what is free.
        prompt_cache: Keep long prompts' caches on the disk too, in up to so many gigabytes.
            With "system", keep only the long system prompts that several conversations begin with.
        prefill_chunk: The most prompt tokens in one pass. By default 48, and more for a request
            that is alone.
        offline: Never use the network.
        confirm: Is put the question before `auto` downloads a draft model above 3 GB. Without it,
            the answer is no.
        think, date: For the target's chat template, as in `Model`.
    """

    def __init__(
        self,
        target: Model | Source,
        *,
        weights: str | None = None,
        drafters: Drafters = "auto",
        draft_tokens: int | None = None,
        backend: str | None = None,
        threads: int | None = None,
        max_context: int | None = None,
        max_sequences: int = 16,
        kv_memory: int | None = None,
        prompt_cache: float | Literal["system"] | None = None,
        prefill_chunk: int | None = None,
        offline: bool = False,
        confirm: Confirm | None = None,
        think: bool | None = None,
        date: str | datetime.date | None = None,
    ) -> None:
        model = _target_model(target, weights=weights, backend=backend, think=think, date=date)
        settings = Settings(
            optional_number("draft_tokens", draft_tokens, 0, MOST_GUESSES),
            optional_number("max_context", max_context, 2),
            whole_number("max_sequences", max_sequences, 1, 1024),
            optional_number("prefill_chunk", prefill_chunk, 1, 1024),
            optional_number("threads", threads, 1, 1024),
            optional_number("kv_memory", kv_memory, 1),
            _prompt_cache(prompt_cache),
            offline,
            confirm,
        )
        listed(drafters)  # a wrong name is refused before a long download
        parts = Parts(model, settings, drafters)
        self._open_parts: Parts | None = parts
        self._closing = threading.RLock()
        try:
            parts.use(drafters)
        except Exception:
            self.close()
            raise
        self._reasons = {drafter.name: reason for drafter, reason in parts.chosen}
        self._compatibility, self._max_context = (
            parts.runner.compatibility,
            parts.runner.max_context,
        )
        reasons = ", ".join(f"{name} ({why})" for name, why in self._reasons.items())
        log.info("Drafters: %s.", reasons or "none")

    def close(self) -> None:
        """End all requests with an error, and free the threads and the memory."""
        with self._closing:
            if parts := self._open_parts:
                parts.close(_CLOSED)
                self._final_metrics, self._open_parts = parts.scheduler.metrics, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def drafters(self) -> dict[str, str]:
        """The name of each active drafter, and why it is there."""
        return dict(self._reasons)

    @property
    def compatibility(self) -> Compatibility:
        """How the target undoes wrong guesses, whether it verifies trees, and how that is known."""
        return self._compatibility

    @property
    def max_context(self) -> int:
        return self._max_context

    @property
    def metrics(self) -> Metrics:
        """The sums over all requests that have ended."""
        parts = self._open_parts
        return (parts.scheduler.metrics if parts else self._final_metrics) + Metrics()

    @property
    def default_sampling(self) -> Sampling:
        """What the model's generation_config.json says."""
        return self._parts.admission.defaults

    @property
    def chat_template(self) -> str | None:
        return self._parts.encoder.tokenizer.template.source

    @property
    def tokenizer(self) -> ChatTokenizer:
        """For Outrider's own commands and server. Its methods may change between releases."""
        return self._parts.encoder.tokenizer

    @property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self._parts.admission.end_tokens)

    @property
    def weight_bytes(self) -> int:
        """The memory that the weights of the target and its drafters take."""
        return self._parts.runtime.weight_bytes

    @property
    def on_gpu(self) -> bool:
        return self._parts.runner.on_gpu

    @property
    def sees_images(self) -> bool:
        return self._parts.encoder.images is not None

    def status(self) -> Status:
        """Say what the engine holds, as of the end of the running step."""
        parts = self._parts

        def status() -> Status:
            (budget := parts.runtime.budget).collect()
            return Status(*parts.scheduler.counts, budget.used, budget.idle, budget.limit)

        return parts.worker.call(status)

    def bound_prefix_cache(self) -> None:
        """From now on, cache no more than running requests have held at once.

        This keeps memory flat in one sweep over many prompts, where none comes back.
        """
        self._parts.runtime.budget.bound_idle = True

    def bytes_of(self, token: int) -> bytes:
        """Return what a token adds to a text: nothing, if it is special."""
        return self._parts.encoder.tokenizer.bytes_of(
            *self._parts.encoder.token_ids("A token", [token])
        )

    def spelling(self, token: int) -> str:
        """Return a token as the tokenizer writes it, such as "<|im_end|>". Padding has none."""
        return self._parts.encoder.tokenizer.spelling(
            *self._parts.encoder.token_ids("A token", [token])
        )

    def encode(
        self,
        prompt: Prompt,
        *,
        check: bool = False,
        chat_template_kwargs: Variables | None = None,
        tools: Sequence[AnyTool] | None = None,
    ) -> list[int]:
        """Return the tokens that the target would read. `check` refuses them if they cannot fit."""
        request = Request(prompt, chat_template_kwargs=chat_template_kwargs, tools=tools)
        encoder = self._parts.encoder
        return (encoder.encode_to_answer if check else encoder.encode)(*encoder.fitted(request))

    def render(
        self,
        messages: Sequence[Message],
        chat_template_kwargs: Variables | None = None,
        *,
        tools: Sequence[AnyTool] | None = None,
    ) -> str:
        """Return a conversation as the chat template writes it, up to the assistant's answer."""
        request = Request(messages, chat_template_kwargs=chat_template_kwargs, tools=tools)
        fitted, variables = self._parts.encoder.fitted(request)
        text = self.tokenizer.render(cast(Sequence[Message], fitted), variables)
        return images.shown(text) if (images := self._parts.encoder.images) else text

    def prompt_tokens(self, request: Request) -> list[int]:
        """Return the tokens that a request would read. Outrider's own front ends call this."""
        return self._parts.admission.prompt_tokens(request)

    def submit(self, request: Request) -> Stream:
        """Start a request. Outrider's own front ends call this."""
        return Stream(self._start(request))

    @takes_fields_of(Request)
    def generate(self, request: Request) -> Result:
        """Answer a prompt. `outrider.engine.request.Request` describes the arguments."""
        return self.submit(request).result()

    @takes_fields_of(Request)
    def stream(self, request: Request) -> Stream:
        """Start an answer as `generate` does, and return its chunks as they come."""
        return self.submit(request)

    @takes_fields_of(Request)
    async def agenerate(self, request: Request) -> Result:
        """As `generate`, for a coroutine. Cancelling its task ends the request."""
        return await AsyncStream(functools.partial(self.submit, request)).result()

    @takes_fields_of(Request)
    def astream(self, request: Request) -> AsyncStream:
        """As `stream`, for a coroutine."""
        return AsyncStream(functools.partial(self.submit, request))

    @takes_fields_of(Request)
    def prefill(self, request: Request) -> Prefill:
        """Read a prompt into the cache while the engine is idle, so that its request starts sooner.

        It takes what `generate` takes, and returns at once.
        """
        return Prefill(self._expect(request))

    def submit_prefill(self, request: Request) -> Stream:
        """As `prefill`, with an answer of no tokens. Outrider's own front ends call this."""
        return Stream(self._expect(request))

    def score(
        self, text: str | Sequence[int], *, after: Prompt | None = None, top: int = 0
    ) -> Score:
        """Return the log-probabilities of a text's tokens, each with its `top` alternatives.

        `after` is a prompt that the text follows, such as a chat that it answers. The prefix cache
        keeps that from being read for each text. Without it, the first token has no score.
        """
        if is_chat(text):
            raise OutriderError("score takes text or token ids. Give a chat as `after`.")
        before = [] if after is None else self.encode(after, check=True)
        tokens, first = before + self._parts.encoder.encode_after(before, text), max(1, len(before))
        if len(tokens) <= first:
            raise OutriderError("The text has no token to score: none that follows another.")
        sampling = Sampling(max_tokens=1, prompt_logprobs=whole_number("top", top, 0, 100))
        request = Scoring(tokens, sampling, drafters="none", unscored_tokens=first)
        return Score(self.submit(request).result().prompt_logprobs or [])

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        drafters: Drafters | None = None,
    ) -> list[Result]:
        """Answer prompts together, with one `Sampling` for all or one each. Results keep order."""
        if isinstance(prompts, str) or is_chat(prompts) or not isinstance(prompts, Iterable):
            raise OutriderError("generate_many takes a list of prompts. For one, use generate.")
        prompts = list(prompts)
        options = sampling if isinstance(sampling, Sequence) else [sampling] * len(prompts)
        if len(options) != len(prompts):
            raise OutriderError(f"There are {len(prompts)} prompts, but {len(options)} samplings.")
        chosen, sequences = self._drafters(drafters), []
        for number, (prompt, each) in enumerate(zip(prompts, options, strict=True), 1):
            try:
                sequences.append(
                    self._parts.admission.admit(Request(prompt, each, read_ahead=False), chosen)
                )
            except OutriderError as error:
                raise OutriderError(f"Prompt {number}: {error}") from error
        self._parts.worker.submit(functools.partial(self._parts.scheduler.add, sequences))
        try:
            return [Stream(sequence.mailbox).result() for sequence in sequences]
        finally:
            for sequence in sequences:
                sequence.mailbox.cancel()

    def context(self, prompt: Prompt | None = None) -> Context:
        """Start a sequence that can be appended to, continued, rewound and forked."""
        context = Context(self._parts.encoder, self._start)
        if prompt is not None:
            context.append(prompt)
        return context

    def observe(self, text_or_tokens: str | Sequence[int]) -> None:
        """Show the drafters text that later answers may repeat, whatever their `cache_salt`."""
        tokens = self._parts.encoder.loose_tokens("What is observed", text_or_tokens)
        for drafter in self._parts.active.loaded:
            self._parts.worker.call(functools.partial(drafter.observe_for_all, tokens))

    def forget(self, *, prefixes: bool = True) -> None:
        """Drop what is kept of earlier text: the drafters' memory, and the target's `prefixes`."""
        self._parts.worker.call(self._parts.scheduler.ahead.drop_all)
        if self._parts.memory_files:
            self._parts.memory_files.forget()
        for drafter in self._parts.active.loaded:
            self._parts.worker.call(drafter.forget)
        if prefixes:
            self._parts.worker.call(self._parts.runner.forget)
            self._parts.recent_answers.clear()
            if images := self._parts.encoder.images:
                images.vision.forget()

    def save_memory(self, path: PathName) -> None:
        """Add lookup's memory to a file, and take out of it what `forget` has dropped."""
        self._memory_files().save(Path(path))

    def load_memory(self, path: PathName) -> None:
        """Add what `save_memory` wrote to lookup's memory."""
        self._memory_files().load(Path(path))

    def _start(self, request: Request) -> Mailbox:
        sequence = self._parts.admission.admit(request, self._drafters(request.drafters))
        self._parts.worker.submit(functools.partial(self._parts.scheduler.add, [sequence]))
        return sequence.mailbox

    def _expect(self, request: Request) -> Mailbox:
        prompt = self._parts.admission.expected(request, self._drafters(request.drafters))
        if len(prompt.tokens) > 1:
            self._parts.worker.submit(functools.partial(self._parts.scheduler.ahead.add, prompt))
        else:
            prompt.end()
        return prompt.mailbox

    def _drafters(self, drafters: Drafters | None) -> list[Drafter]:
        if isinstance(drafters, str):  # an active drafter's name stands for it, not for a new one
            active = {drafter.name: drafter for drafter, _ in self._parts.chosen}
            drafters = [active.get(name, name) for name in split_list(drafters)]
        chosen = self._parts.chosen if drafters is None else self._parts.choose(drafters)
        return [drafter for drafter, _ in chosen]

    @property
    def _parts(self) -> Parts:
        if self._open_parts is None:
            raise OutriderError(_CLOSED)
        return self._open_parts

    def _memory_files(self) -> MemoryFiles:
        if self._parts.memory_files is None:
            raise OutriderError("This engine has no lookup memory. Add lookup to its drafters.")
        return self._parts.memory_files


def _prompt_cache(given: object) -> PromptCache:
    if given == "system":
        return "system"
    return real_number(
        'prompt_cache, unless it is "system",', 0 if given is None else given, 0, 1e6
    )


def _target_model(target: Model | Source, **options: Any) -> Model:
    model = target if isinstance(target, Model) else Model(target)
    given = {name: value for name, value in options.items() if value is not None}
    merged = dataclasses.replace(model, **given)
    for name in given:
        if getattr(model, name) not in (None, getattr(merged, name)):
            raise OutriderError(f"The Model and the Engine differ in {name}. Set it only once.")
    return merged
