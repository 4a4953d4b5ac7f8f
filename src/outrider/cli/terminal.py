"""Showing answers and notes to a person."""

import itertools
import logging
import re
import sys
from collections.abc import Iterable, Sequence

import typer

from outrider.engine.answer.results import Chunk
from outrider.engine.engine import Engine
from outrider.speculation.metrics import Metrics
from outrider.tables import markdown

_COLOURS = (32, 36, 35, 33, 34, 31)  # ANSI green, cyan, magenta, yellow, blue and red
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def note(message: str) -> None:
    print(harmless(message).replace("\n", "\\n"), file=sys.stderr, flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    print(harmless(markdown(rows)), flush=True)


def aside(message: str) -> None:
    """Show a note that matters less than the answer beside it: dimmed, and wrapped at words."""
    from rich.console import Console  # slow to import

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    console.print(harmless(message), style="dim", soft_wrap=not console.is_terminal)


def agrees(question: str) -> bool:
    """Ask the user. If there is nobody to ask, the answer is no."""
    interactive = sys.stdin is not None and sys.stdin.isatty()
    return interactive and typer.confirm(harmless(question), err=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def show_progress() -> None:
    logging.getLogger("outrider").addHandler(_Notes())
    logging.getLogger("outrider.progress").setLevel(logging.INFO)


class Display:
    def __init__(self, engine: Engine, show_guesses: bool = False) -> None:
        self._drafters = engine.drafters
        names = engine.drafters if show_guesses else {}
        self._colours = dict(zip(names, itertools.cycle(_COLOURS)))

    def introduce(self) -> None:
        """Say which drafters are active and why. With colours, this is their legend."""
        parts = [
            f"{' and '.join(self._paint(harmless(name), name) for name in names)} ({harmless(why)})"
            for why, names in itertools.groupby(self._drafters, self._drafters.__getitem__)
        ]
        print(f"Drafters: {', '.join(parts) or 'none'}.", file=sys.stderr, flush=True)

    def write(self, chunks: Iterable[Chunk]) -> None:
        is_shown = sys.stdout.isatty() or self._colours
        try:
            for chunk in chunks:
                for piece in chunk.pieces:
                    text = harmless(piece.text) if is_shown else piece.text
                    sys.stdout.write(self._paint(text, piece.drafter))
                sys.stdout.flush()
        finally:
            print(flush=True)

    def _paint(self, text: str, drafter: str | None) -> str:
        colour = self._colours.get(drafter or "")
        return f"\x1b[{colour}m{text}\x1b[0m" if colour and text else text


def gain_line(metrics: Metrics) -> str:
    if not metrics.steps:
        return "1 token, too few to guess at."
    speed = f"{metrics.output_tokens} tokens at {metrics.decode_tokens_per_second:.1f} per second"
    if not metrics.drafted:
        return f"{speed}, with no guesses."
    gain = metrics.estimated_speedup
    return (
        f"{speed}. {metrics.accepted} of {metrics.drafted} guesses accepted: "
        f"{metrics.tokens_per_step:.2f} tokens per step"
        + (f", an estimated {gain:.2f}x the speed of plain decoding." if gain else ".")
    )
