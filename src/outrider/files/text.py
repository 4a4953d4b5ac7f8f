"""Reading text as people save it."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from outrider.errors import OutriderError, first_line, size_text

LARGEST_TEXT = 64_000_000  # bytes
LONGEST_LINE = 16_000_000  # characters

_WIDE = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise OutriderError(f"Cannot read {path}: {first_line(error)}.") from error


def read_stream(file: BinaryIO, name: str) -> str:
    """Read UTF-8, or UTF-16 with its byte order mark. Lines end in a line feed afterwards."""
    data = file.read(LARGEST_TEXT + 1)
    if len(data) > LARGEST_TEXT:
        raise OutriderError(f"{name} is larger than the limit of {size_text(LARGEST_TEXT)}.")
    wide = data.startswith(_WIDE)
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OutriderError(f"{name}, line {line}, is not UTF-8 text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> Iterator[str]:
    """Read as `read_text` does, a line at a time, so that the file may have any size."""
    try:
        with path.open("rb") as file:
            wide = file.peek(2).startswith(_WIDE)
            text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "surrogateescape")
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise OutriderError(
                        f"{path}, line {number}, is over the limit of {LONGEST_LINE:,} characters."
                    )
                if _UNDECODED.search(line):
                    raise OutriderError(
                        f"{path}, line {number}, is not UTF-8 text. Save it as UTF-8."
                    )
                yield line
    except UnicodeError as error:
        raise OutriderError(f"{path} is not whole UTF-16 text. Save it as UTF-8.") from error
    except OSError as error:
        raise OutriderError(f"Cannot read {path}: {first_line(error)}.") from error
