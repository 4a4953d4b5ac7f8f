"""Turning what the user gave into tokens that the target can read."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from outrider.chat.images import PICTURES, with_marks
from outrider.chat.markers import unguarded
from outrider.chat.template import Message, Variables
from outrider.chat.tokenizer import ChatTokenizer
from outrider.engine.prompt.images import ChatImages, Pictures, check_images_are_whole
from outrider.engine.request import Client, Prompt, Request, is_chat
from outrider.errors import OutriderError, PromptTooLong, whole_number
from outrider.image_tokens import ImageToken, has_images
from outrider.models.text import long_texts

_SLICE = 50_000  # characters that are counted at once, to find out early that a text is too long
_MARK = "\x00end of the answer\x00"


def token_ids(name: str, tokens: Iterable[int], model_name: str, vocab_size: int) -> list[int]:
    if isinstance(tokens, np.ndarray):
        tokens = tokens.tolist()
    if not isinstance(tokens, Sequence) or isinstance(tokens, bytes):
        raise OutriderError(f"{name} must be text or a list, not {reprlib.repr(tokens)}.")
    last, label = vocab_size - 1, f"A token id for {model_name}"
    return [
        token
        if type(token) in (int, ImageToken) and 0 <= token <= last
        else whole_number(label, token, 0, last)
        for token in tokens
    ]


@dataclass(frozen=True)
class Encoder:
    model_name: str
    tokenizer: ChatTokenizer
    vocab_size: int
    max_context: int
    images: ChatImages | None = None  # if the model sees

    def with_pictures(self, request: Request) -> Request:
        """Read a chat's images once, as it will be rendered several times."""
        if not (self.images and is_chat(request.prompt)):
            return request
        return replace(request, prompt=self.images.read(request.prompt, _salt(request)))

    def image_rows(self, request: Request, message: Message) -> int:
        """Count the tokens of the images in a message that `with_pictures` has read."""
        if not self.images:
            return 0
        vision, salt = self.images.vision, _salt(request)
        return sum(len(vision.tokens(picture, salt)) for picture in with_marks([message])[1])

    def fitted(self, request: Request, instead: Prompt | None = None) -> tuple[Prompt, Variables]:
        """Return a request's prompt, or another `instead`, and its variables.

        A chat's are as its template needs them.
        """
        tools, prompt = request.checked_tools, request.prompt if instead is None else instead
        if is_chat(prompt):
            offered, variables = tools.offered if tools else (), request.chat_template_kwargs
            if not isinstance(variables, Mapping | None):
                raise OutriderError("chat_template_kwargs must be a mapping of names to values.")
            if self.images:
                prompt, pictures = with_marks(self.images.read(prompt, salt := _salt(request)))
                if pictures:
                    variables = {**(variables or {}), PICTURES: Pictures(pictures, salt)}
            return self.tokenizer.fitting.fitted(prompt, variables, offered)
        if tools:
            raise OutriderError("tools need a prompt that is a list of messages.", field="tools")
        return prompt, {}

    def encode(self, prompt: Prompt, variables: Variables) -> list[int]:
        """Encode what `fitted` has returned."""
        if is_chat(prompt):
            text = self.tokenizer.render_guarded(prompt, variables)
            return self._rendered_tokens(text, variables, opening=True)
        return self._plain_tokens(prompt, opening=True)

    def encode_to_answer(self, prompt: Prompt, variables: Variables) -> list[int]:
        """Encode a prompt that must fit. Of one that is far too long, only a part is encoded."""
        if is_chat(prompt):
            self._check_length(unguarded(self.tokenizer.template.render(prompt, variables)))
        elif isinstance(prompt, str):
            self._check_length(prompt)
        tokens = self.encode(prompt, variables)
        if has_images(tokens):
            if not self.images:
                raise OutriderError(
                    f"The tokens hold an image, which {self.model_name} cannot read."
                )
            check_images_are_whole(tokens)
        self.check_fits(tokens)
        return tokens

    def encode_after(
        self, earlier: Sequence[int], prompt: Prompt, variables: Variables | None = None
    ) -> list[int]:
        """Encode a part that continues the earlier tokens, if there are any."""
        request = Request(prompt, chat_template_kwargs=variables)
        if not earlier:
            return self.encode(*self.fitted(request))
        if not is_chat(prompt):
            return self._plain_tokens(prompt, opening=False)
        # A template only writes whole conversations. So write one, and keep what follows a mark.
        before = [{"role": "user", "content": "."}, {"role": "assistant", "content": _MARK}]
        chat, variables = self.fitted(request, [*before, *prompt])
        whole = self.tokenizer.render_guarded(cast(Sequence[Message], chat), variables)
        tokens = self._rendered_tokens(whole.partition(_MARK)[2], variables, opening=False)
        turn_has_ended = tokens[:1] == [earlier[-1]]
        return tokens[1:] if turn_has_ended else tokens

    def loose_tokens(self, name: str, text: str | Sequence[int]) -> list[int]:
        """Encode text that only drafters read."""
        tokens = self.tokenizer.encode(text) if isinstance(text, str) else text
        return list(map(int, self.token_ids(name, tokens)))

    def token_ids(self, name: str, tokens: Iterable[int]) -> list[int]:
        return token_ids(name, tokens, self.model_name, self.vocab_size)

    def check_characters(self, name: str, text: str) -> None:
        long_texts.check_characters(name, text, self.model_name, self.max_context)

    def check_fits(self, tokens: Sequence[int]) -> None:
        if not tokens:
            raise OutriderError("The prompt is empty. Give the model something to continue.")
        if (excess := len(tokens) + 1 - self.max_context) > 0:
            raise PromptTooLong(
                f"The prompt has {len(tokens):,} tokens, but {self.model_name} holds "
                f"{self.max_context:,} with its answer. Shorten it by {excess:,} or more.",
                len(tokens),
                self.max_context,
            )

    def _check_length(self, text: str) -> None:
        """Count slices of a text that has too many characters to be likely to fit."""
        self.check_characters("The prompt", text)
        counted, ends = 0, range(_SLICE, len(text), _SLICE)
        for end in ends if len(text) > 2 * self.max_context else ():
            counted += len(self.tokenizer.encode(text[end - _SLICE : end])) - 8  # a cut adds some
            if counted > self.max_context:
                estimate = counted * len(text) // end
                raise PromptTooLong(
                    f"The prompt has about {estimate:,} tokens, but {self.model_name} holds "
                    f"{self.max_context:,} with its answer. Shorten it.",
                    estimate,
                    self.max_context,
                )

    def _plain_tokens(self, prompt: Any, opening: bool) -> list[int]:
        if isinstance(prompt, str):
            self.check_characters("The prompt", prompt)
            prompt = self.tokenizer.encode(prompt, opening=opening and bool(prompt))
        return self.token_ids("A prompt", prompt)

    def _rendered_tokens(self, text: str, variables: Variables, opening: bool) -> list[int]:
        self.check_characters("The prompt", unguarded(text))
        if self.images and isinstance(pictures := variables.get(PICTURES), Pictures):
            return self.token_ids("A prompt", self.images.encode(text, pictures, opening))
        return self.token_ids("A prompt", self.tokenizer.encode_guarded(text, opening=opening))


def _salt(request: Request) -> str:
    return ascii(salt.salt if isinstance(salt := request.cache_salt, Client) else salt)
