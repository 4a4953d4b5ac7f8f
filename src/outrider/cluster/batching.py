"""A batch job on Ray Data, with one engine in each actor. The journal stays with the driver."""

import functools
import itertools
import json
import logging
from collections import Counter
from typing import Any

from outrider.batch.answering import Answer, Answers, Rows, Task, answer_rows, failure
from outrider.batch.rows import InputRow
from outrider.cluster.connection import Recipe, connected
from outrider.engine.engine import Engine
from outrider.errors import OutriderError

_BATCHES_IN_A_BLOCK = 2  # a block is what a dead worker loses, and what the last one waits for
_MOST_ATTEMPTS = 2
_DIES = OutriderError("The row ended its worker each time that it was tried.")


class _Attempts:
    """A Ray actor that outlives the workers, and counts how often each piece of work was begun."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def begin(self, work: str) -> int:
        self._counts[work] += 1
        return self._counts[work]

    def end(self, work: str) -> None:
        del self._counts[work]


class _Worker:
    """Ray gives a dead worker's block to another. If that keeps happening, a row is to blame."""

    def __init__(self, recipe: Recipe, task: Task, attempts: Any) -> None:
        self._recipe, self._task, self._attempts = recipe, task, attempts

    @functools.cached_property
    def _engine(self) -> Engine:
        return self._recipe()

    def __call__(self, block: dict[str, Any]) -> dict[str, list[str]]:
        rows = [(number, InputRow(*row)) for number, row in map(json.loads, block["json"])]
        try:
            loading = f"loading for {rows[0][0]}"
            if self._begin(loading) > _MOST_ATTEMPTS + 1:
                raise OutriderError("The workers keep dying while they load the model.")
            engine = self._engine
            self._end(loading)
            answers = self._answer(engine, f"the block from {rows[0][0]}", rows)
            if answers is None:  # one at a time, to find the row
                alone = ((row, self._answer(engine, f"row {row[0]}", [row])) for row in rows)
                answers = [
                    own[0] if own else (row[0], failure(row[1], _DIES)) for row, own in alone
                ]
            return {"json": list(map(json.dumps, answers))}
        except OutriderError as error:  # raised, it would come back wrapped in tracebacks
            return {"error": [str(error)]}

    def _answer(
        self, engine: Engine, work: str, rows: list[tuple[int, InputRow]]
    ) -> list[tuple[int, Answer]] | None:
        """Return None if these rows have ended too many workers."""
        if self._begin(work) > _MOST_ATTEMPTS:
            return None
        at_once = self._recipe.keywords["max_sequences"]
        answers = list(answer_rows(engine, self._task, iter(rows), at_once))
        self._end(work)
        return answers

    def _begin(self, work: str) -> int:
        import ray

        return int(ray.get(self._attempts.begin.remote(work)))

    def _end(self, work: str) -> None:
        import ray

        ray.get(self._attempts.end.remote(work))


def answer_on_ray(
    address: str, recipe: Recipe, workers: int | None, task: Task, rows: Rows
) -> Answers:
    with connected(address, recipe, workers) as share:
        import pyarrow
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        size, blocks = _BATCHES_IN_A_BLOCK * recipe.keywords["max_sequences"], list[Any]()
        while block := list(itertools.islice(rows, size)):
            blocks.append(ray.put(pyarrow.table({"json": list(map(json.dumps, block))})))
        attempts = (
            ray.remote(_Attempts).options(num_cpus=0, max_restarts=-1, max_task_retries=-1).remote()
        )
        answered = ray.data.from_arrow_refs(blocks).map_batches(
            _Worker,
            fn_constructor_args=(share.recipe, task, attempts),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=min(share.engines, len(blocks))),
            **share.resources,
        )
        for batch in answered.iter_batches(batch_size=None, prefetch_batches=0):
            if "error" in batch:
                raise OutriderError(batch["error"][0])
            yield from map(json.loads, batch["json"])
