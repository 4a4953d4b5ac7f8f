"""Ollama's `/api/chat` and `/api/generate`."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from outrider.chat.infill import infill
from outrider.chat.model_defaults import stops_apart
from outrider.chat.template import CONTINUE
from outrider.engine.request import FollowUp, Prompt, Request
from outrider.models.ollama_store import USUAL_SAMPLING
from outrider.sampling.options import Sampling
from outrider.server.apis import fields as f
from outrider.server.apis import foreign
from outrider.server.apis.content import sent_image, text_part
from outrider.server.apis.ollama.replies import ChatReply, GenerateReply, head
from outrider.server.apis.openai import chat
from outrider.server.apis.reply import Reply, not_empty
from outrider.server.errors import ApiError, Json, blamed

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = rf"(\d{{1,15}}(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)})"
_LONGEST = 1e9  # seconds


def seconds_of(duration: object) -> float:
    """Read a number of seconds, or one of Go's durations, such as "1h30m"."""
    text = str(duration)[:100]
    if re.fullmatch(rf"[-+]?({_SPAN})+", text):
        seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_SPAN, text))
        return -1 if text.startswith("-") else min(seconds, _LONGEST)
    if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", text):
        return min(float(text), _LONGEST)
    raise ValueError('it must be seconds, or a duration such as "5m"')


class KeepsAlive(f.Body):
    IS_OLLAMAS = True

    keep_alive: Annotated[float, BeforeValidator(seconds_of)] | None = None

    @property
    def idle_seconds(self) -> float | None:
        return self.keep_alive


class OllamaBody(KeepsAlive, f.Chatting):
    """As in Ollama, fields and options that are not known are ignored."""

    OWN_NAMES = {"max_tokens": "num_predict", "response_format": "format"}

    stream: bool = True
    max_tokens: Annotated[int, Field(ge=-1)] = -1
    stop: str | f.List[str] = []
    response_format: dict[str, Any] | None = None
    think: bool | f.Effort | None = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: f.Alternatives = 0

    @model_validator(mode="before")
    @classmethod
    def _with_our_names(cls, values: Any) -> Any:
        if isinstance(values, dict):
            keep_alive = values.get("keep_alive")
            foreign.rename_as_openais(values)
            values |= {} if keep_alive is None else {"keep_alive": keep_alive}
        return values

    def _request(
        self, prompt: Prompt, served: f.Served, ends: Sequence[int], **own: Any
    ) -> Request:
        engine, defaults = served.engine, served.engine.default_sampling
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        texts, markers = stops_apart(stop, engine.tokenizer)
        unset = {name: v for name, v in USUAL_SAMPLING.items() if getattr(self, name) is None}
        body = self.model_copy(update=unset) if defaults.temperature is None else self
        if self.repeat_last_n < 0 and "repeat_last_n" in self.model_fields_set:
            body = body.model_copy(update={"repeat_last_n": engine.max_context})  # not the model's
        sampling: Sampling = body._sampling(
            engine,
            max_tokens=self.max_tokens if self.max_tokens > 0 else None,
            stop=texts or None,
            stop_tokens=[*markers, *ends],
            response_format=self.response_format,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return self._requests([prompt], sampling, served, **own)[0]

    def _chat_fields(self, served: f.Served, **switches: bool) -> Json:
        effort = self.think if isinstance(self.think, str) else None
        switches |= {"enable_thinking": self.think} if isinstance(self.think, bool) else {}
        return {
            "chat_template_kwargs": self._variables(served.engine, effort) | switches,
            "truncation": "auto" if self.truncate else "disabled",
        }


class Call(f.Open):
    id: str = ""
    function: chat.CalledFunction


class Message(f.Open):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str = ""
    thinking: str = ""
    images: f.Items[str] = []
    tool_calls: f.Items[Call] = []
    tool_name: str = ""
    tool_call_id: str = ""

    def for_template(self, field: str) -> Json:
        calls = [
            f.function_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls
        ]
        images = [sent_image(each, f"{field}images") for each in self.images]
        further = not_empty(reasoning_content=self.thinking, tool_calls=calls)
        further |= not_empty(name=self.tool_name, tool_call_id=self.tool_call_id)
        return {"role": self.role, "content": [*images, text_part(self.content)]} | further


class Tool(chat.Tool):
    type: str = "function"


class OllamaChatBody(OllamaBody):
    messages: f.Items[Message] = []
    tools: f.Items[Tool] = []

    def empty_answer(self, name: str, reason: str) -> Json | None:
        message = {"message": {"role": "assistant", "content": ""}}
        return None if self.messages else head(name, message, reason)

    def translated(self, served: f.Served) -> list[Request]:
        messages = [each.for_template(f"messages[{n}].") for n, each in enumerate(self.messages)]
        last = self.messages[-1]
        is_begun = last.role == "assistant" and not last.tool_calls
        own = self._chat_fields(served, **{CONTINUE: True} if is_begun else {})
        own |= chat.toolbox_of(self.tools).request_fields("auto")
        return [self._request(messages, served, (), **own)]

    def reply(self, started: f.Started) -> Reply:
        return ChatReply(started)


class GenerateBody(OllamaBody):
    PROMPT_FIELD = "prompt"

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: Literal[""] = ""
    raw: bool = False
    context: f.List[int] = []
    images: f.Items[str] = []

    def empty_answer(self, name: str, reason: str) -> Json | None:
        is_empty = not (self.prompt or self.suffix or self.images)
        return head(name, {"response": ""}, reason) if is_empty else None

    def translated(self, served: f.Served) -> list[Request]:
        engine = served.engine
        if self.raw and (self.system or self.context or self.images):
            raise ApiError("raw takes no system, context or images.", "raw")
        if self.images and (self.suffix or not engine.chat_template):
            raise ApiError("Images need a chat template, and no suffix.", "images")
        if self.suffix:
            with blamed("suffix"):
                filled = infill(engine.tokenizer, self.prompt, self.suffix)
            return [self._request(filled.prompt, served, filled.stop_tokens)]
        if self.raw or not engine.chat_template:
            return [self._request(self.prompt, served, ())]
        asked = Message(role="user", content=self.prompt, images=self.images).for_template("")
        messages = [*[{"role": "system", "content": self.system}] * bool(self.system), asked]
        if self.context and self.images:
            raise ApiError("Images cannot follow a context. Use /api/chat.", "context")
        request = self._request(messages, served, (), **self._chat_fields(served))
        if not self.context:
            return [request]
        with blamed("context"):
            return [FollowUp(**vars(request), earlier=engine.encode(self.context, check=True))]

    def reply(self, started: f.Started) -> Reply:
        return GenerateReply(started, has_context=not (self.raw or self.images))
