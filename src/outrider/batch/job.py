"""Running a batch job: start it or go on with it, and write its output once that is whole."""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider._core import ARITHMETIC
from outrider.batch.answering import Answers, Rows, Task
from outrider.batch.journal import Journal
from outrider.batch.kept import KeptCells
from outrider.batch.model_files import Fingerprints, changes
from outrider.batch.outputs import writer_for
from outrider.batch.rows import Input
from outrider.batch.table import Table
from outrider.errors import OutriderError
from outrider.files.failures import trying_to
from outrider.files.wanted import key_of
from outrider.files.writing import write_whole
from outrider.progress import progress_bar
from outrider.sampling.options import drawn_seed

log = logging.getLogger("outrider.progress")

Answerer = Callable[[Task, Rows], Answers]


@dataclass(frozen=True)
class Job:
    input: Input
    output: Path
    task: Task
    model: dict[str, Any]  # its weights, and the options that change its text
    model_files: Fingerprints = field(default_factory=dict)
    fields: Mapping[str, set[type]] = field(default_factory=dict)  # that become columns
    former_models: Sequence[list[str]] = ()  # what release 0.1 noted for the same weights
    limit: int | None = None  # how many rows to answer for now; a later run may go on from there

    @property
    def journal_path(self) -> Path:
        return self.output.with_name(f"{self.output.name}.job")

    def identity(self) -> dict[str, Any]:
        """Return all that must stay the same for a stopped job to go on.

        Drafters, threads and machines change no text, so they are not part of it. An option that
        is not used is None, so that it matches a job from a release that lacked the option.
        """
        input = self.input
        facts = {
            "input": _digest(input.path),
            "column": input.column,
            "template": input.template and input.template.text,
            "id_column": input.id_column and key_of(input.id_column),
            "--keep": list(map(key_of, input.keep)) or None,
            "--fields": bool(self.fields) or None,
            "--sheet": input.sheet and key_of(input.sheet),
            "--image-column": input.image_column and key_of(input.image_column),
            "--question": input.question,
            "raw": self.task.raw,
            "system": self.task.system,
        }
        facts |= self.model | vars(self.task.sampling)
        return dict(json.loads(json.dumps(facts, default=str)))


def check_files(input: Input, output: Path) -> None:
    """Refuse what can be known to be wrong without a model."""
    writer_for(output)
    input.check_columns()


def run(job: Job, answerer: Answerer) -> dict[str, Any]:
    """Return the journal's facts, with the `seed`, `input_rows` and the counts of the `Table`."""
    identity = job.identity()
    job.output.parent.mkdir(parents=True, exist_ok=True)
    with Journal.open(job.journal_path) as journal:
        if is_new := not journal.facts and not job.output.exists():
            drawn = drawn_seed() if identity["seed"] is None else identity["seed"]
            journal.begin(job.input.rows(), {"job": identity, "seed": drawn})
        if (begun := journal.facts.get("job", {})).get("model") in job.former_models:
            journal.note({"job": begun | {"model": identity["model"]}})
        _check_same_job(job, identity, journal.facts)
        if not is_new:
            _check_same_rows(job, journal)
        if _is_finished(job, journal):
            log.info("%s is already whole.", job.output)
        else:
            journal.note({"model_files": job.model_files})  # a job of version 1 had none yet
            with tempfile.TemporaryFile(dir=job.output.parent) as scratch:
                kept = KeptCells(job.input, scratch, job.limit)
                _answer(job, journal, answerer)
                _write(job, journal, kept)
        if journal.facts["rows"] >= journal.counts()[1]:
            journal.drop_rows()
        return journal.facts


def _check_same_job(job: Job, identity: dict[str, Any], facts: dict[str, Any]) -> None:
    path, date = job.journal_path, job.task.date
    if date and facts.get("date", str(date)) != str(date):
        raise OutriderError(
            f"{path} belongs to a job with another date, {facts['date']}. Drop the date to go on."
        )
    theirs = facts.get("job", identity)
    others = [name for name in identity if identity[name] != theirs.get(name)]
    if "seed" in others and identity["seed"] == facts.get("seed"):  # the one that was drawn
        others.remove("seed")
    way_out = _way_out(job)
    if others:
        raise OutriderError(
            f"{path} belongs to a job with another {' and '.join(others)}. Choose {way_out}"
        )
    if changed := list(changes(facts.get("model_files", {}), job.model_files)):
        raise OutriderError(
            f"{path} belongs to a job that began before a change to the model's "
            f"{' and '.join(changed)}. Undo the change, choose {way_out}"
        )


def _check_same_rows(job: Job, journal: Journal) -> None:
    """Refuse a job whose unchanged input gave other rows to the release that began it."""
    difference = None
    if journal.counts()[1]:
        if place := journal.first_difference(job.input.rows()):
            difference = f"from {place} on"
    elif _has_own_output(job, journal.facts):  # of a finished job, only the count is left
        then, now = journal.facts["rows"], sum(1 for _ in job.input.records())
        difference = f"as {now:,} rows and not {then:,}" if now != then else None
    if difference:
        raise OutriderError(
            f"{job.journal_path} belongs to a job that an earlier release began. Its input is now "
            f"read differently, {difference}. Choose {_way_out(job)}"
        )


def _way_out(job: Job) -> str:
    files = f"that file and {job.output}" if job.output.exists() else "that file"
    return f"another output, or delete {files} to start over."


def _has_own_output(job: Job, facts: dict[str, Any]) -> bool:
    """Tell whether the output is there as this job wrote it, with or without a limit."""
    own = (facts.get("output"), facts.get("shorter_output"))
    return job.output.is_file() and _digest(job.output) in own


def _is_finished(job: Job, journal: Journal) -> bool:
    """An output with more rows than the limit asks for is left as it is."""
    if not job.output.exists():
        return False
    if not _has_own_output(job, facts := journal.facts):
        raise OutriderError(f"{job.output} exists and is not this job's. Choose another output.")
    has_enough_rows: bool = facts["rows"] >= journal.counts(job.limit)[1]
    return has_enough_rows and _digest(job.output) == facts["output"]


def _answer(job: Job, journal: Journal, answerer: Answerer) -> None:
    if not journal.counts()[1]:  # the job had ended, and its output has been deleted since
        journal.begin(job.input.rows(), {})
    done, total = journal.counts(job.limit)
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
    if done and journal.facts.get("on_gpu") and not job.task.on_gpu:
        log.warning("This job began on a GPU, and goes on without. Near ties may fall otherwise.")
    if "on_gpu" not in journal.facts or not done:  # a job keeps the runner that it began on
        journal.note({"on_gpu": job.task.on_gpu and not done})
    task = dataclasses.replace(
        job.task, sampling=sampling, date=date, on_gpu=journal.facts["on_gpu"]
    )
    answers = answerer(task, journal.pending(job.limit))
    with contextlib.closing(answers), progress_bar("Answering") as show:
        for count, (number, answer) in enumerate(answers, done + 1):
            journal.record(number, answer)
            show(count / total)


def _write(job: Job, journal: Journal, kept: KeptCells) -> None:
    if job.output.exists() and not _has_own_output(job, journal.facts):
        raise OutriderError(f"{job.output} has appeared meanwhile. Move it, and run the job again.")
    shorter = _digest(job.output) if job.output.exists() else None  # from a run with a lower limit
    journal.note({"shorter_output": shorter, "input_rows": journal.counts()[1]})
    answers = functools.partial(journal.answers, job.limit)
    table = Table(answers, kept, job.fields, job.task.sampling.logprobs is not None)
    with write_whole(job.output, private=True) as file:
        writer_for(job.output)(file, table)
        file.flush()
        # Noted before the file takes its place, so that a kill between the two loses nothing.
        journal.note({"output": _digest(Path(file.name)), **table.counts})


def _digest(path: Path) -> str:
    with trying_to("read", path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
