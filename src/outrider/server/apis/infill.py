"""llama.cpp's `/infill`, which editors call for autocomplete."""

import dataclasses
import re
import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any

from pydantic import Field, model_validator

from outrider.chat.infill import infill, other_files
from outrider.engine.answer.results import Chunk, Piece
from outrider.engine.engine import Engine
from outrider.engine.request import Request
from outrider.errors import PromptTooLong
from outrider.server.apis import fields as f
from outrider.server.apis.reply import Events, Reply
from outrider.server.errors import Json, blamed

_ANSWER_ROOM = 256  # tokens that a prompt which is cut short leaves free; at most a quarter


class File(f.Open):
    filename: str = "tmp"
    text: str = ""


class InfillBody(f.Generating):
    PROMPT_FIELD = "input_prefix"
    OWN_NAMES = {"max_tokens": "n_predict"}

    input_prefix: str
    input_suffix: str
    input_extra: f.Items[File] = []
    prompt: str = ""  # the start of the cursor's line
    n_predict: int = -1  # which is no limit
    stop: str | f.List[str] | None = None
    least_indent: Annotated[int, Field(ge=0)] = 0
    most_milliseconds: float = -1
    response_fields: f.List[str] = []
    _is_truncated: bool = False

    @model_validator(mode="before")
    @classmethod
    def _with_our_names(cls, values: Any) -> Any:
        """The other APIs refuse these two."""
        if isinstance(values, dict):
            values["least_indent"] = values.pop("n_indent", None)
            values["most_milliseconds"] = values.pop("t_max_predict_ms", None)
        return values

    @property
    def only_reads(self) -> bool:
        return self.n_predict == 0

    def translated(self, served: f.Served) -> list[Request]:
        with blamed("input_prefix", {"suffix": "/infill"}):
            tokens, ends = self._fitted(served.engine)
        limit = self.n_predict if self.n_predict > 0 else None
        own = {"max_tokens": limit, "stop": self.stop or None, "stop_tokens": ends}
        return self._requests([tokens], self._sampling(served.engine, **own), served)

    def _fitted(self, engine: Engine) -> tuple[list[int], list[int]]:
        """Drop what is furthest from the cursor, in steps that typing seldom moves."""
        prefix, suffix = self.input_prefix + self.prompt, self.input_suffix
        files = [(file.filename, file.text) for file in self.input_extra]
        most = engine.max_context - min(_ANSWER_ROOM, engine.max_context // 4)
        while True:
            filled = infill(engine.tokenizer, prefix, suffix)
            try:
                text = other_files(engine.tokenizer, files) + filled.prompt
                if len(tokens := engine.encode(text, check=True)) <= most or not prefix + suffix:
                    return tokens, filled.stop_tokens
            except PromptTooLong:
                if not (files or prefix or suffix):
                    raise
            self._is_truncated = True
            if files:
                files = files[(len(files) + 1) // 2 :]
            elif 3 * len(suffix) > len(prefix):
                suffix = suffix[: len(suffix) // 2]
            else:
                prefix = prefix[1 << max(0, len(prefix).bit_length() - 3) :]

    def reply(self, started: f.Started) -> Reply:
        return InfillReply(started, self, self._is_truncated)


class InfillReply(Reply):
    def __init__(self, started: f.Started, body: InfillBody, is_truncated: bool) -> None:
        super().__init__(started.streams)
        self._name, self._body, self._is_truncated = started.served.name, body, is_truncated
        self._reason = "none"
        # A line end, and then a line that is indented less than the editor asked for.
        self._dedent = re.compile(rf"\n[ \t]{{0,{max(0, body.least_indent - 1)}}}\S")

    async def chunks(self, choice: int) -> AsyncIterator[Chunk]:
        """End at a line that leaves the block or, once the time is up, at any line's end."""
        body, text, sent, began = self._body, "", 0, None
        async for chunk in self.streams[0]:
            text, began = text + chunk.text, began or time.perf_counter()
            end, reason = len(text), chunk.finish_reason
            is_late = 0 < body.most_milliseconds < 1000 * (time.perf_counter() - began)
            if body.least_indent and (found := self._dedent.search(text)):
                end, reason = found.start() + 1, "length"
            elif is_late and "\n" in text:
                end, reason = text.rindex("\n") + 1, "length"
            elif not reason and "\n" in text:  # the last line may yet be cut off
                end = text.rindex("\n") + 1 if self._may_cut(text) else end
            if reason:
                self._reason = self._stop_type(reason)
                self.streams[0].cancel()
            piece, sent = Piece(0, text[sent:end], None, None), max(sent, end)
            yield dataclasses.replace(chunk, pieces=[piece], finish_reason=reason)

    def _may_cut(self, text: str) -> bool:
        is_undecided = self._body.least_indent and not text.rpartition("\n")[2].strip()
        return bool(is_undecided or self._body.most_milliseconds > 0)

    def _stop_type(self, reason: str) -> str:
        if reason == "length":
            return "limit"
        return "eos" if self.streams[0].result().stop_string is None else "word"

    def whole(self, answers: Sequence[Sequence[Chunk]]) -> Json:
        return self._last("".join(chunk.text for chunk in answers[0]))

    def step(self, choice: int, chunk: Chunk) -> Events:
        if chunk.text:
            yield {"index": 0, "content": chunk.text, "stop": False}

    def closing(self) -> Events:
        yield self._last("")

    def _last(self, content: str) -> Json:
        metrics = self.streams[0].metrics
        read = metrics.prompt_tokens - metrics.cached_tokens
        timings = {
            "cache_n": metrics.cached_tokens,
            **_timings("prompt", read, metrics.seconds_to_first_token),
            **_timings("predicted", metrics.output_tokens, metrics.decode_seconds),
        }
        answer = {"index": 0, "content": content, "stop": True, "stop_type": self._reason} | {
            "model": self._name,
            "truncated": self._is_truncated,
            "tokens_cached": metrics.cached_tokens,
            "tokens_evaluated": metrics.prompt_tokens,
            "tokens_predicted": metrics.output_tokens,
            "timings": timings,
        }
        if not (wanted := self._body.response_fields):
            return answer
        answer |= {f"timings/{name}": value for name, value in timings.items()}
        return {name: answer[name] for name in wanted if name in answer}


def _timings(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / max(1, tokens),
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
