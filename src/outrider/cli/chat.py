"""`outrider chat`."""

import contextlib
import sys
from collections.abc import Iterator

from outrider.cli import flags
from outrider.cli.conversation import Conversation
from outrider.cli.terminal import Display, gain_line, note
from outrider.engine.results import Chunk
from outrider.engine.stream import Stream
from outrider.errors import OutriderError

_HELP = "/undo takes back the last turn, /retry answers it again, /clear starts over, /exit ends."


def chat(
    model: flags.ModelName,
    *,
    system: flags.System = None,
    show_guesses: flags.ShowGuesses = False,
    drafters: flags.Drafters = "auto",
    sampling_flags: flags.SamplingFlags,
    memory_flags: flags.MemoryFlags,
    engine_flags: flags.EngineFlags,
) -> None:
    """Talk with a model. Ctrl-C stops an answer, and Ctrl-D ends the chat."""
    sampling = sampling_flags.sampling()
    engine_flags.check_template(model, system)
    engine = engine_flags.engine(model, drafters)
    if not engine.chat_template:
        raise OutriderError(f"{model} has no chat template. Give one with --chat-template.")
    memory_flags.load(engine)
    display = Display(engine, show_guesses)
    display.introduce()
    note(_HELP)
    try:
        _converse(Conversation(engine, sampling, system), display)
    finally:
        memory_flags.save(engine)


def _converse(conversation: Conversation, display: Display) -> None:
    turns, attempt = conversation.turns, 0
    for line in _lines():
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            turns.clear()
            note("The conversation starts over.")
        elif line in ("/undo", "/retry") and not turns:
            note("There is no turn to take back.")
        elif line == "/undo":
            turns.pop()
            note("The last turn is taken back.")
        elif line == "/retry":
            attempt += 1
            _answer(conversation, display, turns.pop()[0], attempt)
        elif line.startswith("/") and line[1:].isalpha():
            note(_HELP)
        else:
            _answer(conversation, display, line, 0)


def _answer(conversation: Conversation, display: Display, question: str, attempt: int) -> None:
    shown: list[str] = []

    def recorded(stream: Stream) -> Iterator[Chunk]:
        for chunk in stream:
            shown.append(conversation.remembered(chunk))
            yield chunk

    try:
        stream, dropped = conversation.ask(question, attempt)
        if dropped:
            oldest = "turn was" if dropped == 1 else f"{dropped} turns were"
            note(f"The context is full, so the oldest {oldest} dropped.")
        with stream:
            display.write(recorded(stream))
            note(gain_line(stream.result().metrics))
    except OutriderError as error:
        return note(f"Error: {error}")
    except KeyboardInterrupt:
        print(flush=True)
        note("Stopped.")
    conversation.turns.append((question, "".join(shown)))


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").removeprefix("\ufeff").strip():
                yield line
