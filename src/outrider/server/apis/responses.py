"""The request of `/v1/responses`."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, model_validator

from outrider.engine.answer.stream import Stream
from outrider.engine.request import Request
from outrider.server.apis import fields as f
from outrider.server.apis.reply import Reply
from outrider.server.apis.response_events import ResponseReply
from outrider.server.errors import ApiError, Json


class Text(f.Part):
    TYPES = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")

    type: str


class Item(f.Typed):
    WHAT = "an item"
    TYPES = (
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "item_reference",
        None,
    )

    type: str = ""
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | f.Items[Text] = ""
    summary: f.Items[Text] = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | f.Items[Text] = ""

    @model_validator(mode="after")
    def _has_a_type(self) -> "Item":
        self.type = self.type or ("item_reference" if self.id and not self.role else "message")
        if self.type == "message" and not self.role:
            raise ValueError("a message needs a role")
        return self

    def add_to(self, chat: list[Json]) -> None:
        """The reasoning, text and calls of one answer are several items, but one message."""
        if self.type == "function_call_output":
            result = {"tool_call_id": self.call_id, "content": f.text_of(self.output)}
            return chat.append({"role": "tool"} | result)
        if self.type == "message" and self.role != "assistant":
            return chat.append({"role": self.role, "content": f.text_of(self.content)})
        if not chat or chat[-1]["role"] != "assistant":
            chat.append({"role": "assistant", "content": ""})
        message = chat[-1]
        if self.type == "function_call":
            call = f.function_call(self.call_id, self.name, self.arguments)
            message.setdefault("tool_calls", []).append(call)
        elif text := f.text_of(self.content or self.summary):
            key = "content" if self.type == "message" else "reasoning_content"
            message[key] = "\n".join(filter(None, (message.get(key), text)))


class Tool(f.Typed):
    WHAT = "a tool"
    TYPES = ("function",)

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Format(f.Open):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    json_schema: Annotated[dict[str, Any], Field(alias="schema")] = {}
    strict: bool = False

    def for_engine(self) -> Json:
        described = {"json_schema": {"schema": self.json_schema, "strict": self.strict}}
        return {"type": self.type} | (described if self.type == "json_schema" else {})


class TextConfig(f.Open):
    format: Format = Format()


class ResponsesBody(f.Chatting):
    PROMPT_FIELD = "input"
    OWN_NAMES: ClassVar = {"response_format": "text.format"}

    input: str | f.Items[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: f.Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: f.Count | None = None
    text: TextConfig = TextConfig()
    reasoning: f.Reasoning = f.Reasoning()
    metadata: Annotated[dict[str, str], Field(max_length=16)] = {}
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    conversation: f.Refused = None
    prompt: f.Refused = None

    _history: list[Item] = PrivateAttr(default=[])

    def translated(self, served: f.Served) -> list[Request]:
        engine, choice, self._history = served.engine, self.tool_choice, self._items(served)
        chat = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self._history:
            item.add_to(chat)
        if not chat:
            raise ApiError("input is empty.", "input")
        format = self.text.format.for_engine()
        return self._requests(
            [chat],
            self._sampling(engine, max_tokens=self.max_output_tokens, response_format=format),
            served,
            chat_template_kwargs=self._variables(engine, self.reasoning.effort),
            tools=[
                f.function_tool(t.name, t.description, t.parameters, t.strict) for t in self.tools
            ],
            tool_choice=choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            parallel_tool_calls=self.parallel_tool_calls,
        )

    def reply(
        self, served: f.Served, requests: Sequence[Request], streams: Sequence[Stream]
    ) -> Reply:
        echoed = self.model_dump(
            include={
                *("instructions", "previous_response_id", "store", "tools", "parallel_tool_calls"),
                *("max_output_tokens", "reasoning", "metadata", "temperature", "top_p"),
            }
        )
        choice, format = self.tool_choice, self.text.format
        named = choice if isinstance(choice, str) else choice.model_dump(include={"type", "name"})
        is_schema = format.type == "json_schema"
        text = {"format": format.model_dump(by_alias=True) if is_schema else {"type": format.type}}
        history = [item.model_dump(exclude_defaults=True) for item in self._history]
        return ResponseReply(
            served,
            streams,
            echoed | {"tool_choice": named, "text": text},
            history if self.store else None,
        )

    def _items(self, served: f.Served) -> list[Item]:
        def stored(id: str, param: str) -> list[Item]:
            if (found := served.store.get(served.caller, id)) is None:
                message = f"{param} names {id[:80]!r}, which is not kept here. Send the items."
                raise ApiError(message, param, 404, "previous_response_not_found")
            return list(map(Item.model_validate, found))

        earlier = self.previous_response_id
        items = stored(earlier, "previous_response_id") if earlier else []
        if isinstance(self.input, str):
            return [*items, Item(role="user", content=self.input)]
        references = [item.id for item in self.input if item.type == "item_reference"]
        if len(set(references)) < len(references) or any(r.startswith("resp_") for r in references):
            raise ApiError("input may refer to each item once, and not to a response.", "input")
        for number, item in enumerate(self.input):
            is_reference = item.type == "item_reference"
            items += stored(item.id, f"input[{number}].id") if is_reference else [item]
        return items
