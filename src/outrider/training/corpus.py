"""The target's answers with its hidden states, cached on the disk in shards.

A shard is a safetensors file. Example n has the tensors `n.tokens`, `n.top` and, for each layer
whose states are kept, `n.LAYER`. The metadata has the `seconds` that went into the shard.
"""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import count, islice
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from outrider import stored
from outrider.engine.answer.results import Result
from outrider.engine.engine import Engine
from outrider.models.checkpoint import Checkpoint
from outrider.sampling.options import Sampling
from outrider.training.prompts import follow_up, made_up_prompt
from outrider.training.recorder import Example, Recorder

AT_ONCE = 32  # answers in a batch
LONGEST_ANSWER = 160  # tokens; many short answers teach more than a few long ones
_SHARD = 24  # examples
_TEMPERATURE = 0.7  # for varied text; what is learned is the whole distribution anyway


def answers_folder(cache: Path, target: Checkpoint, prompts: Sequence[list[int]] | None) -> Path:
    """Name the folder for these weights and prompts, and take over an earlier release's."""

    def name(version: str) -> str:
        key = hashlib.sha256(ascii((version, prompts)).encode()).hexdigest()
        return f"{target.label}-{key[:12]}"

    folder = stored.TRAINING.path(cache, name(target.version()))
    for former in target.former_versions():
        with contextlib.suppress(OSError):  # mostly, there is none
            folder.with_name(name(former)).rename(folder)
    return folder


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.seconds = 0.0
        self.size = 0  # bytes
        self.tokens = 0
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

    def example(self, number: int, layers: Iterable[int] = ()) -> Example:
        with safe_open(self._places[number], "np") as file:
            tokens, top = (file.get_tensor(f"{number}.{part}") for part in ("tokens", "top"))
            return Example(tokens, top, {n: file.get_tensor(f"{number}.{n}") for n in layers})

    def extend(
        self,
        engine: Engine,
        recorder: Recorder,
        prompts: Sequence[list[int]] | None,
        follow_ups: bool,
        enough: Callable[[float], bool],
    ) -> None:
        """Answer more prompts, until they run out or `enough(seconds so far)` says so."""
        stop, started = threading.Event(), time.monotonic() - self.seconds
        every = count() if prompts is None else range(len(prompts))
        todo: Iterator[int] = (number for number in every if number not in self._places)

        def answer(prompt: list[int], number: int) -> Result | None:
            sampling = Sampling(temperature=_TEMPERATURE, seed=number, max_tokens=LONGEST_ANSWER)
            with engine.stream(prompt, sampling, drafters=[recorder]) as stream:
                return None if any(stop.is_set() for _ in stream) else stream.result()

        def converse(number: int) -> Example | None:
            prompt = made_up_prompt(engine, number) if prompts is None else prompts[number]
            first = answer(prompt, number)
            if first and follow_ups and (turn := follow_up(engine, first.text, number)):
                prompt = recorder.tokens(number)[:-1] + turn  # which has its own end token
                if len(prompt) < engine.max_context:
                    answer(prompt, number)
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
                    running |= {pool.submit(converse, number): number for number in more}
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
        tensors: dict[str, Any] = {
            f"{number}.{part}": values
            for number, (tokens, top, states) in examples.items()
            for part, values in [("tokens", tokens), ("top", top), *states.items()]
        }
        shard = self._folder / f"{min(examples):08}.safetensors"
        stored.TRAINING.write(shard, save(tensors, {"seconds": str(seconds)}))
        self._index(shard)

    def _index(self, shard: Path) -> None:
        with safe_open(shard, "np") as file:
            numbers = {int(name.partition(".")[0]) for name in file.keys()}  # noqa: SIM118
            self.tokens += sum(file.get_slice(f"{n}.top").get_shape()[0] for n in numbers)
            self.seconds += float(file.metadata()["seconds"])
        self._places |= dict.fromkeys(numbers, shard)
        self.size += shard.stat().st_size
