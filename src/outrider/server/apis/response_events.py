"""The answer of `/v1/responses`."""

import itertools
import time
from collections.abc import Sequence

from sse_starlette import ServerSentEvent

from outrider.chat.replies.parts import Kind
from outrider.engine.answer.stream import Stream
from outrider.server.apis.fields import Served
from outrider.server.apis.reply import BlockReply, Events, as_event, new_id
from outrider.server.errors import ApiError, Json

_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


class ResponseReply(BlockReply):
    """Args:
    echoed: The request's fields that a response repeats.
    history: The items before this answer, if it is to be stored with them.
    """

    def __init__(
        self, served: Served, streams: Sequence[Stream], echoed: Json, history: list[Json] | None
    ) -> None:
        super().__init__(streams)
        self._served, self._history = served, history
        self._items: list[Json] = []
        self._numbers = itertools.count()
        self._response = echoed | {
            "id": new_id("resp_"),
            "object": "response",
            "model": served.name,
        }
        self._response |= {"created_at": int(time.time()), "status": "in_progress", "output": []}
        self._response |= {"error": None, "incomplete_details": None, "usage": None}

    def opening(self) -> Events:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def keep_alive(self) -> ServerSentEvent:
        """Some clients count only events as signs of life, and no comments."""
        if self._items:
            return super().keep_alive()
        return as_event(self._event("in_progress", response=self._response))

    def closing(self) -> Events:
        result = self._stream.result()
        metrics, cut_off = result.metrics, result.finish_reason == "length"
        self._response |= {
            "status": "incomplete" if cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": self._items,
            "usage": {
                "input_tokens": metrics.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": metrics.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": metrics.output_tokens,
                "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
                "total_tokens": metrics.prompt_tokens + metrics.output_tokens,
            },
        }
        if self._history is not None:
            store, caller = self._served.store, self._served.caller
            store.put(caller, self._response["id"], self._history + self._items)
            for item in self._items:
                store.put(caller, item["id"], [item])
        yield self._event(self._response["status"], response=self._response)

    def failure(self, error: ApiError) -> Events:
        code = "invalid_prompt" if error.status == 400 else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=self._response | failed)

    def _final(self) -> Json:
        return self._response

    def _open(self, kind: Kind, name: str) -> Events:
        item: Json = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        if kind == "reasoning":
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        elif kind == "call":
            item = {"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_")}
            item |= {"name": name, "arguments": ""}
        self._items.append(item | {"status": "in_progress"})
        yield self._item_event("added")
        if kind != "call":
            yield self._part_event("content_part.added", kind, part=_part(kind, ""))

    def _grow(self, kind: Kind, text: str) -> Events:
        yield self._part_event(f"{_TEXT_EVENTS[kind]}.delta", kind, delta=text)

    def _close(self, kind: Kind, text: str, cut_off: bool) -> Events:
        done, item = f"{_TEXT_EVENTS[kind]}.done", self._items[-1]
        if kind == "call":
            yield self._part_event(done, kind, name=item["name"], arguments=text)
        else:
            yield self._part_event(done, kind, text=text)
            yield self._part_event("content_part.done", kind, part=_part(kind, text))
        filled = {"arguments": text} if kind == "call" else {"content": [_part(kind, text)]}
        self._items[-1] = item | filled | {"status": "incomplete" if cut_off else "completed"}
        yield self._item_event("done")

    def _item_event(self, name: str) -> Json:
        place = len(self._items) - 1
        return self._event(f"output_item.{name}", output_index=place, item=self._items[-1])

    def _part_event(self, event: str, kind: Kind, **fields: object) -> Json:
        fields |= {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        fields |= {} if kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if event.startswith("output_text") else {}
        return self._event(event, **fields)

    def _event(self, event: str, **fields: object) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}


def _part(kind: Kind, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
