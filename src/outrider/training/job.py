"""From a target to finished heads: check, gather answers, fit, write."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
import torch
from safetensors.torch import save

from outrider import stored
from outrider.drafters.learned.trained import default_folder, note_heads
from outrider.drafters.protocol import RunningTarget
from outrider.engine.engine import Engine
from outrider.errors import OutriderError
from outrider.files.failures import MOVE_THE_CACHE, check_disk_space, trying_to
from outrider.files.writing import remove_abandoned, write_whole
from outrider.progress import progress_bar
from outrider.training.corpus import AT_ONCE, LONGEST_ANSWER, Corpus, answers_folder
from outrider.training.eagle import EagleStudent
from outrider.training.fitting import Fitting
from outrider.training.medusa import MedusaStudent
from outrider.training.mtp import MtpStudent
from outrider.training.recorder import Recorder
from outrider.training.student import Student

log = logging.getLogger("outrider.progress")

STUDENTS: dict[str, type[Student]] = {
    "mtp": MtpStudent,
    "medusa": MedusaStudent,
    "eagle": EagleStudent,
}
_GATHERING = {"cpu": 0.6, "gpu": 0.9}  # the share of the time that goes on answers


@dataclass(frozen=True)
class Job:
    kind: str
    seconds: float
    prompts: Sequence[list[int]] | None  # None if the target makes them up
    output: Path | None
    force: bool
    most_bytes: int  # of cached hidden states
    raw: bool = False  # the prompts are no chats, so nothing is asked about their answers


def train(engine: Engine, job: Job) -> tuple[Path, float]:
    """Return the heads' folder, and their held-out accuracy."""
    recorder = Recorder()
    engine.generate_many([], drafters=[recorder])  # loads the recorder
    engine.bound_prefix_cache()
    host, device = recorder.host, _best_device()
    output = job.output or default_folder(host.cache, host.checkpoint, job.kind)
    _check_output(output, job.force)
    folder = answers_folder(host.cache, host.checkpoint, job.prompts)
    with _alone_in(folder):
        corpus, resume_file = Corpus(folder), folder / f"{job.kind}.resume"
        _check_disk(host, job, corpus, folder, output)
        share = _GATHERING["cpu" if device.type == "cpu" else "gpu"]
        if not resume_file.exists():
            _gather(engine, recorder, corpus, job, share * job.seconds)
        log.info("Training on %s tokens, on %s.", f"{corpus.tokens:,}", device.type)
        fitting = Fitting(STUDENTS[job.kind], host, device, corpus, resume_file)
        with progress_bar("Training") as show:
            # The time that cached answers once took counts too, but some is always left to train.
            fitting.run(
                max(0.98 * job.seconds - corpus.seconds, (1 - share) / 2 * job.seconds), show
            )
        accuracy = fitting.accuracy()
        private = bool(job.prompts) or not job.output  # heads can give away what they learned from
        _write(fitting.student, output, host.checkpoint.short_name, accuracy, private)
        resume_file.unlink(missing_ok=True)
    note_heads(host.cache, host.checkpoint, job.kind, output)
    return output, accuracy


def _gather(engine: Engine, recorder: Recorder, corpus: Corpus, job: Job, seconds: float) -> None:
    def enough(spent: float) -> bool:
        answered = len(corpus.numbers) / len(job.prompts) if job.prompts else 0
        show(max(spent / seconds, corpus.size / job.most_bytes, answered))
        return spent >= seconds or corpus.size >= job.most_bytes

    if corpus.numbers:
        log.info("Found %d answers in the cache.", len(corpus.numbers))
    log.info("The target answers prompts, for up to %.0f s.", max(0, seconds - corpus.seconds))
    with progress_bar("Answering") as show:
        corpus.extend(engine, recorder, job.prompts, not job.raw, enough)


def _write(student: Student, output: Path, target: str, accuracy: float, private: bool) -> None:
    with torch.no_grad():
        config, tensors = student.export()
    rounded = {
        name: (tensor.bfloat16() if tensor.is_floating_point() else tensor)
        .cpu()
        .contiguous()
        .clone()
        for name, tensor in tensors.items()
    }
    config["outrider"] = {
        "version": stored.HEADS.version,
        "target": target,
        "held_out_accuracy": accuracy,
    }
    # Both files are whole before either takes its place, and the tensors come last.
    with write_whole(output / "model.safetensors", private=private) as file:
        file.write(save(rounded, {"format": "pt"}))
        file.flush()
        with write_whole(output / "config.json") as config_file:
            config_file.write(json.dumps(config, indent=2).encode())


def _check_output(output: Path, force: bool) -> None:
    if output.exists() and not output.is_dir():
        raise OutriderError(f"{output} is a file. Name a folder for the heads.")
    if not (output / "model.safetensors").exists() and not (output / "config.json").exists():
        return
    with contextlib.suppress(OSError, ValueError):
        if "outrider" in json.loads((output / "config.json").read_bytes()):
            if force or not (output / "model.safetensors").exists():
                return
            raise OutriderError(f"{output} already holds heads. To replace them, give --force.")
    raise OutriderError(
        f"{output} holds a model that was not trained here. Choose another --output."
    )


def _check_disk(host: RunningTarget, job: Job, corpus: Corpus, folder: Path, output: Path) -> None:
    hidden = host.runner_with_states.hidden_size
    heads = 2 * hidden * (16 * hidden + host.runner.vocab_size)  # more than any kind takes
    per_token = 10 * hidden  # five hidden states of two bytes a value
    states = job.most_bytes + AT_ONCE * per_token * 4 * LONGEST_ANSWER
    if job.prompts:
        states = min(states, per_token * sum(len(p) + 3 * LONGEST_ANSWER for p in job.prompts))
    resuming = 2 * 12 * 16 * hidden**2  # two files for a moment, with the optimiser's moments
    for place, size in ((folder, max(0, states - corpus.size) + resuming + heads), (output, heads)):
        with trying_to("write to", place):
            place.mkdir(parents=True, exist_ok=True)
            check_disk_space("Training", size, place, "lower --gigabytes")


def _best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    with trying_to("use", folder, MOVE_THE_CACHE):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(folder / "lock").acquire(timeout=0)
        except filelock.Timeout as error:
            message = "Another process is training on these answers. Wait for it."
            raise OutriderError(message) from error
    with lock:
        remove_abandoned(folder)
        yield
