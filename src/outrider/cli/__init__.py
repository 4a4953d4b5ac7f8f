"""The `outrider` command. Text goes to standard output, and all else to standard error."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from outrider.cli import batch, bench, convert, generate, pair, selftest, serve, train
from outrider.cli.chat.command import chat
from outrider.cli.flags import with_flag_groups
from outrider.cli.models import cache, commands
from outrider.cli.terminal import note, show_progress
from outrider.errors import OutriderError, first_line
from outrider.runners.hardware.kernel_choice import kernel_set
from outrider.runners.hardware.threads import default_threads

app = typer.Typer(
    help="Run a language model faster, without changing what it writes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "chat": chat,
    "generate": generate.generate,
    "serve": serve.serve,
    "batch": batch.batch,
    "pull": commands.pull,
    "list": commands.list_models,
    "rm": commands.rm,
    "bench": bench.bench,
    "pair": pair.pair,
    "train": train.train,
    "convert": convert.convert,
    "cache": cache.cache,
    "selftest": selftest.selftest,
}
for name, command in _COMMANDS.items():
    app.command(name)(with_flag_groups(command))


@app.command(
    hidden=True, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)
def run() -> None:
    raise OutriderError("To talk with a model, use `outrider chat`. For one answer, `generate`.")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        threads = default_threads()
        print(f"outrider {version('outrider')}, kernels {kernel_set()}, {threads} threads")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, help="Show what a bug report needs."),
    ] = False,
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    show_progress()
    try:
        app()  # ends quietly on Ctrl-C and on a closed pipe
    except OutriderError as error:
        _fail(str(error))
    except MemoryError:
        _fail("Memory ran out. Try --weights q4 or a smaller model.")
    except OSError as error:  # such as output sent to a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or flushing would fail again at exit
        _fail(f"{error.filename or 'Cannot write the output'}: {first_line(error)}.")


def _fail(message: str) -> None:
    note(f"Error: {message}")
    sys.exit(1)
