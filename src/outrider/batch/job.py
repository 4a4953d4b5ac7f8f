"""One job, from wherever it was left to a whole output file."""

import contextlib
import dataclasses
import datetime
import glob
import hashlib
import json
import logging
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider._core import ARITHMETIC
from outrider.batch.answering import COLUMNS, OPTIONAL_COLUMNS, Answer, Task
from outrider.batch.journal import Journal
from outrider.batch.outputs import writer_for
from outrider.batch.rows import InputRow, read_rows
from outrider.errors import OutriderError, first_line
from outrider.files.writing import write_whole
from outrider.progress import progress_bar
from outrider.sampling.options import drawn_seed

log = logging.getLogger("outrider.progress")

Answerer = Callable[
    [Task, Iterator[tuple[int, InputRow]]], Generator[tuple[int, Answer], None, None]
]


@dataclass(frozen=True)
class Job:
    input: Path
    output: Path
    column: str | None
    task: Task
    model: dict[str, Any]  # all else that the text depends on

    def identity(self) -> dict[str, Any]:
        """Drafters, threads and machines change no text, so a job may go on with others."""
        facts = {"input": _digest(self.input), "column": self.column, **self.model}
        facts |= {"raw": self.task.raw, "system": self.task.system, **vars(self.task.sampling)}
        return dict(json.loads(json.dumps(facts, default=str)))


def run(job: Job, answerer: Answerer) -> dict[str, Any]:
    """Return the journal's facts, with the counts of `rows` and of those that `failed`."""
    writer_for(job.output)
    identity, path = job.identity(), job.output.with_name(f"{job.output.name}.job")
    job.output.parent.mkdir(parents=True, exist_ok=True)
    with Journal.open(path) as journal:
        if not journal.facts and not job.output.exists():
            drawn = drawn_seed() if identity["seed"] is None else identity["seed"]
            journal.begin(read_rows(job.input, job.column), {"job": identity, "seed": drawn})
        _check_date(job.task.date, journal.facts, path)
        if _is_finished(job, identity, journal.facts, path):
            log.info("%s is already whole.", job.output)
        else:
            _answer(job, journal, answerer)
            _write(job, journal)
        journal.drop_rows()
        return journal.facts


def _check_date(asked: datetime.date | None, facts: dict[str, Any], path: Path) -> None:
    if asked and facts.get("date", str(asked)) != str(asked):
        raise OutriderError(
            f"{path} belongs to a job with another date, {facts['date']}. Drop the date to go on."
        )


def _is_finished(job: Job, identity: dict[str, Any], facts: dict[str, Any], path: Path) -> bool:
    theirs, written = facts.get("job", identity), job.output.exists()
    same_seed = identity["seed"] == facts.get("seed")
    for name in identity.keys() - ({"seed"} if same_seed else set()):
        if identity[name] != theirs.get(name):
            raise OutriderError(
                f"{path} belongs to a job with another {name}. Choose another output, or delete "
                f"that file{f' and {job.output}' if written else ''} to start over."
            )
    if written and (job.output.is_dir() or facts.get("output") != _digest(job.output)):
        raise OutriderError(f"{job.output} exists and is not this job's. Choose another output.")
    return written


def _answer(job: Job, journal: Journal, answerer: Answerer) -> None:
    done, total = journal.counts()
    if not total:  # the job had ended, and its output has been deleted since
        journal.begin(read_rows(job.input, job.column), {})
        done, total = journal.counts()
    if done:
        log.info("Going on after %s of %s rows.", f"{done:,}", f"{total:,}")
    if done == total:
        return
    if done and journal.facts.get("arithmetic", 1) != ARITHMETIC:
        log.warning(
            "This job was begun by a release that rounds differently. Its %s finished rows are "
            "kept. The other answers are as accurate, but may not be the ones that it would give.",
            f"{done:,}",
        )
    journal.note({"arithmetic": ARITHMETIC})
    sampling = dataclasses.replace(job.task.sampling, seed=journal.facts["seed"])
    if "date" not in journal.facts:  # so that a job's prompts stay the same past midnight
        journal.note({"date": str(job.task.date or datetime.date.today())})
    date = datetime.date.fromisoformat(journal.facts["date"])
    task = dataclasses.replace(job.task, sampling=sampling, date=date)
    answers = answerer(task, journal.pending())
    with contextlib.closing(answers), progress_bar("Answering") as show:
        for count, (number, answer) in enumerate(answers, done + 1):
            journal.record(number, answer)
            show(count / total)


def _write(job: Job, journal: Journal) -> None:
    for leftover in job.output.parent.glob(f"{glob.escape(job.output.name)}.????????.partial"):
        leftover.unlink()
    if job.output.exists():
        raise OutriderError(f"{job.output} has appeared meanwhile. Move it, and run the job again.")
    found = {name for answer in journal.answers() for name in answer}
    found |= {"logprobs"} if job.task.sampling.logprobs is not None else set()
    columns = [*COLUMNS, *(name for name in OPTIONAL_COLUMNS if name in found)]
    with write_whole(job.output) as file:
        writer_for(job.output)(file, journal.answers(), columns)
        file.flush()
        failed = sum(answer["error"] is not None for answer in journal.answers())
        # Noted before the file takes its place, so that a kill between the two loses nothing.
        journal.note(
            {"output": _digest(Path(file.name)), "rows": journal.counts()[1], "failed": failed}
        )


def _digest(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise OutriderError(f"{path} is not a file, and a job must be able to read it again.")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise OutriderError(f"Cannot read {path}: {first_line(error)}.") from error
