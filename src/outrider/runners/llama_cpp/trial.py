"""Opening a file in another process first.

llama.cpp aborts the whole process on some damaged files. So a child maps the file and runs a few
tokens on the CPU, once for each file. That takes a second or two beside reading it, which then need
not be done again.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from outrider.errors import OutriderError, Unsupported, first_line
from outrider.models.gguf.llama_library import library, take_error
from outrider.runners.hardware import machine
from outrider.runners.hardware.remembered import remembered
from outrider.runners.llama_cpp.context import Context, LoadedModel
from outrider.runners.llama_cpp.memory import CELL_STEP, BatchRow, Size

_LONGEST = 1800  # seconds
_ABORT = re.compile(r"(?m)^\S+\.(?:c|cpp|h):\d+: (.+)$|what\(\):\s*(.+)")


def check_opens(
    paths: list[Path], cache: Path, is_mtp: bool = False, program: str = __name__
) -> None:
    """`program` is the module that the child runs."""

    def trial() -> int:
        command = [sys.executable, "-P", "-m", program, "mtp" * is_mtp, *map(str, paths)]
        try:
            ended = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_LONGEST
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Unsupported(f"llama.cpp cannot open {paths[0]}: {first_line(error)}.") from error
        if ended.returncode:
            raise Unsupported(f"llama.cpp cannot run {paths[0]}: {_cause(ended)}.")
        return 1

    files = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    remembered(cache, "llama.cpp", (files, is_mtp, library().__version__), trial)


def _cause(ended: "subprocess.CompletedProcess[str]") -> str:
    if ended.returncode > 0:
        last = ended.stderr.strip().rpartition("\n")[2]
        return first_line(OutriderError(last.rpartition("Error: ")[2]))
    found = _ABORT.search(ended.stderr)
    detail = f" at {first_line(OutriderError(found[1] or found[2]))}" if found else ""
    return f"it crashes{detail}. The file may be damaged"


def _open(paths: list[Path], is_mtp: bool) -> str | None:
    llama = library()
    try:
        model = LoadedModel(paths, [], use_extra_bufts=False, load_mtp=is_mtp)
    except OutriderError as error:
        return str(error)
    if llama.llama_model_has_encoder(model.handle) or llama.llama_model_is_diffusion(model.handle):
        return "it is no causal language model"
    context = Context(model, threads=machine.usable_cores(), kv_bits=16, is_mtp=is_mtp)
    if not context.resize(Size(CELL_STEP, 1)):
        return take_error()
    if not context.is_causal:
        return "it is no causal language model"
    state = np.zeros(model.state_size, np.float32) if is_mtp else None
    context.decode([BatchRow(0, position, [0], True, state) for position in range(2)])
    return None


if __name__ == "__main__":
    sys.exit(_open(list(map(Path, sys.argv[2:])), bool(sys.argv[1])))
