"""A tokenizer with its chat template: from a conversation to tokens."""

import functools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Self

from outrider.chat import modelfile
from outrider.chat.boundaries import SAMPLE_CHATS, Boundaries
from outrider.chat.fitting import Fitting
from outrider.chat.markers import Markers, unguarded
from outrider.chat.replies.dialect import Dialect
from outrider.chat.replies.forms import ID, KEY, NAME
from outrider.chat.replies.varying import usual
from outrider.chat.template import GREETING, ChatTemplate, Message, Variables, template_sources
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.models.text.tokenizer import Tokenizer, encoding_errors, find_tokenizer


class ChatTokenizer(Tokenizer):
    def __init__(
        self, path: Path, model: Model | None = None, gguf: Checkpoint | None = None
    ) -> None:
        """`model` has the user's choices for the template."""
        super().__init__(path, gguf)
        model = model or Model(path)
        sources = template_sources(model.chat_template, self._config)
        if own := gguf and gguf.ollama:
            sources = sources if model.chat_template else modelfile.templates_of(own, sources)
            sources = modelfile.with_opening(own, sources)
        self.template = ChatTemplate(sources, self._roles, model.think, model.day)
        self._last_chat: tuple[str, list[int]] = "", []  # several answers may share one prompt

    @classmethod
    def load(
        cls, model: Model, checkpoint: Checkpoint, offline: bool, convert: bool = False
    ) -> Self:
        path = find_tokenizer(model, checkpoint, offline, convert)
        return cls(path, model, checkpoint if checkpoint.gguf else None)

    @functools.cached_property
    def dialect(self) -> Dialect:
        described = self._config.section("response_template").values
        return Dialect(self.template, lambda text: self.token_spelt(text) is not None, described)

    @functools.cached_property
    def fitting(self) -> Fitting:
        return Fitting(self.template, self.dialect)

    @functools.cached_property
    def boundaries(self) -> Boundaries:
        return Boundaries(self.template, self.encode, self._markers.__contains__)

    def marks(self, with_calls: bool) -> set[str]:
        """Return the special tokens with which the model marks its thinking, and its calls."""
        forms = f"{self.dialect.thinking}{self.dialect.calls if with_calls else None}"
        return set(map(self.spelling, self.special_tokens_in(forms)))

    def render(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        return unguarded(self.render_guarded(messages, variables))

    def render_guarded(
        self, messages: Sequence[Message], variables: Variables | None = None
    ) -> str:
        """Render a conversation for `encode_guarded`, so that what users wrote stays text."""
        try:
            return self._markers.guarded(self.template.render, messages, variables or {})
        except RecursionError as error:
            raise OutriderError("The messages are nested too deeply.") from error

    def encode_guarded(self, text: str, *, opening: bool = True) -> list[int]:
        last, tokens = self._last_chat
        if text != last:
            with encoding_errors(unguarded(text)):
                tokens = self._markers.encode(text)
            self._last_chat = text, tokens
        return list(self._opened(tokens) if opening else tokens)

    @functools.cached_property
    def _markers(self) -> Markers:
        """The special tokens, and any others that part a chat's turns, as DeepSeek's do."""
        chat = "<tool_call></tool_call><tool_response></tool_response>"
        chat += "".join(map(self.template.attempt, SAMPLE_CHATS))

        def parts_turns(spelling: str) -> bool:
            return spelling in chat and spelling[0] in "<[" and "think" not in spelling.lower()

        added = self._added.items()
        markers = {t: a.content for t, a in added if a.special or parts_turns(a.content)}
        return Markers(self._inner, self.copy, markers, self._reply_marks(markers.values()))

    def _reply_marks(self, markers: Collection[str]) -> set[str]:
        """Return the texts with which the model marks its thinking and its calls.

        Some hold a marker that also parts turns, as gpt-oss's `<|end|><|start|>assistant` does.
        Such a one counts only in that whole text, so it can never open another role's turn.
        """
        chats = [{"role": "system", "content": "."}, *GREETING], GREETING
        turns = "".join(self.template.attempt(chat, add_generation_prompt=False) for chat in chats)
        thinking = self.dialect.thinking
        own = (thinking.open, thinking.close, thinking.answer) if thinking else ()
        marks = {usual(mark) for mark in own if mark}
        for form in _texts_in((self.dialect.thinking, self.dialect.calls)):
            for text in re.split(f"{NAME}|{KEY}|{ID}", usual(form)):
                held = [marker for marker in markers if marker in text]
                marks.update(text if marker in turns else marker for marker in held)
        return marks


def _texts_in(form: object) -> Iterator[str]:
    if isinstance(form, str):
        yield form
    for field in form if isinstance(form, tuple) else ():
        yield from _texts_in(field)
