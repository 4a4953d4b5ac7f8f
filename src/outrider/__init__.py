"""Speculative decoding: the same output, never slower, nothing to tune."""

from outrider.chat.replies.parts import ToolCall
from outrider.drafters import Drafter, Guess
from outrider.embedding.models import Embedder, Ranked, Reranker
from outrider.engine.answer.async_stream import AsyncStream
from outrider.engine.answer.prefill import Prefill
from outrider.engine.answer.results import Chunk, Result, Score
from outrider.engine.answer.stream import Stream
from outrider.engine.context import Context
from outrider.engine.engine import Engine
from outrider.engine.speculator import Speculator
from outrider.errors import OutriderError
from outrider.models.model import Model
from outrider.pairing.table import pick_draft_model
from outrider.runners.host import Callbacks
from outrider.sampling.options import Sampling
from outrider.speculation.metrics import DrafterMetrics, Metrics
from outrider.speculation.undo import Compatibility, Undo

__all__ = [
    "AsyncStream",
    "Callbacks",
    "Chunk",
    "Compatibility",
    "Context",
    "Drafter",
    "DrafterMetrics",
    "Embedder",
    "Engine",
    "Guess",
    "Metrics",
    "Model",
    "OutriderError",
    "Prefill",
    "Ranked",
    "Reranker",
    "Result",
    "Sampling",
    "Score",
    "Speculator",
    "Stream",
    "ToolCall",
    "Undo",
    "pick_draft_model",
]
