"""`outrider batch`."""

import functools
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outrider.batch import job
from outrider.batch.answering import Answer, Task, answer_rows
from outrider.batch.rows import InputRow
from outrider.cli import flags
from outrider.cli.terminal import Display, note
from outrider.engine.active_drafters import listed
from outrider.files.text import read_text
from outrider.models.checkpoint import Checkpoint


def batch(
    model: flags.ModelName,
    input: Annotated[Path, Argument(metavar="INPUT", help="JSONL, CSV, Parquet or text.")],
    output: Annotated[Path, Argument(metavar="OUTPUT", help="A .jsonl, .csv or .parquet file.")],
    *,
    column: flags.Column = None,
    raw: flags.Raw = False,
    system: flags.System = None,
    prediction: flags.Prediction = None,
    ray: flags.Ray = None,
    workers: Annotated[int | None, Option(help="With --ray: how many engines.")] = None,
    drafters: flags.Drafters = "auto",
    sampling_flags: flags.SamplingFlags,
    memory_flags: flags.MemoryFlags,
    engine_flags: flags.EngineFlags,
) -> None:
    """Answer a file of prompts. Run it again to go on after it was stopped."""
    flags.check_raw(raw, system)
    flags.check_ray(ray, "workers", workers, memory_flags)
    listed(drafters)
    target, expected = engine_flags.model(model), read_text(prediction) if prediction else None
    task = Task(sampling_flags.sampling(), raw, system, expected, target.day)

    def here(
        task: Task, rows: Iterator[tuple[int, InputRow]]
    ) -> Generator[tuple[int, Answer], None, None]:
        engine = engine_flags.engine(model, drafters)
        memory_flags.load(engine)
        Display(engine, show_guesses=False).introduce()
        yield from answer_rows(engine, task, rows, engine_flags.max_sequences)
        memory_flags.save(engine)

    answerer: job.Answerer = here
    if ray is not None:
        from outrider.cluster.batching import answer_on_ray

        answerer = functools.partial(
            answer_on_ray, ray, engine_flags.recipe(model, drafters), workers
        )

    if not raw:
        engine_flags.check_template(model, system)
    checkpoint = Checkpoint.find(target, engine_flags.offline)
    if checkpoint.gguf and not checkpoint.is_downloaded():
        engine_flags.engine(model, "none")  # its version is known only once it is on the disk
    shaping = ("backend", "device", "max_context", "tokenizer", "chat_template", "think")
    facts = {name: getattr(engine_flags, name) for name in shaping}
    usual = engine_flags.weights == "q8" and not checkpoint.gguf
    facts |= {"model": (checkpoint.origin(), checkpoint.version())}
    facts |= {"weights": None if usual else engine_flags.weights}
    facts |= {"kv_bits": 8 if engine_flags.kv_bits == 8 else None}  # older jobs have no such fact
    ended = job.run(job.Job(input, output, column, task, facts), answerer)
    note(
        f"{output} has {ended['rows']:,} rows, of which {ended['failed']:,} failed. "
        f"The seed was {ended['seed']}."
    )
