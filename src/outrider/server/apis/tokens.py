"""`/tokenize`, `/detokenize` and `/tokenizer_info`, with the fields of both vLLM and llama.cpp."""

import abc
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from outrider.server.apis import fields as f
from outrider.server.apis.openai.chat import Message, Tool, chat_of, toolbox_of
from outrider.server.errors import ApiError, Json, blamed


class Question(f.Body, abc.ABC):
    """The body of a request that is answered without running the model."""

    @abc.abstractmethod
    def answer(self, served: f.Served) -> Json: ...


class TokenizeBody(Question):
    prompt: str | None = None
    content: str | None = None
    messages: f.Items[Message] = []
    tools: f.Items[Tool] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: Annotated[
        bool | None, Field(validation_alias=AliasChoices("add_special_tokens", "add_special"))
    ] = None

    def answer(self, served: f.Served) -> Json:
        engine, text = served.engine, self.content if self.prompt is None else self.prompt
        if (text is None) != bool(self.messages):
            raise ApiError("Give one of prompt, content and messages.", "prompt")
        # vLLM opens a `prompt` with the begin token by default, and llama.cpp a `content` not.
        asked = self.add_special_tokens
        with blamed("messages" if text is None else "prompt"):
            if text is None:
                tokens = engine.encode(
                    chat_of(self.messages),
                    chat_template_kwargs=self.chat_template_kwargs,
                    tools=toolbox_of(self.tools).request_fields("auto")["tools"],
                )
            else:
                opening = self.content is None if asked is None else asked
                tokens = engine.tokenizer.encode(text, opening=opening)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": engine.max_context}


class DetokenizeBody(Question):
    tokens: f.List[int]

    def answer(self, served: f.Served) -> Json:
        tokenizer = served.engine.tokenizer
        with blamed("tokens"):
            pieces = map(tokenizer.spelt_bytes, served.engine.encode(self.tokens))
        text = b"".join(pieces).decode(errors="replace")
        text = text.removeprefix(" ") if tokenizer.pads_first_word else text
        return {"prompt": text, "content": text}


class TokenizerInfo(Question):
    def answer(self, served: f.Served) -> Json:
        tokenizer = served.engine.tokenizer
        roles = "bos_token", "eos_token", "pad_token"
        tokens = {role: tokenizer.token_for(role) for role in roles}
        named = {role: tokenizer.spelling(t) for role, t in tokens.items() if t is not None}
        return named | {"chat_template": served.engine.chat_template}
