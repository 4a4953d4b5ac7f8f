"""`/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, PrivateAttr, model_validator

from outrider.chat.replies.tools import NAME_PATTERN
from outrider.chat.template import CONTINUE
from outrider.chat.unreadable import unreadable
from outrider.engine.engine import Engine
from outrider.engine.request import Request
from outrider.server.apis import fields as f
from outrider.server.apis import toolbox
from outrider.server.apis.content import Content, parts_of, sent_image
from outrider.server.apis.openai.chat_reply import ChatReply, Layout
from outrider.server.apis.openai.choices import NO_LIMIT, WithChoices
from outrider.server.apis.reply import Reply, not_empty
from outrider.server.apis.toolbox import INPUT
from outrider.server.errors import ApiError, Json

Limit = f.Limit | Literal[-1]
# llama.cpp's and Groq's ways to return reasoning.
ReasoningFormat = Literal["auto", "deepseek", "parsed", "none", "raw", "deepseek-legacy", "hidden"]
_IN_CONTENT = ("none", "raw", "deepseek-legacy")
_NOT_APART = ("none", "raw", "hidden")


class CalledFunction(f.Open):
    name: str
    arguments: str | dict[str, Any] = ""


class CalledCustom(f.Open):
    name: str
    input: str = ""


class ToolCall(f.Open):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    @model_validator(mode="after")
    def _has_what_is_called(self) -> "ToolCall":
        if not (self.function or self.custom):
            raise ValueError(f"{self.type} is required")
        return self

    def for_template(self) -> Json:
        if self.custom:
            return f.function_call(self.id, self.custom.name, {INPUT: self.custom.input})
        assert self.function is not None
        return f.function_call(self.id, self.function.name, self.function.arguments)


class Message(f.Open):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    tool_calls: f.Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: Annotated[
        str | None, Field(validation_alias=AliasChoices("reasoning_content", "reasoning"))
    ] = None
    refusal: str | None = None
    images: Any = None
    audio: Any = None
    function_call: CalledFunction | None = None  # OpenAI's older form, as is the role `function`

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role not in ("assistant", "function"):
            raise ValueError("content is required")
        return self

    def for_template(self, field: str) -> Json:
        values = self.model_dump(
            include={"role", "name", "tool_call_id", "reasoning_content"}, exclude_none=True
        )
        values["role"] = "tool" if self.role == "function" else self.role
        parts = parts_of(self.content or self.refusal or "", f"{field}.content")
        images = self.images if isinstance(self.images, list) else filter(None, [self.images])
        parts = [*(sent_image(str(each), f"{field}.images") for each in images), *parts]
        parts += [unreadable("audio", f"{field}.audio")] if self.audio else []
        calls = [*self.tool_calls]
        calls += [ToolCall(function=self.function_call)] if self.function_call else []
        values |= not_empty(tool_calls=[call.for_template() for call in calls])
        return values | {"content": parts}


def chat_of(messages: Sequence[Message]) -> list[Json]:
    return [message.for_template(f"messages[{n}]") for n, message in enumerate(messages)]


class Function(f.Open):
    name: Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def flat(self) -> toolbox.Tool:
        return toolbox.Tool(type="function", **self.model_dump())


class CustomFormat(f.Open):
    type: Literal["text", "grammar"] = "text"
    grammar: toolbox.InputFormat = toolbox.InputFormat()


class Custom(f.Open):
    name: str
    description: str | None = None
    format: CustomFormat = CustomFormat()


class AllowedTools(f.Open):
    mode: Literal["auto", "required"] = "auto"
    tools: f.Items["Tool"]


class Tool(f.Open):
    """Its description is in the field that its type names."""

    type: str
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None  # in a `tool_choice`

    @model_validator(mode="after")
    def _has_its_field(self) -> "Tool":
        named = {"function", "custom", "allowed_tools"}
        if self.type == "namespace":
            raise ValueError("only the Responses API has namespaces")
        if self.type in named and self.type not in self.model_fields_set:
            raise ValueError(f"{self.type} is required")
        if self.type not in named and (given := named & self.model_fields_set):
            raise ValueError(f"its type must be {min(given)}")
        return self

    def flat(self) -> toolbox.Tool:
        if self.type == "function" and self.function:
            return self.function.flat()
        if self.type == "custom" and (custom := self.custom):
            format = custom.format.grammar.model_copy(update={"type": custom.format.type})
            return toolbox.Tool(
                type="custom", name=custom.name, description=custom.description, format=format
            )
        allowed = self.allowed_tools or AllowedTools(tools=[])
        inside = [tool.flat() for tool in allowed.tools]
        return toolbox.Tool(type=self.type, mode=allowed.mode, tools=inside)


def toolbox_of(tools: Sequence[Tool]) -> toolbox.Toolbox:
    box = toolbox.Toolbox()
    box.add_all([tool.flat() for tool in tools], "tools")
    return box


class ChatBody(f.Chatting, WithChoices):
    messages: Annotated[f.Items[Message], Field(min_length=1)]
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: f.Alternatives | None = None
    tools: f.Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    functions: f.Items[Function] = []  # OpenAI's older form of tools
    function_call: Literal["none", "auto"] | CalledFunction | None = None
    reasoning_effort: f.Effort | None = None
    reasoning: f.Reasoning = f.Reasoning()  # as in OpenRouter
    enable_thinking: bool | None = None
    think: bool | f.Effort | None = None  # as in Ollama
    thinking: bool | f.Thinking | None = None
    thinking_budget: Annotated[
        f.Budget | None,
        Field(validation_alias=AliasChoices("thinking_budget", "thinking_token_budget")),
    ] = None
    reasoning_format: ReasoningFormat = "auto"
    include_reasoning: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: f.List[Literal["text"]] = []

    _toolbox: toolbox.Toolbox = PrivateAttr()

    def translated(self, served: f.Served) -> list[Request]:
        limits = {self.max_tokens, self.max_completion_tokens} - {None, NO_LIMIT}
        if len(limits) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        sampling = self._sampling(
            served.engine,
            max_tokens=next(iter(limits), None) or None,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            **self._shared_options(),
        )
        return self._requests(
            [chat_of(self.messages)],
            sampling,
            served,
            **self._tool_fields(),
            **self._thinking_fields(served.engine),
            **self._shared_fields(),
        )

    def reply(self, started: f.Started) -> Reply:
        layout = Layout(
            self._toolbox.origins,
            has_function_call=bool(self.functions),
            reasoning_apart=self.include_reasoning and self.reasoning_format not in _NOT_APART,
            reasoning_in_content=self.include_reasoning and self.reasoning_format in _IN_CONTENT,
        )
        return ChatReply(started, self, layout)

    @property
    def only_reads(self) -> bool:
        return 0 in (self.max_tokens, self.max_completion_tokens)

    def _tool_fields(self) -> Json:
        choice = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.flat()
        if self.functions and self.tools:
            raise ApiError("Give tools or functions, and not both.", "functions")
        self._toolbox = toolbox_of(self.tools)
        self._toolbox.add_all([function.flat() for function in self.functions], "functions")
        if isinstance(asked := self.function_call, CalledFunction):
            choice = toolbox.Tool(type="function", name=asked.name)
        elif asked:
            choice = asked
        several = self.parallel_tool_calls and not self.functions
        return self._toolbox.request_fields(choice) | {"parallel_tool_calls": several}

    def _thinking_fields(self, engine: Engine) -> Json:
        switches = self.model_dump(include={CONTINUE, "add_generation_prompt"}, exclude_unset=True)
        budgets, thinks = [self.thinking_budget, self.reasoning.max_tokens], self.thinking
        if isinstance(thinks, f.Thinking):
            budgets.append(thinks.budget_tokens)
            thinks = thinks.type != "disabled"
        for switch in (thinks, self.think, self.enable_thinking):
            switches |= {"enable_thinking": switch} if isinstance(switch, bool) else {}
        effort = self.reasoning_effort or self.reasoning.effort
        effort = effort or (self.think if isinstance(self.think, str) else None)
        return {
            "chat_template_kwargs": self._variables(engine, effort) | switches,
            "thinking_budget": min((each for each in budgets if each is not None), default=None),
        }
