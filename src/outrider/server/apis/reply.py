"""What the server needs of an API's answer, whole or as server-sent events."""

import abc
import json
import uuid
from collections.abc import Iterator, Sequence

from outrider.chat.replies.parts import Kind
from outrider.engine.answer.results import Chunk
from outrider.server.errors import ApiError, Json

Events = Iterator[Json]

KEEP_ALIVE_COMMENT = ": keep-alive\n\n"


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


class Reply(abc.ABC):
    @abc.abstractmethod
    def whole(self, answers: Sequence[Sequence[Chunk]]) -> Json: ...

    @abc.abstractmethod
    def opening(self) -> Events: ...

    @abc.abstractmethod
    def step(self, choice: int, chunk: Chunk) -> Events: ...

    @abc.abstractmethod
    def closing(self) -> Events: ...

    @abc.abstractmethod
    def failure(self, error: ApiError) -> Events: ...

    def written(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def keep_alive(self) -> str:
        return KEEP_ALIVE_COMMENT

    def end(self) -> str:
        return ""


class BlockReply(Reply):
    """An answer made of blocks of reasoning, content or a call, which open, grow and close."""

    def __init__(self) -> None:
        self._kind: Kind | None = None  # of the open block
        self._pieces: list[str] = []

    @abc.abstractmethod
    def _open(self, kind: Kind, name: str) -> Events: ...

    @abc.abstractmethod
    def _grow(self, kind: Kind, text: str) -> Events: ...

    @abc.abstractmethod
    def _close(self, kind: Kind, text: str, cut_off: bool) -> Events: ...

    @abc.abstractmethod
    def _final(self) -> Json:
        """Return the whole answer, once all its events have been made."""

    def whole(self, answers: Sequence[Sequence[Chunk]]) -> Json:
        for events in (*(self.step(0, chunk) for chunk in answers[0]), self.closing()):
            list(events)
        return self._final()

    def step(self, choice: int, chunk: Chunk) -> Events:
        for kind, text in chunk.parts:
            if kind == "call" or kind not in ("arguments", self._kind):
                yield from self._close_block(cut_off=False)
                self._kind = kind
                yield from self._open(kind, text)
            if kind != "call" and self._kind:
                self._pieces.append(text)
                yield from self._grow(self._kind, text)
        if chunk.finish_reason:
            yield from self._close_block(chunk.finish_reason == "length")

    def _close_block(self, cut_off: bool) -> Events:
        if self._kind:
            yield from self._close(self._kind, "".join(self._pieces), cut_off)
        self._kind, self._pieces = None, []
