"""The requests of Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from outrider.chat.template import CONTINUE
from outrider.engine.request import Request
from outrider.server.apis import fields as f
from outrider.server.apis import toolbox
from outrider.server.apis.anthropic.message_events import MessageReply
from outrider.server.apis.builtin_tools import ANTHROPICS
from outrider.server.apis.content import Content, Part, parts_of, text_part
from outrider.server.apis.reply import Reply, not_empty
from outrider.server.apis.tokens import Question
from outrider.server.errors import ApiError, Json

# Claude Code begins its system prompt with this line. It changes, and defeats the prefix cache.
_BILLING = "x-anthropic-billing-header:"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_WITHOUT_TEXT = ("redacted_thinking", "fallback")  # blocks


class Block(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    tool_use_id: str = ""
    is_error: bool = False
    input: dict[str, Any] = {}
    content: Content | dict[str, Any] = ""  # only a hosted tool's result is an object

    def as_result(self, field: str) -> Json:
        if isinstance(self.content, dict):
            raise ApiError(f"{field}.content must be text or a list.", f"{field}.content")
        parts = parts_of(self.content, f"{field}.content")
        if self.is_error:
            begun = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
            parts.insert(0, text_part(f"Error: {begun}"))
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


class Message(f.Open):
    role: Literal["user", "assistant", "system"]
    content: str | f.Items[Block]

    def for_template(self, field: str) -> list[Json]:
        """Each result of a tool is a message of its own."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results, parts, thoughts, calls = list[Json](), list[Json](), list[str](), list[Json]()
        for number, block in enumerate(self.content):
            where = f"{field}.content[{number}]"
            if block.type == "tool_result":
                results.append(block.as_result(where))
            elif block.type == "tool_use":
                if not block.name:
                    raise ApiError(f"{where}.name is required.", f"{where}.name")
                calls.append(f.function_call(block.id, block.name, block.input))
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            elif block.type not in _WITHOUT_TEXT:
                parts += block.for_chat(where)
        if results and not (parts or calls):
            return results
        further = not_empty(reasoning_content="\n".join(thoughts), tool_calls=calls)
        return [*results, {"role": self.role, "content": parts} | further]


class Tool(f.Open):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    def flat(self) -> toolbox.Tool:
        given = self.model_dump(include={"name", "description", "strict"})
        given["parameters"] = self.input_schema
        if builtin := ANTHROPICS.get(self.type.rpartition("_")[0]):
            given |= {"description": builtin.description, "parameters": builtin.parameters}
        if builtin or self.type == "custom":
            return toolbox.Tool(type="function", **given)
        return toolbox.Tool(type=self.type, parameters=self.input_schema)


class ToolChoice(f.Open):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Format(f.Open):
    type: Literal["json_schema"]
    json_schema: Annotated[dict[str, Any], Field(alias="schema")]


class OutputConfig(f.Open):
    effort: f.Effort | None = None
    format: Format | None = None


class MessagesBody(f.Chatting):
    OWN_NAMES: ClassVar = {"response_format": "output_config.format", "stop": "stop_sequences"}

    messages: Annotated[f.Items[Message], Field(min_length=1)]
    system: str | f.Items[f.Text] = ""
    tools: f.Items[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: f.Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # its earlier name
    max_tokens: f.Limit | None = None
    stop_sequences: f.List[str] = []
    thread: f.Refused = None
    compaction: f.Refused = None
    container: f.Refused = None
    mcp_servers: Annotated[list[Any], Field(max_length=0)] = []

    def translated(self, served: f.Served) -> list[Request]:
        engine, choice, format = served.engine, self.tool_choice, None
        if asked := self.output_config.format or self.output_format:
            format = {"type": "json_schema", "json_schema": {"schema": asked.json_schema}}
        stop = self.stop_sequences or None
        sampling = self._sampling(
            engine, max_tokens=self.max_tokens or None, stop=stop, response_format=format
        )
        system = [self.system] if isinstance(self.system, str) else [b.text for b in self.system]
        system = [text for text in system if not text.startswith(_BILLING) or "\n" in text.strip()]
        chat = [{"role": "system", "content": "\n".join(system)}] if any(system) else []
        for number, message in enumerate(self.messages):
            chat += message.for_template(f"messages[{number}]")
        continues = chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1]
        return self._requests(
            [chat],
            sampling,
            served,
            chat_template_kwargs=self._variables(engine, self._effort) | {CONTINUE: continues},
            thinking_budget=self.thinking and self.thinking.budget_tokens,
            **self._tool_fields(),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
        )

    def reply(self, started: f.Started) -> Reply:
        return MessageReply(started)

    @property
    def only_reads(self) -> bool:
        return self.max_tokens == 0

    def _tool_fields(self) -> Json:
        box, name = toolbox.Toolbox(), self.tool_choice.name
        box.add_all([tool.flat() for tool in self.tools], "tools")
        named = next((tool for tool in self.tools if tool.name == name), Tool(name=name)).flat()
        return box.request_fields(_CHOICES.get(self.tool_choice.type, named))

    @property
    def _effort(self) -> str | None:
        """If neither is given, the model and the server's flags decide."""
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"


class CountBody(MessagesBody, Question):
    def answer(self, served: f.Served) -> Json:
        return {"input_tokens": self.count_tokens(served)}
