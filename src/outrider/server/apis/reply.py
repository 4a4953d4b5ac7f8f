"""What the server needs of an API's answer, whole or as server-sent events."""

import abc
import json
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence

from sse_starlette import ServerSentEvent

from outrider.chat.replies.parts import Kind, merged
from outrider.engine.answer.results import Chunk
from outrider.engine.answer.stream import Stream
from outrider.server.errors import ApiError, Json

Events = Iterator[Json]

KEEP_ALIVE_COMMENT = ServerSentEvent(comment="keep-alive", sep="\n")


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def as_event(event: Json) -> ServerSentEvent:
    """In the APIs whose events have a `type`, that is also their name."""
    return ServerSentEvent(json.dumps(event), event=event.get("type"), sep="\n")


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """Make one long chunk of a whole answer, so that it is written as a streamed one is."""
    return Chunk(
        [piece for chunk in chunks for piece in chunk.pieces],
        chunks[-1].finish_reason,
        parts=merged(part for chunk in chunks for part in chunk.parts),
        prompt_logprobs=chunks[0].prompt_logprobs,
    )


def not_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


class Reply(abc.ABC):
    END = b""  # follows the last event
    MEDIA_TYPE = "text/event-stream"

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.streams = streams  # one for each choice
        self.shows_progress = False

    @abc.abstractmethod
    def whole(self, answers: Sequence[Sequence[Chunk]]) -> Json: ...

    def opening(self) -> Events:
        return iter(())

    @abc.abstractmethod
    def step(self, choice: int, chunk: Chunk) -> Events: ...

    @abc.abstractmethod
    def closing(self) -> Events: ...

    def failure(self, error: ApiError) -> Events:
        yield error.for_openai()

    def chunks(self, choice: int) -> AsyncIterator[Chunk]:
        """An API that can end an answer early overrides this."""
        return self.streams[choice]

    def written(self, events: Events) -> bytes:
        return b"".join(as_event(event).encode() for event in events)

    def progress(self) -> Events:
        """Say how much of the prompt has been read, if it `shows_progress`."""
        return iter(())

    def keep_alive(self) -> ServerSentEvent | bytes:
        return KEEP_ALIVE_COMMENT


class BlockReply(Reply):
    """An answer made of blocks of reasoning, content or a call, which open, grow and close."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        super().__init__(streams)
        self._stream = streams[0]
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
