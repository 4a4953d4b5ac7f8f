"""The command, which reads from a terminal or from a pipe."""

import io
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from outrider import stored
from outrider.cli import flags
from outrider.cli.chat import settings
from outrider.cli.chat.conversation import Conversation
from outrider.cli.chat.session import COMMANDS, EXITS, Session, Show
from outrider.cli.terminal import Display, note
from outrider.engine.answer.results import Chunk
from outrider.engine.answer.stream import Stream
from outrider.errors import OutriderError
from outrider.files.text import stream_lines


def chat(
    model: flags.ModelName,
    *,
    system: flags.System = None,
    show_guesses: flags.ShowGuesses = False,
    plain: Annotated[
        bool, Option("--plain", help="Show answers as written, not as Markdown.")
    ] = False,
    history: Annotated[bool, Option(help="Keep what you type for later chats.")] = True,
    drafters: flags.Drafters = "auto",
    sampling_flags: flags.SamplingFlags,
    memory_flags: flags.MemoryFlags,
    engine_flags: flags.EngineFlags,
) -> None:
    """Talk with a model. Ctrl-C stops an answer, and Ctrl-D ends the chat."""
    conversation = Conversation(sampling_flags.sampling(), system)
    target = engine_flags.model(model)
    engine_flags.check_template(model, system)
    engine = engine_flags.engine(model, drafters)
    if not engine.chat_template:
        raise OutriderError(f"{model} has no chat template. Give one with --chat-template.")
    memory_flags.load(engine)
    display = Display(engine, show_guesses)
    display.introduce()
    note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        typed = stored.HISTORY.path(target.cache, "chat") if history else None
        lines, show = _on_terminal(display if plain or show_guesses else None, typed)
    else:
        lines, show = _on_pipe(display)
    session = Session(engine, target.name, conversation, show)
    try:
        for line in filter(None, lines):
            if line in EXITS:
                break
            session.take(line)
    finally:
        memory_flags.save(engine)


def _on_pipe(display: Display) -> tuple[Iterable[str], Show]:
    buffer = sys.stdin.buffer if sys.stdin else io.BytesIO()
    lines = map(str.rstrip, stream_lines(getattr(buffer, "raw", buffer), "Standard input"))
    return lines, lambda _, chunks: display.write(chunks)


def _on_terminal(plain: Display | None, history: Path | None) -> tuple[Iterable[str], Show]:
    from outrider.cli.chat.editor import Editor  # these two are slow to import
    from outrider.cli.chat.rendering import with_progress, write_markdown

    names = {usage.split()[0]: None for usage in COMMANDS}
    editor = Editor(names | {"/set": set(settings.NAMES)}, history)

    def show(stream: Stream, chunks: Iterator[Chunk]) -> None:
        with editor.holding_keys():
            (plain.write if plain else write_markdown)(with_progress(stream, chunks))

    return editor.turns(), show
