"""The objects that users hold."""

from collections.abc import Iterable
from typing import ClassVar, Literal, NamedTuple, Self

from outrider.embedding.encoder import Encoder, Item, Job
from outrider.errors import OutriderError, optional_number
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf import llama_library
from outrider.models.last_use import note_use
from outrider.models.model import Model, PathName
from outrider.models.purpose import Purpose, wrong_purpose
from outrider.models.text.long_texts import LONGEST_TOKEN, check_characters
from outrider.models.text.tokenizer import check_unicode
from outrider.runners.hardware.threads import default_threads
from outrider.runners.llama_cpp.backend import gpus_for
from outrider.runners.runtime import Runtime
from outrider.sampling.logits import FloatArray

Role = Literal["query", "document"]


class EncoderModel:
    """Args:
    model: A hub name, a folder, a GGUF file, a model of Ollama's, or a `Model` with a `device`.
    threads: By default, the cores that this process may use.
    offline: Never use the network.
    """

    PURPOSE: ClassVar[Purpose]

    def __init__(
        self, model: Model | PathName, *, threads: int | None = None, offline: bool = False
    ) -> None:
        model = model if isinstance(model, Model) else Model(model)
        checkpoint = Checkpoint.find(model, offline)
        self.name, threads = checkpoint.short_name, optional_number("threads", threads, 1, 1024)
        if checkpoint.purpose != self.PURPOSE:
            raise wrong_purpose(self.name, checkpoint.purpose)
        if checkpoint.adapter:
            raise OutriderError(f"An adapter cannot be merged into {self.name}.")
        self._encoder: Encoder | None = _encoder_for(model, checkpoint, threads, offline)
        self.max_context, self.weight_bytes = self._encoder.max_context, self._encoder.weight_bytes
        note_use(model.cache, checkpoint)

    def close(self) -> None:
        self._encoder = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _job(self, items: list[Item], role: str | None, truncate: bool) -> Job:
        if self._encoder is None:
            raise OutriderError(f"{self.name} is closed.")
        return Job(self._encoder, items, role, truncate, self.name)

    def _checked(self, texts: Iterable[str], name: str, truncate: bool) -> list[str]:
        listed = [] if isinstance(texts, str) or not isinstance(texts, Iterable) else list(texts)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in listed):
            raise OutriderError(f"{name} must be a list of strings.")
        for number, text in enumerate(listed, 1):
            check_unicode(text)
            if not truncate:
                check_characters(f"Text {number}", text, self.name, self.max_context)
        return [text[: LONGEST_TOKEN * self.max_context] for text in listed]


class Embedder(EncoderModel):
    """Turns texts into vectors that lie close together if the texts mean much the same."""

    PURPOSE = "embedding"

    def embed(
        self, texts: Iterable[str], *, role: Role | None = None, truncate: bool = False
    ) -> FloatArray:
        """Return (texts, dimensions).

        `role` picks the model's prompt for queries or for documents, if it has such. A text that is
        longer than `max_context` tokens is refused or, with `truncate`, loses its end.
        """
        return self.job(texts, role, truncate).result()

    def job(self, texts: Iterable[str], role: Role | None, truncate: bool) -> Job:
        """For Outrider's own server."""
        if role not in (None, "query", "document"):
            raise OutriderError(f"role must be query or document, not {role!r}.")
        return self._job([*self._checked(texts, "texts", truncate)], role, truncate)


class Ranked(NamedTuple):
    position: int  # of the document in the list that was given
    score: float


class Reranker(EncoderModel):
    """Scores how well each of some documents answers a query."""

    PURPOSE = "rerank"

    def rank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> list[Ranked]:
        """Return all documents, the best first. With `truncate`, a long one loses its end."""
        return ranking(self.job(query, documents, truncate).result())

    def job(self, query: str, documents: Iterable[str], truncate: bool) -> Job:
        """For Outrider's own server."""
        if not isinstance(query, str):
            raise OutriderError("query must be a string.")
        (query,) = self._checked([query], "query", truncate)
        texts = self._checked(documents, "documents", truncate)
        return self._job([(query, text) for text in texts], None, truncate)


def ranking(scores: FloatArray) -> list[Ranked]:
    ranked = (Ranked(position, float(row[0])) for position, row in enumerate(scores))
    return sorted(ranked, key=lambda each: -each.score)


def _encoder_for(
    model: Model, checkpoint: Checkpoint, threads: int | None, offline: bool
) -> Encoder:
    runtime = Runtime(1, cache=model.cache)
    runtime.check_room(checkpoint, checkpoint.weights_size(), "its own precision", lambda _: "")
    if not checkpoint.gguf:
        from outrider.embedding.on_torch import TorchEncoder

        return TorchEncoder(model, checkpoint, checkpoint.purpose == "rerank", threads, offline)
    if not llama_library.is_installed():
        raise OutriderError(f"{checkpoint.short_name} needs llama.cpp. {llama_library.INSTALL}")
    from outrider.embedding.on_llama_cpp import LlamaEncoder
    from outrider.runners.llama_cpp.trial import check_opens

    gpus = gpus_for(model.device)
    check_opens(checkpoint.shards(), model.cache, program=LlamaEncoder.__module__)
    return LlamaEncoder(checkpoint.gguf, gpus, threads or default_threads(model.cache))
