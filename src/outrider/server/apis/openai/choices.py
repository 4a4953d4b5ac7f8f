"""What chat completions and completions share: their fields, and answers made of choices."""

import abc
import time
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from outrider.drafters.lookup.drafter import PREDICTION
from outrider.engine.answer.results import Chunk
from outrider.sampling.options import Sampling
from outrider.server.apis import fields as f
from outrider.server.apis import foreign
from outrider.server.apis.reply import Events, Reply, joined, new_id
from outrider.server.apis.steps import step_of
from outrider.server.errors import ApiError, Json
from outrider.speculation.metrics import DrafterMetrics, Metrics, SourceMetrics

NO_LIMIT = -1  # for max_tokens, as in llama.cpp


class Prediction(f.Open):
    type: Literal["content"]
    content: str | f.Items[f.Text]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class StreamOptions(f.Open):
    include_usage: bool = False
    include_steps: bool = False  # ours: each step's tree, for the playground


class WithChoices(f.Generating):
    """A field that is not known here is refused, as it may be meant to change the answer."""

    model_config = ConfigDict(extra="forbid")

    stream_options: StreamOptions = StreamOptions()
    return_progress: bool = False  # as in llama.cpp
    n: Annotated[int, Field(ge=1, le=f.MOST_CHOICES)] = 1
    best_of: f.Count | None = None
    stop: str | f.List[str] | None = None
    prediction: Prediction | None = None
    response_format: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_our_names(cls, values: Any) -> Any:
        if isinstance(values, dict):
            foreign.rename_as_openais(values)
        return values

    @field_validator("response_format")
    @classmethod
    def _known_format(cls, format: dict[str, Any]) -> dict[str, Any]:
        if format.get("type") not in ("text", "json_object", "json_schema"):
            raise ValueError("its type must be text, json_object or json_schema")
        return format

    @property
    def _shows_guesses(self) -> bool:
        return self.stream_options.include_steps or self.prediction is not None

    def _shared_options(self) -> Json:
        """Return the options of `Sampling` that both APIs give in the same way."""
        return {"stop": self.stop or None, "response_format": self.response_format}

    def _shared_fields(self) -> Json:
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of is not supported, unless it is 1 or equals n.", "best_of")
        return {"n": self.n, "prediction": self.prediction and self.prediction.text}


class ChoicesReply(Reply):
    ID: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]
    END = b"data: [DONE]\n\n"

    def __init__(self, started: f.Started, body: WithChoices) -> None:
        super().__init__(started.streams)
        self._engine, self._options, self._n = started.served.engine, body.stream_options, body.n
        self._sampling, self._began = started.request.sampling or Sampling(), time.perf_counter()
        self._head: Json = {"id": new_id(self.ID), "created": int(time.time())}
        self._head |= {"model": started.served.name, "seed": self._sampling.seed}
        self.shows_progress = body.return_progress

    @abc.abstractmethod
    def _choice(self, index: int, chunk: Chunk, whole: bool) -> Json: ...

    def whole(self, answers: Sequence[Sequence[Chunk]]) -> Json:
        choices = [self._choice(n, joined(chunks), True) for n, chunks in enumerate(answers)]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def step(self, choice: int, chunk: Chunk) -> Events:
        event = self._event([self._choice(choice, chunk, False)])
        if self._options.include_steps:
            event["step"] = step_of(self._engine, chunk, time.perf_counter() - self._began)
        yield event

    def progress(self) -> Events:
        total, read = self.streams[0].prompt_tokens, self.streams[0].prompt_tokens_read
        yield self._event([]) | {"prompt_progress": {"total": total, "processed": read}}

    def closing(self) -> Events:
        if self._options.include_usage:
            yield self._event([]) | {"usage": self._usage()}

    def _event(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._options.include_usage else {}
        return self._head | {"object": self.CHUNK, "choices": choices} | usage

    def _usage(self) -> Json:
        results = [stream.result() for stream in self.streams]
        each = [result.metrics for result in results]
        total, once = sum(each, Metrics()), sum(each[:: self._n], Metrics())
        lookup = total.drafters.get("lookup", DrafterMetrics())
        predicted = lookup.sources.get(PREDICTION, SourceMetrics())
        return {
            "prompt_tokens": once.prompt_tokens,
            "completion_tokens": total.output_tokens,
            "total_tokens": once.prompt_tokens + total.output_tokens,
            "prompt_tokens_details": {"cached_tokens": once.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": sum(result.reasoning_tokens for result in results),
                "accepted_prediction_tokens": predicted.accepted,
                "rejected_prediction_tokens": predicted.drafted - predicted.accepted,
            },
        }
