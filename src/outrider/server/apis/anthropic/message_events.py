"""The answer of `/v1/messages`."""

import contextlib
import json

from sse_starlette import ServerSentEvent

from outrider.chat.replies.parts import Kind
from outrider.server.apis import fields as f
from outrider.server.apis.reply import BlockReply, Events, as_event, new_id
from outrider.server.errors import ApiError, Json

_SIGNATURE = "unsigned"  # clients send back only thinking that has one


class MessageReply(BlockReply):
    def __init__(self, started: f.Started) -> None:
        super().__init__(started.streams)
        self._blocks: list[Json] = []
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._head["model"] = started.served.name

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
