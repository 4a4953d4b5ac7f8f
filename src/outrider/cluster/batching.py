"""A batch job on Ray Data, with one engine in each actor. The journal stays with the driver."""

import functools
import itertools
import json
import logging
from collections.abc import Generator, Iterator
from typing import Any

from outrider.batch.answering import Answer, Task, answer_rows
from outrider.batch.rows import InputRow
from outrider.cluster.connection import Recipe, connected
from outrider.engine.engine import Engine
from outrider.errors import OutriderError

_BATCHES_IN_A_BLOCK = 2  # a block is what a dead worker loses, and what the last one waits for


class _Worker:
    def __init__(self, recipe: Recipe, task: Task) -> None:
        self._recipe, self._task = recipe, task

    @functools.cached_property
    def _engine(self) -> Engine:
        return self._recipe()

    def __call__(self, block: dict[str, Any]) -> dict[str, list[str]]:
        rows = [(number, InputRow(*row)) for number, row in map(json.loads, block["json"])]
        at_once = self._recipe.keywords["max_sequences"]
        try:
            answers = answer_rows(self._engine, self._task, rows, at_once)
            return {"json": list(map(json.dumps, answers))}
        except OutriderError as error:  # raised, it would come back wrapped in tracebacks
            return {"error": [str(error)]}


def answer_on_ray(
    address: str,
    recipe: Recipe,
    workers: int | None,
    task: Task,
    rows: Iterator[tuple[int, InputRow]],
) -> Generator[tuple[int, Answer], None, None]:
    with connected(address, recipe, workers) as share:
        import pyarrow
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        size, blocks = _BATCHES_IN_A_BLOCK * recipe.keywords["max_sequences"], list[Any]()
        while block := list(itertools.islice(rows, size)):
            blocks.append(ray.put(pyarrow.table({"json": list(map(json.dumps, block))})))
        answered = ray.data.from_arrow_refs(blocks).map_batches(
            _Worker,
            fn_constructor_args=(share.recipe, task),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=min(share.engines, len(blocks))),
            **share.resources,
        )
        for batch in answered.iter_batches(batch_size=None, prefetch_batches=0):
            if "error" in batch:
                raise OutriderError(batch["error"][0])
            yield from map(json.loads, batch["json"])
