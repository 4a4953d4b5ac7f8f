"""`outrider generate`."""

import contextlib
import dataclasses
import json
import os
import stat
import sys
from typing import Annotated

from typer import Argument, Option

from outrider.chat.template import Message
from outrider.cli import flags
from outrider.cli.terminal import Display, gain_line, note
from outrider.engine.answer.results import Result
from outrider.errors import OutriderError
from outrider.files.images import Picture
from outrider.files.text import read_stream, read_text
from outrider.prompt_files import as_asked


def generate(
    model: flags.ModelName,
    prompt: Annotated[
        str, Argument(metavar="[PROMPT]", help="Without it, or with -, standard input is read.")
    ] = "-",
    *,
    with_input: Annotated[
        bool, Option("--with-input", help="Add standard input to the prompt, after a blank line.")
    ] = False,
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="An image to ask about. Repeat it for more.")
    ] = None,
    raw: flags.Raw = False,
    system: flags.System = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    show_guesses: flags.ShowGuesses = False,
    drafters: flags.Drafters = "auto",
    prediction: flags.Prediction = None,
    sampling_flags: flags.SamplingFlags,
    memory_flags: flags.MemoryFlags,
    engine_flags: flags.EngineFlags,
) -> None:
    """Answer one prompt."""
    sampling = sampling_flags.sampling()
    flags.check_raw(raw, "--system", system is not None)
    flags.check_raw(raw, "--image", bool(image))
    text = _read_input() if prompt == "-" else prompt
    if prompt != "-" and with_input:
        text = f"{text}\n\n{_read_input()}"
    elif prompt != "-" and _input_is_redirected():  # reading it unasked would drain a script's loop
        note("Standard input is not read beside a prompt, unless you give --with-input.")
    if not (text if raw else text.strip()):
        raise OutriderError("The prompt is empty. Give it as an argument or on standard input.")
    expected = read_text(prediction) if prediction else None
    pictures = list(map(Picture.of, image or ()))

    engine_flags.check_template(model, system, raw)
    engine = engine_flags.engine(model, drafters)
    memory_flags.load(engine)
    with_images: list[Message] = [{"role": "user", "content": text, "images": pictures}]
    asked = as_asked(engine, with_images if pictures else text, raw, system)

    display = Display(engine, show_guesses)
    with engine.stream(asked, sampling, prediction=expected, read_ahead=False) as stream:
        display.introduce()
        if not as_json:
            display.write(stream)
        result = stream.result()
    if as_json:
        print(json.dumps(_as_dict(result)), flush=True)
    memory_flags.save(engine)
    note(gain_line(result.metrics))


def _input_is_redirected() -> bool:
    with contextlib.suppress(OSError):
        return stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFREG)
    return False


def _read_input() -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        note("Type the prompt, and end it with Ctrl-D.")
    # As a shell's $(...) does, drop the line end that `echo` and editors add.
    return read_stream(sys.stdin.buffer, "Standard input").removesuffix("\n")


def _as_dict(result: Result) -> dict[str, object]:
    fields = dataclasses.asdict(result) | {"metrics": result.metrics.as_dict()}
    del fields["response_class"]  # only Python can give one
    return fields
