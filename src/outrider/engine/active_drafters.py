"""An engine's drafters: what `auto` means, and loading each of them once."""

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from outrider.drafters.forms import Form, split_list
from outrider.drafters.learned.assistant import Assistant
from outrider.drafters.learned.heads import Heads
from outrider.drafters.learned.mtp import Mtp
from outrider.drafters.learned.trained import trained_heads
from outrider.drafters.model import DraftModel
from outrider.drafters.model.self_draft import SelfDraft
from outrider.drafters.protocol import Drafter, Target, variants_of
from outrider.drafters.registry import drafter_class, known_drafters, parse_drafter
from outrider.errors import OutriderError, first_line
from outrider.models.checkpoint import Checkpoint
from outrider.pairing.automatic import Draft
from outrider.pairing.general import Trial
from outrider.pairing.shipped import Shipped
from outrider.runners.abilities import HasHiddenStates
from outrider.speculation.drafter import ReadsPrompt, ReviewsLogits, Text, ability_of, methods_of
from outrider.speculation.metrics import Metrics
from outrider.speculation.planner.extra_rows import AddsRows

log = logging.getLogger("outrider")

_LEAD_IN = 8  # tokens of the prompt that are remembered with an answer, so that its start is found

Drafters = str | Drafter | Sequence[str | Drafter]

Chosen = list[tuple[Drafter, str]]  # each with the reason that it is there


def listed(drafters: Drafters) -> list[str | Drafter]:
    """Flatten and check a choice of drafters, without loading any."""
    items: list[str | Drafter] = []
    for item in drafters if isinstance(drafters, list | tuple) else [drafters]:
        if not isinstance(item, str | Drafter):
            known = ", ".join(known_drafters())
            raise OutriderError(f"A drafter is a Drafter object or one of {known}; not {item!r}.")
        items += split_list(item) if isinstance(item, str) else [item]
    for item in items:
        if isinstance(item, str) and item not in ("auto", "none"):
            parse_drafter(item)
    if "none" in items and len(items) > 1:
        raise OutriderError("none means no drafter at all, so it cannot be listed with others.")
    return [] if items == ["none"] else items


def needs_native(drafters: Drafters, target: Checkpoint, cache: Path) -> bool:
    """Tell whether a drafter is named that reads more of the target than llama.cpp shows."""
    named = (item for item in listed(drafters) if item != "auto")
    for each in (parse_drafter(item) if isinstance(item, str) else item for item in named):
        is_own_mtp = isinstance(each, Mtp) and each.is_published_with(target, cache)
        if isinstance(each, Heads | SelfDraft) and not is_own_mtp:
            return True
    return False


def release_text(drafters: Sequence[Drafter], text: Text) -> None:
    _tell(drafters, lambda drafter: drafter.release(text))


def remember_answer(drafters: Sequence[Drafter], text: Text) -> None:
    # As plain numbers, or a drafter's memory would keep each image's vectors.
    answer, salt = list(map(int, text.tokens[max(0, text.prompt_length - _LEAD_IN) :])), text.salt
    _tell(
        drafters, lambda d: d.observe(answer) if salt is None else d.observe_privately(answer, salt)
    )


def _tell(drafters: Sequence[Drafter], call: Callable[[Drafter], None]) -> None:
    for drafter in drafters:
        try:
            call(drafter)
        except Exception as error:  # a drafter may cost time, but never a request
            log.warning("The drafter %s failed: %s.", drafter.name, first_line(error))


class ActiveDrafters:
    def __init__(
        self,
        target: Target,
        find_draft: Callable[[bool], Draft],
        on_drafters_thread: Callable[[Callable[[], None]], None] = lambda job: job(),
        shipped: Shipped | None = None,
    ) -> None:
        """`find_draft` is told whether the target's own makers supply a drafter that is at hand."""
        self._shipped = shipped
        self._on_drafters_thread = on_drafters_thread
        self._target = target
        self._find_draft = find_draft
        self._by_text: dict[str, Drafter] = {}
        # By family and name. The references are weak, so one that served a single request can go.
        self._loaded = weakref.WeakValueDictionary[tuple[Hashable, str], Drafter]()
        self._auto: Chosen = []
        self._trial: tuple[Trial, set[str]] | None = None  # and the names of the draft's variants
        self._loading = threading.Lock()

    @property
    def loaded(self) -> list[Drafter]:
        with self._loading:
            return list(self._loaded.values())

    @property
    def _shows_states(self) -> bool:
        return isinstance(self._target.host and self._target.host.runner, HasHiddenStates)

    def choose(self, drafters: Drafters) -> Chosen:
        by_name: dict[str, tuple[Drafter, str]] = {}
        with self._loading:
            for item in listed(drafters):
                chosen = self._automatic() if item == "auto" else [(self._load(item), "as asked")]
                for drafter, reason in chosen:
                    if by_name.setdefault(drafter.name, (drafter, reason))[0] is not drafter:
                        raise OutriderError(
                            f"Two drafters are named {drafter.name}. Drop one, or rename it."
                        )
        return [
            (variant, why) for drafter, why in by_name.values() for variant in variants_of(drafter)
        ]

    def note_answer(self, metrics: Metrics, drafters: Sequence[Drafter]) -> None:
        """Count an answer that ran alone towards the general draft's trial."""
        if self._trial and self._trial[1] & {drafter.name for drafter in drafters}:
            self._trial[0].note(metrics, self._trial[1])

    def _automatic(self) -> Chosen:
        if not self._auto:
            lookup, shipped = self._load("lookup"), self._shipped_drafters()
            # One from elsewhere may not pay, so the planner gets a draft model to compare it with.
            has_own = any(isinstance(drafter, Mtp | Assistant) for drafter, _ in shipped)
            try:
                draft, reason, trial = self._find_draft(has_own)
                chosen = [(lookup, "needs nothing" if draft or shipped else reason)]
                chosen += [(self._load(DraftModel(draft)), reason)] if draft else []
                if trial:
                    self._trial = trial, {variant.name for variant in variants_of(chosen[1][0])}
            except OutriderError as error:
                log.warning("Going on without a draft model. %s", error)
                chosen = [(lookup, "needs nothing")]
            self._auto = chosen + shipped + self._trained_heads()
        return self._auto

    def _shipped_drafters(self) -> Chosen:
        if self._shipped is None:
            return []
        chosen, what = [], "a drafter of its own"
        try:
            for candidate in self._shipped.wanted():
                if candidate.source and not self._shows_states:
                    continue
                what = candidate.form
                self._shipped.check_download(candidate)
                chosen.append((self._load(candidate.form), candidate.reason))
        except OutriderError as error:
            log.warning("Going on without %s. %s", what, error)
        return chosen

    def _trained_heads(self) -> Chosen:
        host = self._target.host
        if host and self._shows_states and (found := trained_heads(host.cache, host.checkpoint)):
            try:
                heads = drafter_class(found[0]).from_form(Form(found[0], str(found[1]), {}))
                heads.name = "trained mtp" if found[0] == "mtp" else found[0]  # beside its own
                return [(self._load(heads), f"trained for {self._target.name}")]
            except OutriderError as error:
                log.warning("Going on without the trained heads. %s", error)
        return []

    def _load(self, item: str | Drafter) -> Drafter:
        if isinstance(item, str):
            if item not in self._by_text:
                self._by_text[item] = self._load(parse_drafter(item))
            return self._by_text[item]
        if self._loaded.get((item.family, item.name)) is not item:
            item.prefetch_weights(self._target)
            self._on_drafters_thread(functools.partial(item.load, self._target))
            self._loaded.update(
                {(each.family, each.name): each for each in (item, *variants_of(item))}
            )
            if why := self._hindrance(item):
                log.warning("The drafter %s will guess less than it could: %s.", item.name, why)
        return item

    def _hindrance(self, drafter: Drafter) -> str | None:
        """Say why one of a drafter's abilities goes unused, if any does."""
        host = self._target.host
        for ability in (ReadsPrompt, AddsRows):
            methods = {name: hasattr(drafter, name) for name in methods_of(ability)}
            if any(methods.values()) and not all(methods.values()):
                return f"it needs all or none of {' and '.join(methods)}"
        if ability_of(drafter, AddsRows) and not (host and host.runner.compatibility.trees):
            return f"{self._target.name} verifies only chains, which have no place for extra rows"
        if ability_of(drafter, ReviewsLogits) and not host:
            return "another engine shows no logits"
        return None
