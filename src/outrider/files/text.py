"""Reading text as people save it."""

import functools
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import webencodings

from outrider.errors import OutriderError, first_line, size_text

LARGEST_TEXT = 64_000_000  # bytes
LONGEST_LINE = 16_000_000  # characters


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return _within_limit(file, str(path))
    except OSError as error:
        raise OutriderError(f"Cannot read {path}: {first_line(error)}.") from error


def read_text(path: Path) -> str:
    return "".join(_decoded([read_bytes(path)], str(path)))


def read_stream(file: BinaryIO, name: str) -> str:
    return "".join(_decoded([_within_limit(file, name)], name))


def read_lines(path: Path) -> Iterator[str]:
    """Read as `read_text` does, a line at a time, so that the file may have any size."""
    try:
        with path.open("rb") as file:
            unfinished, number = "", 1
            for text in _decoded(iter(functools.partial(file.read, 1 << 18), b""), str(path)):
                lines = (unfinished + text).split("\n")
                if len(lines[0]) >= LONGEST_LINE:
                    raise OutriderError(
                        f"{path}, line {number}, is over the limit of {LONGEST_LINE:,} characters."
                    )
                unfinished, number = lines.pop(), number + len(lines)
                yield from (f"{line}\n" for line in lines)
            yield from [unfinished] if unfinished else []
    except OSError as error:
        raise OutriderError(f"Cannot read {path}: {first_line(error)}.") from error


def _within_limit(file: BinaryIO, name: str) -> bytes:
    if len(data := file.read(LARGEST_TEXT + 1)) > LARGEST_TEXT:
        raise OutriderError(f"{name} is larger than the limit of {size_text(LARGEST_TEXT)}.")
    return data


def _decoded(chunks: Iterable[bytes], name: str) -> Iterator[str]:
    """Decode UTF-8, or what a byte order mark names. Lines end in a line feed afterwards."""
    decoder = io.IncrementalNewlineDecoder(webencodings.IncrementalDecoder("utf-8", "strict"), True)
    line = 1
    try:
        for chunk in chunks:
            yield (text := decoder.decode(chunk))
            line += text.count("\n")
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding).count("\n")
        raise OutriderError(f"{name}, line {line}, is not UTF-8 text. Save it as UTF-8.") from error
