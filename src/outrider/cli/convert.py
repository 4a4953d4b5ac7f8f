"""`outrider convert`."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outrider.cli import flags
from outrider.cli.terminal import note
from outrider.errors import OutriderError, optional_number, size_text
from outrider.files.text import read_text


def convert(
    model: flags.ModelName,
    output: Annotated[Path, Argument(metavar="OUTPUT", help="The GGUF file to write.")],
    *,
    weights: Annotated[str, Option(help=flags.WEIGHTS_HELP)] = "q8",
    tensor: Annotated[
        list[str] | None,
        Option(metavar="GLOB=FORMAT", help="Another format, as in '*ffn_down*=q8'. Repeatable."),
    ] = None,
    calibrate: Annotated[
        Path | None, Option(metavar="TEXT", help="A text file to choose 4-bit scales on.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace an existing file.")] = False,
    threads: flags.Threads = None,
    source_flags: flags.SourceFlags,
) -> None:
    """Write a model as a GGUF file, which llama.cpp opens too."""
    from outrider.convert.job import TYPES, write_gguf
    from outrider.runners.cpu.calibration import importance_on

    patterns = [(glob, format) for glob, _, format in (t.rpartition("=") for t in tensor or [])]
    for glob, format in patterns:
        if not glob or format not in TYPES:
            raise OutriderError(f"--tensor takes GLOB=FORMAT, with one of {', '.join(TYPES)}.")
    if output.is_dir() or (output.exists() and not force):
        raise OutriderError(f"{output} exists. Name another file or, to replace one, give --force.")
    threads = optional_number("threads", threads, 1, 1024)
    write_gguf(
        source_flags.model(model, weights=weights),
        output,
        patterns,
        functools.partial(importance_on, read_text(calibrate), threads) if calibrate else None,
        threads,
        source_flags.offline,
    )
    note(f"Wrote {output} ({size_text(output.stat().st_size)}).")
