"""`/v1/embeddings`, `/v1/rerank`, and Ollama's two routes for embeddings."""

import abc
import base64
import time
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field, field_validator

from outrider.embedding.encoder import Job, normalised
from outrider.embedding.models import Embedder, EncoderModel, Reranker, ranking
from outrider.models.purpose import Purpose
from outrider.sampling.logits import FloatArray
from outrider.server.apis import fields as f
from outrider.server.apis.ollama.answers import KeepsAlive
from outrider.server.apis.ollama.replies import nanoseconds
from outrider.server.apis.reply import new_id
from outrider.server.errors import ApiError, Json

MOST_TEXTS = 2048  # in one request, as in OpenAI's API


class Encoding(f.Body, abc.ABC):
    """The body of a request that an `Embedder` or a `Reranker` answers."""

    PURPOSE: ClassVar[Purpose] = "embedding"
    PROMPT_FIELD = "input"

    @abc.abstractmethod
    def job(self, model: EncoderModel) -> Job: ...

    @abc.abstractmethod
    def answer(self, rows: FloatArray, tokens: int, name: str, timing: f.Timing) -> Json: ...


class Embedding(Encoding):
    input: str | f.List[str] = []
    dimensions: Annotated[int, Field(ge=0)] = 0  # which is all
    truncate: bool = False
    input_type: Literal["query", "document", "passage"] | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _is_text(cls, given: Any) -> Any:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError(
                "it must be text, as token ids are those of another model. In LangChain, set "
                "check_embedding_ctx_length=False"
            )
        if isinstance(given, list) and len(given) > MOST_TEXTS:
            raise ValueError(f"it has {len(given):,} texts, and the limit is {MOST_TEXTS:,}")
        return given

    def job(self, model: EncoderModel) -> Job:
        assert isinstance(model, Embedder)
        texts = [self.input] * bool(self.input) if isinstance(self.input, str) else self.input
        role = "document" if self.input_type == "passage" else self.input_type
        return model.job(texts, role, self.truncate)

    def _shortened(self, rows: FloatArray) -> FloatArray:
        if self.dimensions > rows.shape[1] > 0:
            raise ApiError(f"This model has only {rows.shape[1]:,} dimensions.", "dimensions")
        return normalised(rows[:, : self.dimensions]) if self.dimensions else rows


class EmbeddingsBody(Embedding):
    encoding_format: Literal["float", "base64"] = "float"

    def answer(self, rows: FloatArray, tokens: int, name: str, timing: f.Timing) -> Json:
        if not len(rows):
            raise ApiError("input must not be empty.", "input")
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(row)}
            for index, row in enumerate(self._shortened(rows))
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": name, "usage": usage}

    def _written(self, row: FloatArray) -> object:
        if self.encoding_format == "float":
            return row.tolist()
        return base64.b64encode(row.astype("<f4").tobytes()).decode()


class EmbedBody(KeepsAlive, Embedding):
    truncate: bool = True

    def answer(self, rows: FloatArray, tokens: int, name: str, timing: f.Timing) -> Json:
        answer = {"model": name, "embeddings": normalised(self._shortened(rows)).tolist()}
        counts = {
            "total_duration": nanoseconds(time.perf_counter() - timing.arrived),
            "load_duration": nanoseconds(timing.load_seconds),
            "prompt_eval_count": tokens,
        }
        return answer | counts if tokens else answer


class OlderEmbedBody(KeepsAlive, Embedding):
    PROMPT_FIELD = "prompt"

    input: Annotated[str, Field(validation_alias="prompt")] = ""

    def answer(self, rows: FloatArray, tokens: int, name: str, timing: f.Timing) -> Json:
        return {"embedding": rows.ravel().tolist()}


class Document(f.Open):
    text: str


class RerankBody(Encoding):
    """The fields that Cohere, Jina and vLLM share."""

    PURPOSE, PROMPT_FIELD = "rerank", "documents"

    query: str
    documents: Annotated[list[str | Document], Field(fail_fast=True, max_length=MOST_TEXTS)]
    top_n: Annotated[int, Field(ge=0)] = 0  # which is all
    return_documents: bool = True
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))
    max_tokens_per_doc: f.Count | None = None  # by which Cohere's clients allow truncation

    @property
    def _texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def job(self, model: EncoderModel) -> Job:
        assert isinstance(model, Reranker)
        return model.job(self.query, self._texts, self.truncate or bool(self.max_tokens_per_doc))

    def answer(self, rows: FloatArray, tokens: int, name: str, timing: f.Timing) -> Json:
        texts = self._texts
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index, score in ranking(rows)[: self.top_n or None]
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": new_id("rerank-"), "model": name, "results": results, "usage": usage}
