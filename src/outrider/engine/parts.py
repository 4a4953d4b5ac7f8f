"""Putting an engine together: the target's runner, the drafters, the scheduler and its thread."""

import functools
import logging
import time
from dataclasses import dataclass

from outrider.cache.ends import ANYWHERE
from outrider.chat.model_defaults import model_options
from outrider.chat.template import CONTINUE, ChatTemplate
from outrider.chat.tokenizer import ChatTokenizer
from outrider.drafters.lookup import Lookup
from outrider.drafters.lookup.merging import MemoryFiles
from outrider.drafters.protocol import RunningTarget, Target
from outrider.engine.active_drafters import (
    ActiveDrafters,
    Chosen,
    Drafters,
    listed,
    needs_native,
)
from outrider.engine.answer.results import Result
from outrider.engine.prompt.admission import Admission
from outrider.engine.prompt.encoder import Encoder
from outrider.engine.prompt.images import ChatImages
from outrider.engine.prompt.privacy import RecentAnswers
from outrider.engine.request import is_chat
from outrider.engine.scheduling.chunked_prefill import PREFILL_CHUNK
from outrider.engine.scheduling.reading_ahead import ReadingAhead
from outrider.engine.scheduling.scheduler import Scheduler
from outrider.engine.scheduling.sequence import RequestSequence
from outrider.engine.scheduling.worker import Worker
from outrider.engine.stored_estimates import StoredEstimates
from outrider.engine.stored_prompts import PromptCache, keep_prompts
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.last_use import note_use
from outrider.models.model import Model
from outrider.models.ollama_store import ollama_models
from outrider.pairing.automatic import Confirm, automatic_draft
from outrider.pairing.shipped import Shipped
from outrider.runners.hardware import machine
from outrider.runners.loading import Loader, beside, log_advice
from outrider.runners.protocol import ModelRunner
from outrider.runners.runtime import Runtime
from outrider.speculation.planner.constants import MOST_GUESSES
from outrider.speculation.planner.planner import Planner
from outrider.speculation.undo import Undo
from outrider.vision.loading import vision_of

log = logging.getLogger("outrider")


@dataclass(frozen=True)
class Settings:
    """`Engine`'s arguments of the same names, once they are checked."""

    draft_tokens: int | None
    max_context: int | None
    max_sequences: int
    prefill_chunk: int | None
    threads: int | None
    kv_memory: int | None
    prompt_cache: PromptCache
    offline: bool
    confirm: Confirm | None


class Parts:
    """All that an open engine holds."""

    def __init__(self, model: Model, settings: Settings, drafters: Drafters) -> None:
        self.runtime = Runtime(settings.threads, settings.kv_memory, model.cache)
        self._model, offline = model, settings.offline
        checkpoint = self._checkpoint = Checkpoint.find(model, offline)
        keeps_all_prompts = settings.prompt_cache not in (0, "system")
        stays = keeps_all_prompts or needs_native(drafters, checkpoint, model.cache)
        loader = Loader(self.runtime, offline, settings.max_context, heeds_claims=not stays)
        name = checkpoint.short_name
        tokenizer = loader.tokenizer(model, checkpoint)
        options = model_options(checkpoint, tokenizer)
        _note_template(model, checkpoint, tokenizer.template)
        _note_ollamas_like(checkpoint)
        stated = checkpoint.config.text_model().get("max_position_embeddings")
        _check_context(settings.max_context, name, stated if isinstance(stated, int) else 0)

        runner = self.runner = loader.runner(model, checkpoint)  # only now is much downloaded
        tokenizer.prepare()
        _check_context(settings.max_context, name, runner.max_context)
        self._keep_instructions = keep_prompts(
            runner, checkpoint, model.cache, settings.prompt_cache
        )
        if not runner.on_gpu:
            log_advice(model, checkpoint)
        if runner.compatibility.undo is Undo.NONE:
            log.warning("%s cannot take guesses back. %s.", name, runner.compatibility)

        chunk = settings.prefill_chunk or PREFILL_CHUNK
        lone_chunk = settings.prefill_chunk or runner.lone_chunk
        # A model that the user has loaded has no name by which to know it again.
        planned = settings.draft_tokens is None and model.loaded is None
        setting = f"{machine.description()}, {self.runtime.threads} threads, {runner.setting}"
        self._stored = StoredEstimates(model.cache, checkpoint.label, setting) if planned else None
        planner = Planner(
            runner.vocab_size,
            time.perf_counter,
            settings.draft_tokens,
            runner.compatibility.trees,
            self._stored.estimates if self._stored else None,
        )
        ahead = ReadingAhead(runner, planner, self.runtime.budget)
        self.scheduler = Scheduler(
            runner, planner, ahead, settings.max_sequences, chunk, lone_chunk
        )
        self.worker = Worker(self.scheduler)
        vision = vision_of(checkpoint, tokenizer, runner, self.runtime.threads)
        images = ChatImages(vision, tokenizer) if vision else None
        self.encoder = Encoder(name, tokenizer, runner.vocab_size, runner.max_context, images)
        self.recent_answers = RecentAnswers()
        self.admission = Admission(options, self.encoder, runner, chunk, self.recent_answers)
        self.admission.keeps_instructions = self._keep_instructions is not None

        longest = runner.max_context + MOST_GUESSES
        drafts = Loader(self.runtime, offline, longest, heeds_claims=runner.on_gpu)

        def load_draft(draft: Model) -> tuple[ModelRunner, ChatTokenizer]:
            return drafts.load(beside(draft, model, checkpoint))

        inside = RunningTarget(
            runner, self.scheduler.state_of, self.runtime, checkpoint, model.cache, offline
        )
        self.target = Target(name, runner.vocab_size, tokenizer, load_draft, inside)
        find_draft = functools.partial(
            automatic_draft, checkpoint, tokenizer, model, offline, settings.confirm
        )
        shipped = Shipped(checkpoint, model, offline, settings.confirm)
        self.active = ActiveDrafters(self.target, find_draft, self.worker.call, shipped)
        self.chosen: Chosen = []  # for requests that name no drafters of their own
        self.memory_files: MemoryFiles | None = None  # if one of those is lookup, with a memory
        self._is_planned = settings.draft_tokens is None
        self.scheduler.on_end = self._note_end

    def choose(self, drafters: Drafters) -> Chosen:
        if self.runner.compatibility.undo is Undo.NONE:
            listed(drafters)  # none is used, but a wrong name is still refused
            return []
        return self.active.choose(drafters)

    def use(self, drafters: Drafters) -> None:
        self.chosen = self.choose(drafters)
        for each, _ in self.chosen:
            if isinstance(each, Lookup) and each.memory:
                self.memory_files = MemoryFiles(each.earlier_texts, self.target, self.worker.call)
        if drafters == "auto" and self._model.loaded is None:
            note_use(self._model.cache, self._checkpoint, [each.name for each, _ in self.chosen])

    def close(self, reason: str) -> None:
        self.worker.close(reason)
        if self._stored:
            self._stored.write()
        self.runner.forget()
        self.runtime.close()
        self.scheduler.on_end = None  # without this reference cycle, the weights go at once

    def _note_end(self, sequence: RequestSequence, result: Result | None) -> None:
        """Let a request that has ended help later ones."""
        if sequence.ends is not ANYWHERE:
            self.recent_answers.add(sequence)
        if result:
            if self._stored:
                self._stored.note_answer()
            if self._is_planned and sequence.ran_alone:
                self.active.note_answer(sequence.metrics, sequence.all_drafters)
            self._expect_next_turn(sequence, result)
        if self._keep_instructions and sequence.instructions:  # as a job, so that no reader waits
            self.worker.submit(functools.partial(self._keep_instructions, sequence))

    def _expect_next_turn(self, answered: RequestSequence, result: Result) -> None:
        request = answered.request
        is_continued = (request.chat_template_kwargs or {}).get(CONTINUE)
        is_wanted = request.read_ahead and request.cache_prompt and not is_continued
        if is_wanted and is_chat(request.prompt):
            chat = list(request.prompt)  # the caller is about to add to it
            make = functools.partial(self.admission.next_turn, answered, chat, result)
            self.scheduler.ahead.add_next_turn(answered.salt, make)


def _check_context(asked: int | None, name: str, held: int) -> None:
    if asked and 0 < held < asked:
        raise OutriderError(f"max_context is {asked:,}, but {name} holds {held:,} tokens.")


def _note_ollamas_like(checkpoint: Checkpoint) -> None:
    if not checkpoint.is_downloaded():
        for each in ollama_models():
            if checkpoint.name in each.origins:
                log.warning("Ollama has this model already. To use that, name %s.", each.source)


def _note_template(model: Model, checkpoint: Checkpoint, template: ChatTemplate) -> None:
    """Plain text needs no template, so a broken one does not keep the model from loading."""
    if not checkpoint.is_downloaded() and (problem := template.problem()):
        log.warning("%s Chats with %s will fail.", problem, checkpoint.short_name)
    elif model.think is not None and not template.can_switch_thinking():
        log.warning(
            "%s has no switch for thinking, so think changes nothing.", checkpoint.short_name
        )
