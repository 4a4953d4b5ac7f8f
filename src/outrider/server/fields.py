"""The fields of a request. One that is not listed here is refused, unless it is null."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MOST_CHOICES = 16  # n, times the prompts of one request

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None}


class Part(Strict):
    type: str
    text: str = ""
    refusal: str = ""
    prompt_cache_breakpoint: Any = None

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, values: Any) -> Any:
        if isinstance(values, dict) and (kind := values.get("type")) not in ("text", "refusal"):
            raise ValueError(f"a part of type {str(kind)[:40]!r} cannot be read; only text can")
        return values


def text_of(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "".join(p.text + p.refusal for p in content)


class CalledFunction(Strict):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the openai client sends back what it added


class ToolCall(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = 0


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    annotations: Any = None
    parsed: Any = None

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")
        return self


class Function(Strict):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Prediction(Strict):
    type: Literal["content"]
    content: str | list[Part]


class StreamOptions(Strict):
    include_usage: bool = False
    include_steps: bool = False  # ours: each step's tree, for the playground
    include_obfuscation: bool = False


class Shared(Strict):
    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    max_tokens: Count | None = None
    stop: str | list[str] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    prediction: Prediction | None = None
    response_format: dict[str, Any] | None = None
    user: str | None = None
    # These are not OpenAI's.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    drafters: str | list[str] | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=256)] | None = None

    @field_validator("response_format")
    @classmethod
    def _known_format(cls, format: dict[str, Any]) -> dict[str, Any]:
        if format.get("type") not in ("text", "json_object", "json_schema"):
            raise ValueError("its type must be text, json_object or json_schema")
        return format


class ChatFields(Shared):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] = []
    # These cannot affect an answer.
    metadata: Any = None
    store: bool = False
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Any = None
    prompt_cache_retention: str | None = None


class CompletionFields(Shared):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: Literal[""] = ""
