"""`/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, model_validator

from outrider.chat.replies.parts import text_of
from outrider.chat.template import CONTINUE
from outrider.engine.answer.results import Chunk
from outrider.engine.answer.stream import Stream
from outrider.engine.request import Request
from outrider.server.apis import fields as f
from outrider.server.apis.choices import NO_LIMIT, ChoicesReply, WithChoices
from outrider.server.apis.logprobs import Logprobs
from outrider.server.apis.reply import Events, Reply, new_id
from outrider.server.errors import ApiError, Json

Limit = f.Count | Literal[-1]


class CalledFunction(f.Open):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(f.Open):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(f.Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | f.Items[f.Part] | None = None
    name: str | None = None
    tool_calls: f.Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: Annotated[
        str | None, Field(validation_alias=AliasChoices("reasoning_content", "reasoning"))
    ] = None
    refusal: str | None = None
    images: f.Refused = None
    audio: f.Refused = None
    function_call: f.Refused = None

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")
        return self

    def for_template(self) -> Json:
        values = self.model_dump(
            include={"role", "name", "tool_call_id", "reasoning_content"}, exclude_none=True
        )
        values["content"] = f.text_of(self.content or self.refusal or "")
        calls = [
            f.function_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls
        ]
        return values | ({"tool_calls": calls} if calls else {})


class Function(f.Open):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(f.Typed):
    WHAT = "a tool"
    TYPES = ("function",)

    type: Literal["function"]
    function: Function


class ChatBody(f.Chatting, WithChoices):
    messages: Annotated[f.Items[Message], Field(min_length=1)]
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: f.Alternatives | None = None
    tools: f.Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: f.Effort | None = None
    reasoning: f.Reasoning = f.Reasoning()  # as in OpenRouter
    enable_thinking: Annotated[
        bool | None, Field(validation_alias=AliasChoices("enable_thinking", "think"))
    ] = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: f.List[Literal["text"]] = []

    def translated(self, served: f.Served) -> list[Request]:
        limits = {self.max_tokens, self.max_completion_tokens} - {None, NO_LIMIT}
        if len(limits) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        sampling = self._sampling(
            served.engine,
            max_tokens=next(iter(limits), None),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            **self._shared_options(),
        )
        switches = self.model_dump(
            include={CONTINUE, "add_generation_prompt", "enable_thinking"}, exclude_unset=True
        )
        choice = self.tool_choice
        return self._requests(
            [[message.for_template() for message in self.messages]],
            sampling,
            served,
            chat_template_kwargs=self._variables(
                served.engine, self.reasoning_effort or self.reasoning.effort
            )
            | switches,
            tools=[tool.model_dump(exclude_unset=True) for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else choice.model_dump(),
            parallel_tool_calls=self.parallel_tool_calls,
            **self._shared_fields(),
        )

    def reply(
        self, served: f.Served, requests: Sequence[Request], streams: Sequence[Stream]
    ) -> Reply:
        return ChatReply(served, self, requests, streams)


class ChatReply(ChoicesReply):
    ID, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        served: f.Served,
        body: ChatBody,
        requests: Sequence[Request],
        streams: Sequence[Stream],
    ) -> None:
        super().__init__(served, body, requests, streams)
        self._calls = [0] * len(streams)  # so far, by choice
        tokenizer = served.engine.tokenizer
        self._logprobs = Logprobs(served.engine, tokenizer.marks(with_calls=bool(body.tools)))

    def opening(self) -> Events:
        for index in range(len(self.streams)):
            blank = {"index": index, "logprobs": None, "finish_reason": None}
            yield self._event([blank | {"delta": {"role": "assistant", "content": ""}}])

    def _choice(self, index: int, chunk: Chunk, whole: bool) -> Json:
        calls = self._call_deltas(index, chunk)
        said = {
            "content": text_of(chunk.parts, "content"),
            "reasoning_content": text_of(chunk.parts, "reasoning"),
            "tool_calls": calls,
        }
        said = {name: value for name, value in said.items() if value}
        has_called = self._calls[index] and chunk.finish_reason == "stop"
        has_called = has_called and self.streams[index].result().stop_string is None
        choice: Json = {"index": index, "logprobs": None}
        choice["finish_reason"] = "tool_calls" if has_called else chunk.finish_reason
        if self._sampling.logprobs is not None:
            choice["logprobs"] = self._logprobs.for_chat(chunk.logprobs or ())
        if not whole:
            return choice | {"delta": said}
        for call in calls:
            del call["index"]
        blank = {"role": "assistant", "content": None if calls else "", "refusal": None}
        return choice | {"message": blank | said}

    def _call_deltas(self, index: int, chunk: Chunk) -> list[Json]:
        deltas: dict[int, Json] = {}
        for kind, text in chunk.parts:
            if kind == "call":
                deltas[self._calls[index]] = f.function_call(new_id("call_")[:29], text, "")
                self._calls[index] += 1
            elif kind == "arguments":
                delta = deltas.setdefault(self._calls[index] - 1, {"function": {}})
                delta["function"]["arguments"] = text
        return [{"index": number} | delta for number, delta in deltas.items()]
