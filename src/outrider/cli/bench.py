"""`outrider bench`."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outrider.bench.comparison import Comparison, engine_mode, interleave
from outrider.cli import flags
from outrider.cli.terminal import Display, note, print_table
from outrider.engine.active_drafters import listed
from outrider.errors import OutriderError, optional_number
from outrider.files.writing import write_whole
from outrider.prompt_files import read_prompts


def bench(
    model: flags.ModelName,
    prompts: Annotated[
        Path | None,
        Argument(metavar="[PROMPTS]", help="JSONL, a table or text. By default, our own."),
    ] = None,
    *,
    drafters: Annotated[
        list[str] | None, Option(help="What to compare with none; auto by default. Repeatable.")
    ] = None,
    count: Annotated[int | None, Option(help="Take only the first prompts.")] = None,
    output: Annotated[str, Option(help="Write OUTPUT.json and OUTPUT.png.")] = "outrider-bench",
    column: flags.Column = None,
    raw: flags.Raw = False,
    sampling_flags: flags.SamplingFlags,
    engine_flags: flags.EngineFlags,
) -> None:
    """Time drafters against plain decoding, and check that the tokens are equal."""
    sampling = sampling_flags.sampling()
    most = sampling.max_tokens or max(128, sampling.min_tokens or 0)
    sampling = dataclasses.replace(sampling, max_tokens=most, seed=sampling.seed or 0)
    lines = read_prompts(prompts, column)[: optional_number("count", count, 1)]
    names = list(dict.fromkeys(["none", *(drafters or ["auto"])]))
    for name in names:
        listed(name)
    if not os.access(folder := Path(f"{output}.json").parent, os.W_OK):
        raise OutriderError(f"Cannot write to the folder {folder}. Choose another --output.")

    engine_flags.check_template(model, raw=raw)
    engine = engine_flags.engine(model, names[-1])
    encoded = [(line.task, line.tokens(engine, raw)) for line in lines]
    Display(engine).introduce()
    warm_up = dataclasses.replace(sampling, max_tokens=16, min_tokens=None)
    for name in names:  # this also loads the drafters
        engine.generate(encoded[0][1][:16], warm_up, drafters=name)
    runs, modes = [], {n: engine_mode(engine, n, sampling, cold=n == "none") for n in names}
    for run in interleave(modes, encoded):
        runs.append(run)
        note(
            f"Prompt {run.prompt + 1} of {len(lines)}, {run.mode}: {len(run.answer.tokens)} tokens."
        )

    comparison = Comparison(runs)
    print_table(comparison.table(lambda _: "none"))
    unequal = [name for name in names if comparison.same_tokens(name, "none")[0] < len(lines)]
    _save(comparison, model, not unequal, output, private=prompts is not None)
    if unequal:
        raise OutriderError(f"{unequal[0]} changed the tokens. That is a bug; please report it.")


def _save(
    comparison: Comparison, model: str, same_tokens: bool, output: str, private: bool
) -> None:
    """The results hold every answer, so those to a user's own prompts are `private`."""
    from outrider.bench.plot import save_plot  # matplotlib is slow to import

    report = {"model": model, "same_tokens": same_tokens} | comparison.as_dict()
    with write_whole(Path(f"{output}.json"), private=private) as file:
        file.write(json.dumps(report).encode())
    save_plot(Path(f"{output}.png"), {model: comparison}, lambda mode: mode != "none")
    note(f"Wrote {output}.json and {output}.png.")
