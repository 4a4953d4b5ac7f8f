"""The one error that users see, and the checks that raise it where settings enter."""

import contextlib
import math
import numbers
import reprlib
from collections.abc import Iterator


class OutriderError(Exception):
    """Something that the user can put right. The message names the cause and the way out."""

    def __init__(self, *args: object, field: str | None = None) -> None:
        super().__init__(*args)
        self.field = field  # the option of a request that is at fault, if one is


class Unsupported(OutriderError):
    """One backend cannot run a model, though another may."""


class PromptTooLong(OutriderError):
    """The prompt has at least `tokens`. The `context` must hold it, and any answer too."""

    def __init__(self, message: str, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context
        self.most = context - 1  # the longest prompt that leaves room for an answer


class AnswerTooLong(OutriderError):
    """The prompt fits in memory, but after it only `most` tokens do."""

    def __init__(self, message: str, most: int = 0) -> None:
        super().__init__(message)
        self.most = most


class MayFitNow(OutriderError):
    """Work ran out of memory and was taken back. Some has been freed, so it may be retried."""


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, int | numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    span = f"of {low:,} or more" if high is None else f"from {low:,} to {high:,}"
    raise OutriderError(f"{name} must be a whole number {span}, not {reprlib.repr(value)}.")


def optional_number(name: str, value: object, low: int, high: int | None = None) -> int | None:
    return None if value is None else whole_number(name, value, low, high)


def real_number(name: str, value: object, low: float, high: float) -> float:
    if type(value) is float and low <= value <= high:  # the usual case, kept quick for guesses
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if low <= (number := float(value)) <= high:
                return number
    raise OutriderError(
        f"{name} must be a number from {low:g} to {high:g}, not {reprlib.repr(value)}."
    )


@contextlib.contextmanager
def about(field: str) -> Iterator[None]:
    """Say which option the errors raised in here are about, unless they name one already."""
    try:
        yield
    except OutriderError as error:
        error.field = error.field or field
        raise


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Surround the import of what an extra installs."""
    try:
        yield
    except ImportError as error:
        raise OutriderError(
            f"{purpose} needs {error.name or extra}. Run: pip install 'outrider[{extra}]'"
        ) from error


@contextlib.contextmanager
def explained(what_failed: str) -> Iterator[None]:
    """Surround a library that raises errors of many kinds, to make any of them one of ours."""
    try:
        yield
    except OutriderError:
        raise
    except Exception as error:
        raise OutriderError(f"{what_failed}: {first_line(error)}.") from error


def first_line(error: BaseException) -> str:
    """Shorten another library's error so that it fits into one of ours."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


def size_text(size: float) -> str:
    if size >= 999.5e6:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.3g} MB" if size >= 1e5 else f"{math.ceil(size / 1e3)} kB"
