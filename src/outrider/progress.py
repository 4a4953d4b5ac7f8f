"""Showing how far long work has come."""

import contextlib
import logging
from collections.abc import Callable, Iterator

log = logging.getLogger("outrider.progress")


@contextlib.contextmanager
def progress_bar(title: str, quiet: bool = False) -> Iterator[Callable[[float], None]]:
    """Show a bar on a terminal. Elsewhere, unless `quiet`, log a line for every tenth."""
    from rich.console import Console  # slow to import
    from rich.progress import Progress

    console, told = Console(stderr=True), 0

    def show(done: float) -> None:
        nonlocal told
        progress.update(task, completed=done)
        if not (quiet or console.is_terminal) and told < int(10 * done) < 10:
            told = int(10 * done)
            log.info("%s: %d%%.", title, 10 * told)

    with Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as progress:
        task = progress.add_task(title, total=1)
        yield show
