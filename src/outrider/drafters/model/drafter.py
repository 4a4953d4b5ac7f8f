"""`model:ID`: a small model guesses for the large one, whatever its tokenizer."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from outrider.chat.tokenizer import ChatTokenizer
from outrider.drafters.forms import Form, parameters_of, typed
from outrider.drafters.model.cross_vocabulary import ThroughSharedTokens, ThroughText, Translation
from outrider.drafters.model.retokenising import RetokenisedText, SameTokens
from outrider.drafters.model.state import DraftState
from outrider.drafters.protocol import Drafter, Target
from outrider.errors import OutriderError
from outrider.models.model import Model, Source
from outrider.models.text.vocabulary import Relation, Vocabulary, VocabularyMap
from outrider.runners.protocol import ModelRunner
from outrider.speculation.drafter import Ask, Guess, Text


class _Loaded(NamedTuple):
    runner: ModelRunner
    tokenizer: ChatTokenizer
    vocab_size: int  # the tokens that both models have, if the vocabulary is the same
    mapping: VocabularyMap | None  # if it is not


class DraftModel(Drafter):
    """Guesses with a smaller model, which adds the request's own noise when it is sampled.

    Args:
        model: A hub name, a folder or a `Model`.
        via: "text" or "shared". By default, if the vocabularies differ, the planner tries both.
    """

    name = "model"

    def __init__(self, model: Model | Source, *, via: str | None = None) -> None:
        if via not in (None, "text", "shared"):
            raise OutriderError(f"via must be text or shared, not {via!r}.")
        self.model = model if isinstance(model, Model) else Model(model)
        self.via = via
        self.name = self._named(via)
        self._fetched: tuple[Target, ModelRunner, ChatTokenizer] | None = None
        self._variants: list[Drafter] = []
        self._translation: Translation | None = None

    @classmethod
    def from_form(cls, form: Form) -> Self:
        options = typed(form, parameters_of(Model)[1] | parameters_of(cls)[1])
        if not form.argument:
            raise OutriderError("The model drafter needs a hub name or a folder. Write model:ID.")
        via = options.pop("via", None)
        return cls(Model(form.argument, **options), via=via)

    @classmethod
    def usage(cls) -> str:
        return "model:ID(via=, and every option of Model)"

    def __str__(self) -> str:
        options = {name: getattr(self.model, name) for name in parameters_of(Model)[1]}
        return self._written(options | {"via": self.via})

    def prefetch_weights(self, target: Target) -> None:
        if self._translation or self._variants:
            raise OutriderError(f"This {self.name} serves another engine. Make a new one.")
        if self._fetched is None or self._fetched[0] is not target:
            self._fetched = target, *target.load_model(self.model)

    def load(self, target: Target) -> None:
        self.prefetch_weights(target)
        assert self._fetched is not None
        (_, runner, tokenizer), self._fetched = self._fetched, None
        vocab_size, mapping = min(tokenizer.size, runner.vocab_size, target.vocab_size), None
        if self.via == "text" or not tokenizer.has_vocabulary_of(target.known_tokenizer):
            draft = Vocabulary(tokenizer, runner.vocab_size)
            mapping = VocabularyMap(Vocabulary(target.known_tokenizer, target.vocab_size), draft)
            if not mapping.in_common:
                raise OutriderError(
                    f"{self.model.name} has no token in common with {target.name}, so it cannot "
                    "draft for it. Choose another draft model."
                )
        self._use(_Loaded(runner, tokenizer, vocab_size, mapping))

    def _use(self, loaded: _Loaded) -> None:
        self._runner, self._tokenizer, self._vocab_size, self._map = loaded
        differs = self._map is not None and self._map.relation is Relation.DIFFERENT
        self._as_text = differs or self.via == "text"
        if differs and self.via is None:
            for via in ("shared", "text"):
                variant = DraftModel(self.model, via=via)
                variant.family = self.family  # so they share what the model has read
                variant._use(loaded)
                self._variants.append(variant)
        elif self._map and self.via == "text":
            self._translation = ThroughText(self._runner, self._map)
        else:
            self._translation = ThroughSharedTokens(self._runner, self._vocab_size, self._map)

    def variants(self) -> list[Drafter]:
        return self._variants or [self]

    def backlog(self, text: Text) -> int:
        return self._followed(text).backlog()

    def catch_up(self, text: Text) -> None:
        self._followed(text).catch_up()

    def guess_many(self, asks: Sequence[Ask]) -> list[list[Guess]]:
        assert self._translation is not None
        return self._translation.guesses([(self._followed(ask.text), ask) for ask in asks])

    def forget(self) -> None:
        self._runner.forget()

    def open_sequence(self, text: Text) -> DraftState:
        if self._map and self._as_text:
            return DraftState(self._runner, text, RetokenisedText(text, self._map, self._tokenizer))
        return DraftState(self._runner, text, SameTokens(text, self._vocab_size, self._map))

    def _followed(self, text: Text) -> DraftState:
        state: DraftState = self.sequence_state(text)
        state.follow()
        return state

    def _named(self, via: str | None) -> str:
        return self._written({"weights": self.model.weights, "via": via})

    def _written(self, options: dict[str, object]) -> str:
        chosen = {name: value for name, value in options.items() if value}
        return str(Form("model", self.model.name, chosen))
