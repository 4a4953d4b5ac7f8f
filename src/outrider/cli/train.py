"""`outrider train`."""

import dataclasses
import enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outrider.cli import flags
from outrider.cli.terminal import harmless, note
from outrider.errors import needs_extra, real_number
from outrider.prompt_files import read_prompts


class Kind(enum.StrEnum):
    MTP = "mtp"
    MEDUSA = "medusa"
    EAGLE = "eagle"


def train(
    kind: Annotated[Kind, Argument(metavar="mtp|medusa|eagle")],
    model: flags.ModelName,
    *,
    prompts: Annotated[
        Path | None, Option(help="JSONL, CSV or text. By default, the target makes prompts up.")
    ] = None,
    column: flags.Column = None,
    raw: flags.Raw = False,
    minutes: Annotated[float, Option(help="The time to take, with the target's answers.")] = 45,
    gigabytes: Annotated[float, Option(help="The most hidden states to cache.")] = 8,
    output: Annotated[Path | None, Option(help="A folder. By default, in the cache.")] = None,
    force: Annotated[bool, Option("--force", help="Replace finished heads.")] = False,
    engine_flags: flags.EngineFlags,
) -> None:
    """Train a drafter for a model; mtp learns fastest. If it is stopped, run it again to go on."""
    seconds = 60 * real_number("minutes", minutes, 0.01, 1e6)
    most_bytes = int(1e9 * real_number("gigabytes", gigabytes, 1e-4, 1e6))
    lines = read_prompts(prompts, column) if prompts else None
    with needs_extra("torch", "Training"):
        from outrider.training import corpus, job

    engine_flags.check_template(model, raw=raw)
    batch = max(engine_flags.max_sequences, corpus.AT_ONCE)
    engine_flags = dataclasses.replace(engine_flags, max_sequences=batch, draft_tokens=0)
    engine = engine_flags.off_llama_cpp(model).engine(model, "none")
    encoded = [line.tokens(engine, raw) for line in lines or []]
    folder, accuracy = job.train(
        engine, job.Job(kind.value, seconds, encoded or None, output, force, most_bytes, raw)
    )
    note(f"On held-out answers, the first guess is right {accuracy:.1%} of the time.")
    note(f"From now on, auto uses trained heads for {model}. To name these, give --drafters:")
    print(harmless(f"{kind.value}:{folder}"))
