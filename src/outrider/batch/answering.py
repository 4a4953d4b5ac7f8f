"""Answering rows on one engine, through continuous batching."""

import dataclasses
import datetime
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from outrider.batch.rows import TOOL_FIELDS, InputRow
from outrider.chat.template import pinned
from outrider.engine.answer.results import Result
from outrider.engine.answer.stream import Stream
from outrider.engine.engine import Engine
from outrider.errors import OutriderError
from outrider.files.cells import encodable
from outrider.prompt_files import as_asked
from outrider.sampling.options import Sampling, derived_seed

Answer = dict[str, Any]  # by the output's columns
Rows = Iterator[tuple[int, InputRow]]  # each with its number
Answers = Generator[tuple[int, Answer], None, None]

COLUMNS = ("id", "text", "finish_reason", "prompt_tokens", "completion_tokens", "error")
OPTIONAL_COLUMNS = ("logprobs", "prompt_logprobs", "reasoning", "tool_calls")  # if any row has them


@dataclass(frozen=True)
class Task:
    """What is asked of every row."""

    sampling: Sampling
    raw: bool = False
    system: str | None = None
    prediction: str | None = None
    date: datetime.date | None = None  # that the chat template takes for today
    on_gpu: bool = False  # whether llama.cpp may take the model to a GPU unasked

    def start(self, engine: Engine, row: InputRow) -> Stream:
        if row.error:
            raise OutriderError(row.error)
        own: dict[str, Any] = {"seed": derived_seed(self.sampling.seed or 0, row.id)}
        own |= row.options or {}
        tools = {name: own.pop(name) for name in TOOL_FIELDS if name in own}
        return engine.stream(
            as_asked(engine, row.prompt, self.raw or row.raw, None if row.raw else self.system),
            dataclasses.replace(self.sampling, **own),
            prediction=self.prediction,
            read_ahead=False,
            chat_template_kwargs=pinned(self.date) if self.date else None,
            **tools,
        )


def answer_rows(engine: Engine, task: Task, rows: Rows, at_once: int) -> Answers:
    """Yield each row's number and answer, as they end."""
    engine.bound_prefix_cache()
    # Try the options once, so that a bad one stops the job instead of failing every row.
    engine.stream([0], task.sampling, prediction=task.prediction).cancel()
    running: dict[Future[Result], tuple[int, InputRow, Stream]] = {}
    with ThreadPoolExecutor(at_once) as pool:
        try:
            while True:
                while len(running) < at_once and (following := next(rows, None)):
                    number, row = following
                    try:
                        stream = task.start(engine, row)
                        running[pool.submit(stream.result)] = number, row, stream
                    except OutriderError as error:
                        yield number, failure(row, error)
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    number, row, _ = running.pop(future)
                    try:
                        yield number, _success(row, future.result())
                    except OutriderError as error:
                        yield number, failure(row, error)
        finally:
            for _, _, stream in running.values():
                stream.cancel()


def _success(row: InputRow, result: Result) -> Answer:
    counts = (result.metrics.prompt_tokens, len(result.tokens))
    values = (row.id, result.text, result.finish_reason, *counts, None)
    optional = {
        "logprobs": list(map(dataclasses.asdict, result.logprobs or ())),
        "prompt_logprobs": list(map(dataclasses.asdict, result.prompt_logprobs or ())),
        "reasoning": result.reasoning if result.text == result.content else "",
        "tool_calls": list(map(dataclasses.asdict, result.tool_calls)),
    }
    return dict(zip(COLUMNS, values, strict=True)) | {k: v for k, v in optional.items() if v}


def failure(row: InputRow, error: OutriderError) -> Answer:
    message = encodable(str(error))
    return dict(zip(COLUMNS, (row.id, "", "error", 0, 0, message), strict=True))
