"""The target's answers with its hidden states, cached on the disk in shards.

A shard is a safetensors file. Example n has the tensors `n.tokens`, `n.states`, `n.final` and
`n.top`, and the metadata has the `seconds` that went into the shard.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import count, islice
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from outrider.engine.engine import Engine
from outrider.files.writing import write_whole
from outrider.sampling.options import Sampling
from outrider.training.prompts import made_up_prompt
from outrider.training.recorder import Example, Recorder

AT_ONCE = 24  # answers in a batch
LONGEST_ANSWER = 160  # tokens; many short answers teach more than a few long ones
_SHARD = 24  # examples
_TEMPERATURE = 0.4  # near the likeliest text, but out of its loops


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.seconds = 0.0
        self.size = 0  # bytes
        self.answer_tokens = 0
        self._folder = folder
        self._places: dict[int, Path] = {}
        for shard in sorted(folder.glob("*.safetensors")):
            try:
                self._index(shard)
            except (SafetensorError, OSError, ValueError, KeyError, TypeError):
                shard.unlink(missing_ok=True)  # its examples will be made again

    @property
    def numbers(self) -> list[int]:
        return sorted(self._places)

    def __getitem__(self, number: int) -> Example:
        with safe_open(self._places[number], "np") as file:
            return Example(*(file.get_tensor(f"{number}.{part}") for part in Example._fields))

    def extend(
        self,
        engine: Engine,
        recorder: Recorder,
        prompts: Sequence[list[int]] | None,
        enough: Callable[[float], bool],
    ) -> None:
        """Answer more prompts, until they run out or `enough(seconds so far)` says so."""
        stop, started = threading.Event(), time.monotonic() - self.seconds
        every = count() if prompts is None else range(len(prompts))
        todo: Iterator[int] = (number for number in every if number not in self._places)

        def answer(number: int) -> Example | None:
            prompt = made_up_prompt(engine, number) if prompts is None else prompts[number]
            sampling = Sampling(temperature=_TEMPERATURE, seed=number, max_tokens=LONGEST_ANSWER)
            with engine.stream(prompt, sampling, drafters=[recorder]) as stream:
                for _ in stream:
                    if stop.is_set():
                        break
            return recorder.take(number)

        running: dict[Future[Example | None], int] = {}
        made: dict[int, Example] = {}
        pool = ThreadPoolExecutor(AT_ONCE)
        try:
            while True:
                if enough(time.monotonic() - started):
                    stop.set()
                else:
                    more = islice(todo, AT_ONCE - len(running))
                    running |= {pool.submit(answer, number): number for number in more}
                if not running:
                    return
                for future in wait(running, 1, FIRST_COMPLETED).done:
                    number, example = running.pop(future), future.result()
                    made |= {number: example} if example else {}
                if made and (len(made) >= _SHARD or not running):
                    self._write(made, time.monotonic() - started - self.seconds)
                    made = {}
        finally:
            stop.set()
            pool.shutdown(wait=False)

    def _write(self, examples: dict[int, Example], seconds: float) -> None:
        tensors = {
            f"{number}.{part}": values
            for number, example in examples.items()
            for part, values in example._asdict().items()
        }
        with write_whole(shard := self._folder / f"{min(examples):08}.safetensors") as file:
            file.write(save(tensors, {"seconds": str(seconds)}))
        self._index(shard)

    def _index(self, shard: Path) -> None:
        with safe_open(shard, "np") as file:
            numbers = {int(name.partition(".")[0]) for name in file.keys()}  # noqa: SIM118
            self.answer_tokens += sum(file.get_slice(f"{n}.top").get_shape()[0] for n in numbers)
            self.seconds += float(file.metadata()["seconds"])
        self._places |= dict.fromkeys(numbers, shard)
        self.size += shard.stat().st_size
