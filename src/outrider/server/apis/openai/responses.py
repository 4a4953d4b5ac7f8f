"""The request of `/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PrivateAttr

from outrider.engine.request import Request
from outrider.server.apis import fields as f
from outrider.server.apis.openai.response_events import ResponseReply
from outrider.server.apis.openai.response_items import Item, added_tools, chat_of
from outrider.server.apis.reply import Reply, new_id
from outrider.server.apis.store import home_of
from outrider.server.apis.tokens import Question
from outrider.server.apis.toolbox import Tool, Toolbox
from outrider.server.errors import ApiError, Json

_LOGPROBS = "message.output_text.logprobs"
_OF_A_FUNCTION = {"description": None, "parameters": None, "strict": False}  # in a response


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
    max_output_tokens: f.Limit | None = None
    text: TextConfig = TextConfig()
    reasoning: f.Reasoning = f.Reasoning()
    metadata: Annotated[dict[str, str], Field(max_length=16)] = {}
    background: Literal[False] = False
    top_logprobs: f.Alternatives = 0
    include: f.List[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    conversation: f.Refused = None
    prompt: f.Refused = None

    _history: list[Json] = PrivateAttr(default=[])
    _toolbox: Toolbox = PrivateAttr(default_factory=Toolbox)

    def translated(self, served: f.Served) -> list[Request]:
        engine, items, effort = served.engine, self._items(served), self.reasoning.effort
        self._history = [item.as_given() for item, _ in items]
        self._toolbox.add_all(self.tools, "tools")
        for item, field in items:
            self._toolbox.add_all(added_tools(item, field), f"{field}.tools")
            effort = item.reasoning.effort or effort  # which an item may update
        chat = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (chat := chat + chat_of(items)):
            raise ApiError("input is empty.", "input")
        sampling = self._sampling(
            engine,
            max_tokens=self.max_output_tokens or None,
            response_format=self.text.format.for_engine(),
            logprobs=self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None,
        )
        return self._requests(
            [chat],
            sampling,
            served,
            chat_template_kwargs=self._variables(engine, effort),
            parallel_tool_calls=self.parallel_tool_calls,
            thinking_budget=self.reasoning.max_tokens,
            truncation=self.truncation,
            **self._toolbox.request_fields(self.tool_choice),
        )

    def reply(self, started: f.Started) -> Reply:
        history = self._history if self.store and not self.only_reads else None
        return ResponseReply(started, self._echoed(), history, self._toolbox.origins)

    @property
    def only_reads(self) -> bool:
        return self.max_output_tokens == 0

    def _echoed(self) -> Json:
        """Hosted tools are left out here too, so that none of their secrets is stored."""
        echoed = self.model_dump(
            include={
                *("instructions", "previous_response_id", "store", "parallel_tool_calls"),
                *("max_output_tokens", "metadata", "temperature", "top_p", "top_logprobs"),
                "truncation",
            }
        )
        choice, format = self.tool_choice, self.text.format
        is_schema = format.type == "json_schema"
        shown = format.model_dump(by_alias=True) if is_schema else {"type": format.type}
        return echoed | {
            "id": new_id(home_of(self.previous_response_id, self.cache_salt, self.instructions)),
            "reasoning": {"effort": self.reasoning.effort},
            "tools": [
                (_OF_A_FUNCTION if tool.type == "function" else {}) | tool.as_given()
                for tool in self.tools
                if not tool.is_hosted
            ],
            "tool_choice": choice if isinstance(choice, str) else choice.as_given(),
            "text": {"format": shown},
        }

    def _items(self, served: f.Served) -> list[tuple[Item, str]]:
        """Return the whole conversation, and for each item the field that it came by."""

        def stored(id: str, field: str) -> list[tuple[Item, str]]:
            if (found := served.store.get(served.caller, id)) is None:
                message = f"{field} names {id[:80]!r}, which is not kept here. Send the items."
                raise ApiError(message, field, 404, "previous_response_not_found")
            return [(Item.model_validate(item), field) for item in found.items]

        earlier = self.previous_response_id
        items = stored(earlier, "previous_response_id") if earlier else []
        if isinstance(self.input, str):
            return [*items, (Item(role="user", content=self.input), "input")]
        references = [item.id for item in self.input if item.type == "item_reference"]
        if len(set(references)) < len(references) or any(r.startswith("resp_") for r in references):
            raise ApiError("input may refer to each item once, and not to a response.", "input")
        if self.input and not (last := self.input[-1]).is_known:  # an earlier one becomes a line
            field = f"input[{len(self.input) - 1}].type"
            raise ApiError(f"{field} is {last.type[:40]!r}, which is not supported.", field)
        for number, item in enumerate(self.input):
            field, is_reference = f"input[{number}]", item.type == "item_reference"
            items += stored(item.id, f"{field}.id") if is_reference else [(item, field)]
        return items


class InputTokensBody(ResponsesBody, Question):
    def answer(self, served: f.Served) -> Json:
        return {"object": "response.input_tokens", "input_tokens": self.count_tokens(served)}
