"""`outrider batch`."""

import csv
import dataclasses
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from outrider.batch import job
from outrider.batch.answering import Answer, Task, answer_rows
from outrider.batch.model_files import fingerprints
from outrider.batch.prompt_template import PromptTemplate
from outrider.batch.rows import Input, InputRow
from outrider.batch.schema_fields import fields_of
from outrider.cli import flags
from outrider.cli.terminal import Display, note
from outrider.engine.active_drafters import listed
from outrider.errors import OutriderError, optional_number
from outrider.files.text import read_text
from outrider.models.checkpoint import Checkpoint
from outrider.runners.loading import Loader
from outrider.runners.runtime import Runtime
from outrider.sampling.options import Sampling, without_further_keys

Template = Annotated[
    str | None, Option(help='Build prompts from columns, as in "Classify: {review}". Or its file.')
]
IdColumn = Annotated[str | None, Option(help="The column that identifies a row. By default, id.")]
Keep = Annotated[
    list[str] | None,
    Option(metavar="COLUMNS", help="Copy these to the output: names with commas, or '*' for all."),
]
Sheet = Annotated[str | None, Option(help="The sheet of a workbook, if several have the columns.")]
Limit = Annotated[
    int | None,
    Option(metavar="N", help="Answer only the first N rows. A run without it goes on from there."),
]
Fields = Annotated[
    bool, Option("--fields", help="Give each field of --response-format's schema a column.")
]


def batch(
    model: flags.ModelName,
    input: Annotated[Path, Argument(metavar="INPUT", help="CSV, .xlsx, JSON(L), Parquet or text.")],
    output: Annotated[Path, Argument(metavar="OUTPUT", help="A .jsonl, .csv or .parquet file.")],
    *,
    column: flags.Column = None,
    template: Template = None,
    id_column: IdColumn = None,
    image_column: Annotated[str | None, Option(help="A column with paths of images.")] = None,
    question: Annotated[str | None, Option(help="The prompt for every row's image.")] = None,
    keep: Keep = None,
    fields: Fields = False,
    sheet: Sheet = None,
    limit: Limit = None,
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
    """Answer each row of a file. Run it again to go on after it was stopped."""
    flags.check_raw(raw, system)
    flags.check_ray(ray, "workers", workers, memory_flags)
    if image_column and raw:
        raise OutriderError("--image-column needs the chat template, so drop --raw.")
    listed(drafters)
    optional_number("limit", limit, 1, 10**12)
    target, expected = engine_flags.model(model), read_text(prediction) if prediction else None
    sampling = sampling_flags.sampling()
    field_types = fields_of(sampling.format) if fields else {}
    task = Task(_only_fields(sampling) if fields else sampling, raw, system, expected, target.day)
    prompt = None if template is None else PromptTemplate.read(template)
    source = Input(
        input, column, prompt, id_column, _names(keep or []), sheet, image_column, question
    )
    job.check_files(source, output)

    def flags_for(task: Task) -> flags.EngineFlags:
        return engine_flags if task.on_gpu else engine_flags.off_llama_cpp(model)

    def here(
        task: Task, rows: Iterator[tuple[int, InputRow]]
    ) -> Generator[tuple[int, Answer], None, None]:
        engine = flags_for(task).engine(model, drafters)
        memory_flags.load(engine)
        Display(engine).introduce()
        yield from answer_rows(engine, task, rows, engine_flags.max_sequences)
        memory_flags.save(engine)

    def on_ray(
        task: Task, rows: Iterator[tuple[int, InputRow]]
    ) -> Generator[tuple[int, Answer], None, None]:
        return answer_on_ray(str(ray), flags_for(task).recipe(model, drafters), workers, task, rows)

    if ray is not None:
        from outrider.cluster.batching import answer_on_ray

    engine_flags.check_template(model, system, raw)
    checkpoint = Checkpoint.find(target, engine_flags.offline)
    if checkpoint.gguf and not checkpoint.is_downloaded():
        engine_flags.engine(model, "none")  # downloads the file, whose hash is its version
    shaping = ("backend", "device", "max_context", "tokenizer", "chat_template", "think")
    facts = {name: getattr(engine_flags, name) for name in shaping}
    usual = engine_flags.weights == "q8" and not checkpoint.gguf
    facts |= {"model": (checkpoint.origin(), checkpoint.version())}
    facts |= {"weights": None if usual else engine_flags.weights}
    facts |= {"kv_bits": 8 if engine_flags.kv_bits == 8 else None}  # older jobs have no such fact
    tokenizer = Loader(Runtime(1, cache=target.cache), engine_flags.offline).tokenizer(
        target, checkpoint
    )
    task = dataclasses.replace(task, on_gpu=engine_flags.takes_gpu(model))
    files = fingerprints(target, checkpoint, tokenizer.path)
    former = [[checkpoint.origin(), version] for version in checkpoint.former_versions()]
    ended = job.run(
        job.Job(source, output, task, facts, files, field_types, former, limit),
        here if ray is None else on_ray,
    )
    note(_summary(output, ended))


def _only_fields(sampling: Sampling) -> Sampling:
    """A key that the schema does not list would have no column, and may use up the tokens."""
    format = dict(sampling.format or {})
    described = format["json_schema"]
    format["json_schema"] = described | {"schema": without_further_keys(described["schema"])}
    return dataclasses.replace(sampling, response_format=format)


def _names(lists: list[str]) -> list[str]:
    """Split as CSV does, so that a name in double quotes may have a comma."""
    rows = csv.reader((" ".join(text.split()) for text in lists), skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def _summary(output: Path, ended: dict[str, Any]) -> str:
    rows, cut_off = ended["rows"], ended.get("cut_off")  # an older job did not count those
    summary = f"{output} has {rows:,} row{'s' * (rows != 1)}, of which {ended['failed']:,} failed"
    if cut_off is not None:
        summary += f" and {cut_off:,} {'was' if cut_off == 1 else 'were'} cut off"
    if cut_off:
        summary += " by --max-tokens or the end of the context"
    if without_fields := ended.get("without_fields"):
        summary += f". The fields are empty in {without_fields:,}"
    summary += f". The seed was {ended['seed']}."
    if left := ended.get("input_rows", rows) - rows:
        summary += f" For the other {left:,}, run it again without --limit."
    return summary
