"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

import contextlib
import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from sse_starlette import ServerSentEvent

from outrider.chat.replies.parts import Kind
from outrider.chat.template import CONTINUE
from outrider.engine.answer.stream import Stream
from outrider.engine.request import Request
from outrider.server.apis import fields as f
from outrider.server.apis.reply import BlockReply, Events, Reply, as_event, new_id
from outrider.server.apis.tokens import Question
from outrider.server.errors import ApiError, Json, blamed

# Claude Code begins its system prompt with this line. It changes, and defeats the prefix cache.
_BILLING = "x-anthropic-billing-header:"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_SIGNATURE = "unsigned"  # clients send back only thinking that has one


class Text(f.Typed):
    WHAT = "a block"
    TYPES = ("text",)

    text: str


def _text_of(content: str | list[Text]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


class Block(f.Typed):
    WHAT = "a block"
    TYPES = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | f.Items[Text] = ""
    is_error: bool = False

    @property
    def result(self) -> str:
        return "Error: " * self.is_error + _text_of(self.content)


class Message(f.Open):
    role: Literal["user", "assistant", "system"]
    content: str | f.Items[Block]

    def for_template(self) -> list[Json]:
        """Each result of a tool is a message of its own."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        blocks = self.content
        results = [
            {"role": "tool", "tool_call_id": block.tool_use_id, "content": block.result}
            for block in blocks
            if block.type == "tool_result"
        ]
        texts = [block.text for block in blocks if block.type == "text"]
        extras = {
            "reasoning_content": "\n".join(b.thinking for b in blocks if b.type == "thinking"),
            "tool_calls": [
                f.function_call(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"
            ],
        }
        own = {"role": self.role, "content": "\n".join(texts)}
        return results + [own | {k: v for k, v in extras.items() if v}] * bool(texts or not results)


class Tool(f.Typed):
    WHAT = "a tool"
    TYPES = ("custom", None)

    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class ToolChoice(f.Open):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(f.Open):
    type: str


class Format(f.Open):
    type: Literal["json_schema"]
    json_schema: Annotated[dict[str, Any], Field(alias="schema")]


class OutputConfig(f.Open):
    effort: f.Effort | None = None
    format: Format | None = None


class MessagesBody(f.Chatting):
    OWN_NAMES: ClassVar = {"response_format": "output_config.format", "stop": "stop_sequences"}

    messages: Annotated[f.Items[Message], Field(min_length=1)]
    system: str | f.Items[Text] = ""
    tools: f.Items[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # its earlier name
    max_tokens: f.Count | None = None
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
            engine, max_tokens=self.max_tokens, stop=stop, response_format=format
        )
        system = [self.system] if isinstance(self.system, str) else [b.text for b in self.system]
        system = [text for text in system if not text.startswith(_BILLING) or "\n" in text.strip()]
        chat = [{"role": "system", "content": "\n".join(system)}] if any(system) else []
        chat += [each for message in self.messages for each in message.for_template()]
        continues = chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1]
        return self._requests(
            [chat],
            sampling,
            served,
            chat_template_kwargs=self._variables(engine, self._effort) | {CONTINUE: continues},
            tools=[
                f.function_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools
            ],
            tool_choice=_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
        )

    def reply(
        self, served: f.Served, requests: Sequence[Request], streams: Sequence[Stream]
    ) -> Reply:
        return MessageReply(served, streams)

    @property
    def _effort(self) -> str | None:
        """If neither is given, the model and the server's flags decide."""
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"


class CountBody(MessagesBody, Question):
    def answer(self, served: f.Served) -> Json:
        (request,) = self.translated(served)
        tools = [] if request.tool_choice == "none" else request.tools
        with blamed("messages"):
            tokens = served.engine.encode(
                request.prompt, chat_template_kwargs=request.chat_template_kwargs, tools=tools
            )
        return {"input_tokens": len(tokens)}


class MessageReply(BlockReply):
    def __init__(self, served: f.Served, streams: Sequence[Stream]) -> None:
        super().__init__(streams)
        self._blocks: list[Json] = []
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._head["model"] = served.name

    def opening(self) -> Events:
        usage = {"input_tokens": self._stream.prompt_tokens, "output_tokens": 0}
        blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._head | blank}

    def closing(self) -> Events:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Events:
        yield error.for_anthropic()

    def keep_alive(self) -> ServerSentEvent:
        return as_event({"type": "ping"})

    def _open(self, kind: Kind, name: str) -> Events:
        block: Json = {"type": "text", "text": ""}
        if kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif kind == "call":
            block = {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}
        self._blocks.append(block)
        yield self._block_event("start", content_block=dict(block))

    def _grow(self, kind: Kind, text: str) -> Events:
        deltas = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "content": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }
        yield self._block_event("delta", delta=deltas[kind])

    def _close(self, kind: Kind, text: str, cut_off: bool) -> Events:
        block = self._blocks[-1]
        if kind == "reasoning":
            block |= {"thinking": text, "signature": _SIGNATURE}
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield self._block_event("delta", delta=delta)
        elif kind == "content":
            block["text"] = text
        else:
            with contextlib.suppress(ValueError):  # it was cut off, as the stop reason says
                block["input"] = json.loads(text)
        yield self._block_event("stop")

    def _block_event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _final(self) -> Json:
        return self._head | {"content": self._blocks, **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        result, reason = self._stream.result(), "end_turn"
        if result.finish_reason == "length":
            reason = "max_tokens"
        elif result.stop_string is not None:
            reason = "stop_sequence"
        elif result.tool_calls:
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": result.stop_string}

    def _usage(self) -> Json:
        """In this API, the input tokens leave out the cached ones."""
        metrics = self._stream.result().metrics
        return {
            "input_tokens": metrics.prompt_tokens - metrics.cached_tokens,
            "cache_read_input_tokens": metrics.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": metrics.output_tokens,
        }
