"""`outrider batch`."""

import csv
import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from outrider.batch import job
from outrider.batch.answering import Answers, Rows, Task, answer_rows
from outrider.batch.model_files import fingerprints
from outrider.batch.prompt_template import PromptTemplate
from outrider.batch.rows import Input
from outrider.batch.schema_fields import fields_of, with_only_fields
from outrider.cli import flags
from outrider.cli.terminal import Display, note
from outrider.errors import optional_number
from outrider.files.text import read_text
from outrider.models.checkpoint import Checkpoint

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
    flags.check_raw(raw, "--system", system is not None)
    flags.check_raw(raw, "--image-column", bool(image_column))
    flags.check_ray(ray, "workers", workers, memory_flags)
    optional_number("limit", limit, 1, 10**12)
    target, expected = engine_flags.model(model), read_text(prediction) if prediction else None
    sampling = sampling_flags.sampling()
    field_types = fields_of(sampling.format) if fields else {}
    task = Task(
        with_only_fields(sampling) if fields else sampling, raw, system, expected, target.day
    )
    prompt = None if template is None else PromptTemplate.read(template)
    source = Input(
        input, column, prompt, id_column, _names(keep or []), sheet, image_column, question
    )
    job.check_files(source, output)

    def answerer(task: Task, rows: Rows) -> Answers:
        chosen = engine_flags if task.on_gpu else engine_flags.off_llama_cpp(model)
        if ray is not None:
            from outrider.cluster.batching import answer_on_ray

            yield from answer_on_ray(ray, chosen.recipe(model, drafters), workers, task, rows)
        else:
            engine = chosen.engine(model, drafters)
            memory_flags.load(engine)
            Display(engine).introduce()
            yield from answer_rows(engine, task, rows, chosen.max_sequences)
            memory_flags.save(engine)

    engine_flags.check_template(model, system, raw)
    checkpoint = engine_flags.checkpoint(model)
    if checkpoint.gguf and not checkpoint.is_downloaded():
        engine_flags.engine(model, "none").close()  # downloads the file, whose hash is its version
    facts = _model_facts(engine_flags, checkpoint)
    files = fingerprints(target, checkpoint, engine_flags.chat_tokenizer(model, checkpoint).path)
    former = [[checkpoint.origin(), version] for version in checkpoint.former_versions()]
    task = dataclasses.replace(task, on_gpu=engine_flags.takes_gpu(model))
    ended = job.run(
        job.Job(source, output, task, facts, files, field_types, former, limit), answerer
    )
    note(_summary(output, ended))


def _model_facts(engine_flags: flags.EngineFlags, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the model's version and the options that change its text. A default is None."""
    options = ("backend", "device", "max_context", "tokenizer", "chat_template", "think")
    is_default = engine_flags.weights == "q8" and not checkpoint.gguf
    return {name: getattr(engine_flags, name) for name in options} | {
        "model": (checkpoint.origin(), checkpoint.version()),
        "weights": None if is_default else engine_flags.weights,
        "kv_bits": 8 if engine_flags.kv_bits == 8 else None,
    }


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
