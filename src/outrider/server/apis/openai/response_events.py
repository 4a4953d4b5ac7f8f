"""The answer of `/v1/responses`."""

import contextlib
import itertools
import json
import time
from collections.abc import Mapping

from sse_starlette import ServerSentEvent

from outrider.chat.replies.parts import Kind
from outrider.engine.answer.results import Chunk
from outrider.server.apis.builtin_tools import OPENAIS
from outrider.server.apis.fields import Started
from outrider.server.apis.openai.logprobs import Logprobs
from outrider.server.apis.reply import BlockReply, Events, as_event, new_id
from outrider.server.apis.store import Stored
from outrider.server.apis.toolbox import CustomInput, Origin
from outrider.server.errors import ApiError, Json

_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text"}


class ResponseReply(BlockReply):
    """Args:
    echoed: The response's id, and the request's fields that it repeats.
    history: The items before this answer, if it is to be stored with them.
    origins: What the client knows each of the model's functions as.
    """

    def __init__(
        self,
        started: Started,
        echoed: Json,
        history: list[Json] | None,
        origins: Mapping[str, Origin],
    ) -> None:
        super().__init__(started.streams)
        self._served, self._history = started.served, history
        self._origins, self._origin = origins, Origin("function", "")  # of the latest call
        self._custom = CustomInput()
        self._logprobs = Logprobs(started.served.engine, kept_special=())
        self._unsent: list[Json] = []  # logprobs of the content in the step at hand
        self._sent: list[Json] = []  # those of the open message
        self._items: list[Json] = []
        self._numbers = itertools.count()
        self._response = echoed | {"object": "response", "model": started.served.name}
        self._response |= {"created_at": int(time.time()), "status": "in_progress", "output": []}
        self._response |= {"error": None, "incomplete_details": None, "usage": None}

    def opening(self) -> Events:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def keep_alive(self) -> ServerSentEvent | bytes:
        """Some clients count only events as signs of life, and no comments."""
        if self._items:
            return super().keep_alive()
        return as_event(self._event("in_progress", response=self._response))

    def step(self, choice: int, chunk: Chunk) -> Events:
        self._unsent += self._logprobs.for_chat(chunk.content_logprobs)["content"]
        return super().step(choice, chunk)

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
            store.put(
                caller, self._response["id"], Stored(self._history + self._items, self._response)
            )
            for item in self._items:
                store.put(caller, item["id"], Stored([item]))
        yield self._event(self._response["status"], response=self._response)

    def failure(self, error: ApiError) -> Events:
        code = "invalid_prompt" if error.status == 400 else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=self._response | failed)

    def _final(self) -> Json:
        return self._response

    def _open(self, kind: Kind, name: str) -> Events:
        if kind == "call":
            return (yield from self._open_call(self._origins[name]))
        item: Json = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        if kind == "reasoning":
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        self._sent = []
        yield self._added(item)
        yield self._part_event("content_part.added", kind, part=_part(kind, "", []))

    def _grow(self, kind: Kind, text: str) -> Events:
        if kind == "content":
            logprobs, self._unsent = self._unsent, []
            self._sent += logprobs
            yield self._part_event("output_text.delta", kind, delta=text, logprobs=logprobs)
        elif kind == "reasoning":
            yield self._part_event("reasoning_text.delta", kind, delta=text)
        elif self._origin.type == "function":
            yield self._part_event("function_call_arguments.delta", kind, delta=text)
        elif self._origin.type == "custom" and (delta := self._custom.add(text)):
            yield self._part_event("custom_tool_call_input.delta", kind, delta=delta)

    def _close(self, kind: Kind, text: str, cut_off: bool) -> Events:
        if kind == "call":
            return (yield from self._close_call(text, cut_off))
        part = _part(kind, text, self._sent)
        said = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._part_event(f"{_TEXT_EVENTS[kind]}.done", kind, **said)
        yield self._part_event("content_part.done", kind, part=part)
        yield self._done({"content": [part]}, cut_off)

    def _open_call(self, origin: Origin) -> Events:
        self._origin, self._custom = origin, CustomInput()
        named = {"call_id": new_id("call_"), "name": origin.name}
        named |= {"namespace": origin.namespace} if origin.namespace else {}
        if origin.type == "function":
            item = {"type": "function_call", "id": new_id("fc_"), "arguments": ""}
            yield self._added(item | named)
        elif origin.type == "custom":
            item = {"type": "custom_tool_call", "id": new_id("ctc_"), "input": ""}
            yield self._added(item | named)

    def _close_call(self, text: str, cut_off: bool) -> Events:
        origin = self._origin
        if origin.type == "function":
            yield self._part_event(
                "function_call_arguments.done", "call", name=origin.name, arguments=text
            )
            yield self._done({"arguments": text}, cut_off)
        elif origin.type == "custom":
            yield self._part_event("custom_tool_call_input.done", "call", input=self._custom.text)
            yield self._done({"input": self._custom.text}, cut_off)
        else:  # a built-in tool's call has no events for its pieces, and no form for half of one
            item = {"type": f"{origin.type}_call", "id": new_id("tc_"), "call_id": new_id("call_")}
            item |= {"execution": "client"} if origin.type == "tool_search" else {}
            with contextlib.suppress(ValueError):
                yield self._added(item | {OPENAIS[origin.type].field: json.loads(text)})
                yield self._done({}, cut_off=False)

    def _added(self, item: Json) -> Json:
        self._items.append(item | {"status": "in_progress"})
        return self._item_event("added")

    def _done(self, filled: Json, cut_off: bool) -> Json:
        status = {"status": "incomplete" if cut_off else "completed"}
        self._items[-1] = self._items[-1] | filled | status
        return self._item_event("done")

    def _item_event(self, name: str) -> Json:
        place = len(self._items) - 1
        return self._event(f"output_item.{name}", output_index=place, item=self._items[-1])

    def _part_event(self, event: str, kind: Kind, **fields: object) -> Json:
        fields |= {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        fields |= {} if kind == "call" else {"content_index": 0}
        return self._event(event, **fields)

    def _event(self, event: str, **fields: object) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}


def _part(kind: Kind, text: str, logprobs: list[Json]) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
