"""The command, which reads from a terminal or from a pipe."""

import contextlib
import dataclasses
import io
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from outrider import stored
from outrider.cli import flags
from outrider.cli.chat import settings
from outrider.cli.chat.conversation import Conversation
from outrider.cli.chat.current_model import CurrentModel, Setup
from outrider.cli.chat.session import COMMANDS, EXITS, Session, Show
from outrider.cli.terminal import note
from outrider.engine.answer.results import Chunk
from outrider.engine.answer.stream import Stream
from outrider.files.text import stream_lines

if TYPE_CHECKING:
    from outrider.cli.chat.editor import Editor


def chat(
    model: flags.ModelName,
    *,
    system: flags.System = None,
    show_guesses: flags.ShowGuesses = False,
    plain: Annotated[
        bool, Option("--plain", help="Show answers as written, not as Markdown.")
    ] = False,
    history: Annotated[
        bool, Option(help="Keep what you type, and long system prompts, for later.")
    ] = True,
    drafters: flags.Drafters = "auto",
    sampling_flags: flags.SamplingFlags,
    memory_flags: flags.MemoryFlags,
    engine_flags: flags.EngineFlags,
) -> None:
    """Talk with a model. Ctrl-C stops an answer, and Ctrl-D ends the chat."""
    conversation = Conversation(sampling_flags.sampling(), system)
    cache = engine_flags.model(model).cache
    if not history:
        engine_flags = dataclasses.replace(engine_flags, prompt_cache=0)
    setup = Setup(model, drafters, engine_flags.keeping_system_prompts(), memory_flags)
    engine_flags.check_template(model, system)
    editor = None
    if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        editor = _editor(stored.HISTORY.path(cache, "chat") if history else None)
    with contextlib.ExitStack() as typing:
        if editor and engine_flags.checkpoint(model).is_downloaded():
            typing.enter_context(editor.taking_keys_meanwhile())

        def ask(question: str) -> bool:
            typing.close()
            return engine_flags.ask(question)

        current = CurrentModel(setup, show_guesses, ask)
    current.display.introduce()
    note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    session = Session(current, conversation, _show(editor, current, plain or show_guesses))
    lines = editor.turns(session.read_ahead) if editor else _piped_lines()
    try:
        for line in filter(None, lines):
            if line in EXITS:
                break
            session.take(line)
    finally:
        current.save_memory()


def _piped_lines() -> Iterable[str]:
    buffer = sys.stdin.buffer if sys.stdin else io.BytesIO()
    return map(str.rstrip, stream_lines(getattr(buffer, "raw", buffer), "Standard input"))


def _editor(history: Path | None) -> "Editor":
    from outrider.cli.chat.editor import Editor  # slow to import

    names = {usage.split()[0]: None for usage in COMMANDS}
    return Editor(names | {"/set": set(settings.NAMES)}, history)


def _show(editor: "Editor | None", current: CurrentModel, is_plain: bool) -> Show:
    if editor is None:
        return lambda _, chunks: current.display.write(chunks)
    from outrider.cli.chat.rendering import with_progress, write_markdown  # slow to import

    def on_terminal(stream: Stream, chunks: Iterator[Chunk]) -> None:
        write = current.display.write if is_plain else write_markdown
        with editor.holding_keys():
            write(with_progress(stream, chunks))

    return on_terminal
