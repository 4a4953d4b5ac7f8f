"""The answers of Ollama's `/api/chat` and `/api/generate`. A stream is one JSON object a line."""

import abc
import contextlib
import datetime
import json
import time
from collections.abc import Sequence

from outrider.chat.replies.parts import Part, calls_in, text_of
from outrider.engine.answer.results import Chunk
from outrider.engine.request import is_chat
from outrider.server.apis import fields as f
from outrider.server.apis.openai.logprobs import Logprobs
from outrider.server.apis.reply import Events, Reply, joined, new_id, not_empty
from outrider.server.errors import ApiError, Json


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by durations


def head(model: str, said: Json, reason: str | None = None) -> Json:
    ending = {"done": True, "done_reason": reason} if reason else {"done": False}
    return {"model": model, "created_at": timestamp(time.time())} | said | ending


class LinesReply(Reply):
    MEDIA_TYPE = "application/x-ndjson"

    def __init__(self, started: f.Started) -> None:
        super().__init__(started.streams)
        self._served, self._is_chat = started.served, is_chat(started.request.prompt)
        self._logprobs = Logprobs(started.served.engine, ())
        self._calls: list[Part] = []  # that have begun; a call is sent only when it is whole

    @abc.abstractmethod
    def _said(self, content: str, thinking: str, calls: list[Json]) -> Json: ...

    def written(self, events: Events) -> bytes:
        return b"".join(f"{json.dumps(event)}\n".encode() for event in events)

    def keep_alive(self) -> bytes:
        return b""  # its clients take every line for JSON

    def whole(self, answers: Sequence[Sequence[Chunk]]) -> Json:
        return self._last(self._of(joined(answers[0])))

    def step(self, choice: int, chunk: Chunk) -> Events:
        if (said := self._of(chunk)) != self._said("", "", []):
            yield head(self._served.name, said)

    def closing(self) -> Events:
        yield self._last(self._said("", "", []))

    def failure(self, error: ApiError) -> Events:
        yield error.for_ollama()

    def _of(self, chunk: Chunk) -> Json:
        self._calls += [part for part in chunk.parts if part[0] in ("call", "arguments")]
        content = text_of(chunk.parts, "content") if self._is_chat else chunk.text
        calls = self._whole_calls() if chunk.finish_reason else []
        said = self._said(content, text_of(chunk.parts, "reasoning"), calls)
        entries = self._logprobs.for_chat(chunk.logprobs or ())["content"]
        return said | not_empty(logprobs=entries)

    def _whole_calls(self) -> list[Json]:
        """Arguments must be an object here, so a call that was cut off is left out."""
        calls: list[Json] = []
        for call in calls_in(self._calls):
            with contextlib.suppress(ValueError):
                arguments = json.loads(call.arguments)
                function = {"index": len(calls), "name": call.name, "arguments": arguments}
                calls.append({"id": new_id("call_")[:13], "function": function})
        return calls

    def _last(self, said: Json) -> Json:
        served, result = self._served, self.streams[0].result()
        return head(served.name, said, result.finish_reason) | {
            "total_duration": nanoseconds(time.perf_counter() - served.timing.arrived),
            "load_duration": nanoseconds(served.timing.load_seconds),
            "prompt_eval_count": result.metrics.prompt_tokens,
            "prompt_eval_duration": nanoseconds(result.metrics.seconds_to_first_token),
            "eval_count": result.metrics.output_tokens,
            "eval_duration": nanoseconds(result.metrics.decode_seconds),
        }


class ChatReply(LinesReply):
    def _said(self, content: str, thinking: str, calls: list[Json]) -> Json:
        further = not_empty(thinking=thinking, tool_calls=calls)
        return {"message": {"role": "assistant", "content": content} | further}


class GenerateReply(LinesReply):
    def __init__(self, started: f.Started, has_context: bool) -> None:
        """A `context` is the tokens of the prompt and the answer, for a later request to follow."""
        super().__init__(started)
        self._has_context = has_context

    def _said(self, content: str, thinking: str, calls: list[Json]) -> Json:
        return {"response": content} | not_empty(thinking=thinking)

    def _last(self, said: Json) -> Json:
        stream = self.streams[0]
        context = {"context": stream.prompt + stream.result().tokens} if self._has_context else {}
        return super()._last(said) | context
