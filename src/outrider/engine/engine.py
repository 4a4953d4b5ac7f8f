"""The object that users hold."""

import dataclasses
import datetime
import functools
import logging
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from outrider.chat.template import ChatTemplate, Message, Variables
from outrider.drafters.forms import split_list
from outrider.drafters.lookup import Lookup
from outrider.drafters.protocol import Drafter, RunningTarget, Target
from outrider.engine.active_drafters import ActiveDrafters, Chosen, Drafters, listed
from outrider.engine.admission import Admission
from outrider.engine.context import Context
from outrider.engine.loop import Loop
from outrider.engine.mailbox import Mailbox
from outrider.engine.model_defaults import end_tokens, model_defaults
from outrider.engine.prompts import Encoder, Prompt, is_chat
from outrider.engine.results import Result, Status
from outrider.engine.scheduler import Scheduler
from outrider.engine.stream import Stream
from outrider.engine.worker import Worker
from outrider.errors import OutriderError, optional_number, whole_number
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model, PathName, Source
from outrider.pairing.automatic import Confirm, automatic_draft
from outrider.runners.cpu.runtime import Runtime
from outrider.runners.loading import Loader, unused_gpu
from outrider.sampling.options import Sampling
from outrider.speculation.metrics import Metrics
from outrider.speculation.planner.planner import MOST_GUESSES, Planner
from outrider.speculation.undo import Compatibility, Undo

log = logging.getLogger("outrider")


class Engine:
    """A target model with its drafters. Any number of threads and coroutines may share one.

    Args:
        target: A hub name, a folder, a loaded `transformers` model or a `Model`.
        weights: For the target, as in `Model`.
        drafters: "auto", "none", a list such as "lookup,model:ID", or `Drafter` objects.
        draft_tokens: Check up to this many guesses at every step, whatever they cost.
        backend: For the target, as in `Model`.
        threads: By default, the cores that this process may use.
        max_context: The most tokens in a prompt and its answer. By default, the model's own limit.
        max_sequences: The most requests in one pass. Others wait their turn.
        kv_memory: Bytes for the keys and values of all models. By default, half of what is free.
        prefill_chunk: The most prompt tokens in one pass.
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
        prefill_chunk: int = 48,
        offline: bool = False,
        confirm: Confirm | None = None,
        think: bool | None = None,
        date: str | datetime.date | None = None,
    ) -> None:
        model = _target_model(target, weights=weights, backend=backend, think=think, date=date)
        draft_tokens = optional_number("draft_tokens", draft_tokens, 0, MOST_GUESSES)
        max_context = optional_number("max_context", max_context, 2)
        max_sequences = whole_number("max_sequences", max_sequences, 1, 1024)
        prefill_chunk = whole_number("prefill_chunk", prefill_chunk, 1, 1024)
        listed(drafters)  # a wrong name is refused before a long download
        self._runtime = Runtime(
            optional_number("threads", threads, 1, 1024), optional_number("kv_memory", kv_memory, 1)
        )

        checkpoint = Checkpoint.find(model, offline)
        name, loader = checkpoint.short_name, Loader(self._runtime, offline, max_context)
        tokenizer = loader.tokenizer(model, checkpoint)
        defaults, ends = model_defaults(checkpoint.generation), end_tokens(checkpoint, tokenizer)
        _note_template(model, checkpoint, tokenizer.template)
        stated = checkpoint.config.text_model().get("max_position_embeddings")
        _check_context(max_context, name, stated if isinstance(stated, int) else 0)
        self._runner = loader.runner(model, checkpoint)  # only now is anything large downloaded
        _check_context(max_context, name, self.max_context)
        vocab_size = self._runner.vocab_size
        if hint := unused_gpu(model):
            logging.getLogger("outrider.progress").info(hint)
        load_draft = Loader(self._runtime, offline, self.max_context + MOST_GUESSES).load
        clock = time.perf_counter
        planner = Planner(vocab_size, clock, draft_tokens, self.compatibility.trees)
        loop = Loop(self._runner, planner, clock, prefill_chunk)
        self._scheduler = Scheduler(self._runner, loop, max_sequences)
        state_of = self._scheduler.state_of
        host = RunningTarget(
            self._runner, state_of, self._runtime, checkpoint, model.cache, offline
        )
        self._target = Target(name, vocab_size, tokenizer, load_draft, host)
        self._active = ActiveDrafters(
            self._target,
            functools.partial(automatic_draft, checkpoint, tokenizer, model, offline, confirm),
        )
        if draft_tokens is None:
            self._scheduler.on_solo_answer = self._active.note_answer
        if self.compatibility.undo is Undo.NONE:
            log.warning("%s cannot take guesses back. %s.", name, self.compatibility)
        self._chosen = self._choose(drafters)
        reasons = ", ".join(f"{name} ({why})" for name, why in self.drafters.items())
        log.info("Drafters: %s.", reasons or "none")

        self._encoder = Encoder(name, tokenizer, vocab_size, self.max_context)
        self._admission = Admission(defaults, ends, self._encoder, self._runner, clock)
        self._worker = Worker(self._scheduler)

    @property
    def drafters(self) -> dict[str, str]:
        """The name of each active drafter, and why it is there."""
        return {drafter.name: reason for drafter, reason in self._chosen}

    @property
    def compatibility(self) -> Compatibility:
        """How the target can undo wrong guesses, whether it scores trees, and how that is known."""
        return self._runner.compatibility

    @property
    def max_context(self) -> int:
        return self._runner.max_context

    @property
    def metrics(self) -> Metrics:
        """The sums over all requests that have ended."""
        return self._scheduler.metrics + Metrics()

    @property
    def default_sampling(self) -> Sampling:
        """What the model's generation_config.json says."""
        return self._admission.defaults

    @property
    def chat_template(self) -> str | None:
        return self._encoder.tokenizer.template.source

    def status(self) -> Status:
        """Say what the engine holds, as of the end of the running step."""
        budget = self._runtime.budget
        return self._worker.submit(
            lambda: Status(*self._scheduler.counts, budget.used, budget.idle, budget.limit)
        ).result()

    def bytes_of(self, token: int) -> bytes:
        """Return what a token adds to a text: nothing, if it is special."""
        return self._encoder.tokenizer.bytes_of(*self._encoder.token_ids("A token", [token]))

    def spelling(self, token: int) -> str:
        """Return a token as the tokenizer writes it, such as "<|im_end|>". Padding has none."""
        return self._encoder.tokenizer.spelling(*self._encoder.token_ids("A token", [token]))

    def encode(
        self, prompt: Prompt, *, check: bool = False, chat_template_kwargs: Variables | None = None
    ) -> list[int]:
        """Return the tokens that the target would read. `check` refuses them if they cannot fit."""
        tokens = self._encoder.encode(prompt, variables=chat_template_kwargs)
        if check:
            self._encoder.check_fits(tokens)
        return tokens

    def render(
        self, messages: Sequence[Message], chat_template_kwargs: Variables | None = None
    ) -> str:
        """Return a conversation as the chat template writes it, up to the assistant's answer."""
        return self._encoder.tokenizer.render(messages, chat_template_kwargs)

    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        prediction: str | Sequence[int] | None = None,
        drafters: Drafters | None = None,
        cache_salt: str | None = None,
        chat_template_kwargs: Variables | None = None,
    ) -> Result:
        """Answer a prompt: a string (taken as it is), chat messages or token ids.

        `prediction` is text that the answer is expected to resemble, such as a file being edited.
        Like `drafters`, which replaces the engine's for this request, it changes only the speed.
        Requests with different `cache_salt`s share no cached prefix and no drafter's memory.
        """
        given = (prompt, sampling, prediction, drafters, cache_salt, chat_template_kwargs)
        return Stream(self._start(*given)).result()

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        prediction: str | Sequence[int] | None = None,
        drafters: Drafters | None = None,
        cache_salt: str | None = None,
        chat_template_kwargs: Variables | None = None,
    ) -> Stream:
        """Start an answer as `generate` does, and return its chunks as they come."""
        given = (prompt, sampling, prediction, drafters, cache_salt, chat_template_kwargs)
        return Stream(self._start(*given))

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
        chosen, requests = self._drafters(drafters), []
        for number, (prompt, each) in enumerate(zip(prompts, options, strict=True), 1):
            try:
                requests.append(self._admission.request(prompt, each, None, chosen))
            except OutriderError as error:
                raise OutriderError(f"Prompt {number}: {error}") from error
        self._worker.submit(functools.partial(self._scheduler.add, requests))
        try:
            return [Stream(request.mailbox).result() for request in requests]
        finally:
            for request in requests:
                request.mailbox.cancelled = True

    def context(self, prompt: Prompt | None = None) -> Context:
        """Start a sequence that can be appended to, continued, rewound and forked."""
        context = Context(self._encoder, self._start)
        if prompt is not None:
            context.append(prompt)
        return context

    def observe(self, text_or_tokens: str | Sequence[int]) -> None:
        """Show the drafters text that later answers may repeat."""
        tokens = self._encoder.loose_tokens("What is observed", text_or_tokens)
        for drafter in self._active.loaded:
            self._worker.submit(functools.partial(drafter.observe, tokens)).result()

    def forget(self, *, prefixes: bool = True) -> None:
        """Drop what is kept of earlier text: the drafters' memory, and the target's `prefixes`."""
        for drafter in self._active.loaded:
            self._worker.submit(drafter.forget).result()
        if prefixes:
            self._worker.submit(self._runner.forget).result()

    def save_memory(self, path: PathName) -> None:
        """Write lookup's memory to a file."""
        from outrider.drafters.lookup.memory_file import save_memory

        tokens = self._worker.submit(self._lookup().remembered).result()
        save_memory(Path(path), tokens, self._target)

    def load_memory(self, path: PathName) -> None:
        """Add what `save_memory` wrote to lookup's memory."""
        from outrider.drafters.lookup.memory_file import load_memory

        lookup, tokens = self._lookup(), load_memory(Path(path), self._target)
        self._worker.submit(lambda: lookup.observe(tokens)).result()

    def _start(
        self,
        prompt: Prompt,
        sampling: Sampling | None,
        prediction: str | Sequence[int] | None,
        drafters: Drafters | None,
        salt: str | None = None,
        variables: Variables | None = None,
    ) -> Mailbox:
        chosen = self._drafters(drafters)
        request = self._admission.request(prompt, sampling, prediction, chosen, salt, variables)
        self._worker.submit(functools.partial(self._scheduler.add, [request]))
        return request.mailbox

    def _drafters(self, drafters: Drafters | None) -> list[Drafter]:
        if isinstance(drafters, str):  # an active drafter's name stands for it, not for a new one
            active = {drafter.name: drafter for drafter, _ in self._chosen}
            drafters = [active.get(name, name) for name in split_list(drafters)]
        chosen = self._chosen if drafters is None else self._choose(drafters)
        return [drafter for drafter, _ in chosen]

    def _choose(self, drafters: Drafters) -> Chosen:
        if self.compatibility.undo is not Undo.NONE:
            return self._active.choose(drafters)
        listed(drafters)  # none is used, but a wrong name is still refused
        return []

    def _lookup(self) -> Lookup:
        for drafter, _ in self._chosen:
            if isinstance(drafter, Lookup) and drafter.memory:
                return drafter
        raise OutriderError("This engine has no lookup memory. Add lookup to its drafters.")


def _target_model(target: Model | Source, **options: Any) -> Model:
    model = target if isinstance(target, Model) else Model(target)
    given = {name: value for name, value in options.items() if value is not None}
    merged = dataclasses.replace(model, **given)
    for name in given:
        if getattr(model, name) not in (None, getattr(merged, name)):
            raise OutriderError(f"The Model and the Engine differ in {name}. Set it only once.")
    return merged


def _check_context(asked: int | None, name: str, held: int) -> None:
    if asked and 0 < held < asked:
        raise OutriderError(f"max_context is {asked:,}, but {name} holds {held:,} tokens.")


def _note_template(model: Model, checkpoint: Checkpoint, template: ChatTemplate) -> None:
    """Plain text needs no template, so a broken one does not keep the model from loading."""
    if not checkpoint.is_downloaded() and (problem := template.problem()):
        log.warning("%s Chats with %s will fail.", problem, checkpoint.short_name)
    elif model.think is not None and not template.can_switch_thinking():
        log.warning(
            "%s has no switch for thinking, so think changes nothing.", checkpoint.short_name
        )
