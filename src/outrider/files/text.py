"""Reading text as people save it. Whatever ends its lines, they end in a line feed afterwards."""

import functools
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from outrider.errors import OutriderError, size_text
from outrider.files.failures import trying_to

log = logging.getLogger("outrider")

LARGEST_TEXT = 64_000_000  # bytes
LONGEST_LINE = 16_000_000  # characters

_SAMPLE = 16_000_000  # bytes at the start of a file, by which its encoding is judged
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# The code pages in which Excel and Notepad save. chardet errs far more often if it may choose any.
_CODE_PAGES = (
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5", "mac-roman"),
)
_SURE = 0.1  # below this confidence, chardet takes Italian or damaged UTF-8 for other code pages


def read_bytes(path: Path) -> bytes:
    with trying_to("read", path), path.open("rb") as file:
        return _within_limit(file, str(path))


def read_text(path: Path, encoding: str | None = None) -> str:
    """Give the `encoding` only where the file's format prescribes one."""
    return _whole(read_bytes(path), str(path), encoding)


def read_stream(file: BinaryIO, name: str) -> str:
    return _whole(_within_limit(file, name), name)


def read_lines(path: Path) -> Iterator[str]:
    """Read as `read_text` does, a line at a time, so that the file may have any size."""
    with trying_to("read", path), path.open("rb", buffering=0) as file:
        yield from stream_lines(file, str(path))


def stream_lines(unbuffered: Any, name: str) -> Iterator[str]:
    """Yield each line as soon as it has come. A pipe is judged by what it holds at first."""
    file = io.BufferedReader(unbuffered, _SAMPLE)
    text, number = io.TextIOWrapper(file, _encoding(file.peek(), name)), 1
    try:
        while line := text.readline(LONGEST_LINE + 1):
            if len(line) > LONGEST_LINE:
                raise OutriderError(
                    f"{name}, line {number}, is over the limit of {LONGEST_LINE:,} characters."
                )
            yield line
            number += 1
    except UnicodeDecodeError as error:
        raise _undecodable(name, number, error) from error


def _within_limit(file: BinaryIO, name: str) -> bytes:
    if len(data := file.read(LARGEST_TEXT + 1)) > LARGEST_TEXT:
        raise OutriderError(f"{name} is larger than the limit of {size_text(LARGEST_TEXT)}.")
    return data


def _whole(data: bytes, name: str, encoding: str | None = None) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding or _encoding(data, name)).read()
    except UnicodeDecodeError as error:
        raise _undecodable(name, 1, error) from error


def _encoding(data: bytes, name: str) -> str:
    import chardet  # slow to import, and most commands read no text file

    found = chardet.detect(data, max_bytes=_SAMPLE, include_encodings=_UNICODE + _CODE_PAGES)
    encoding = found["encoding"] or "ascii"
    if encoding == "ascii" or (found["confidence"] < _SURE and not _is_western(data, encoding)):
        return "utf-8"  # which refuses all other bytes, by their line
    if encoding.lower() not in _UNICODE:
        _say_once(f"{name} is read as {encoding}. If that is wrong, save it as UTF-8.")
    return encoding


def _is_western(data: bytes, encoding: str) -> bool:
    """Tell whether a guess agrees with Excel's usual code page, in a file with no UTF-8 in it."""
    agrees = data.decode(encoding, "replace") == data.decode("cp1252", "replace")
    return agrees and data.decode("utf-8", "ignore").isascii()


@functools.cache
def _say_once(message: str) -> None:
    """Warn only once, although a job reads its input several times."""
    log.warning(message)


def _undecodable(name: str, line: int, error: UnicodeDecodeError) -> OutriderError:
    """`line` is the one in which the bytes that were being decoded begin."""
    line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    return OutriderError(f"{name}, line {line}, is not UTF-8 text. Save it as UTF-8.")
