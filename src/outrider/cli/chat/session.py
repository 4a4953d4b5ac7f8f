"""What each line of a chat does: a question is answered, and a command is carried out."""

import contextlib
import json
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

from outrider.chat.template import THOUGHT
from outrider.cli.chat import saved, settings
from outrider.cli.chat.conversation import Conversation, Turn, remembered
from outrider.cli.chat.current_model import CurrentModel
from outrider.cli.chat.dropped import paths_in
from outrider.cli.terminal import agrees, aside, gain_line, note
from outrider.engine.answer.prefill import Prefill
from outrider.engine.answer.results import Chunk
from outrider.engine.answer.stream import Stream
from outrider.engine.engine import Engine
from outrider.errors import OutriderError
from outrider.models.hub.short_names import suggestion

COMMANDS = {
    "/set NAME VALUE": "Change temperature, system, think and so on. Alone, it shows them.",
    "/retry": "Answer the last question in another way.",
    "/undo": "Take back the last turn.",
    "/clear": "Start over, with the same settings.",
    "/model NAME": "Go on with another model.",
    "/save FILE": "Write the chat to a file.",
    "/load FILE": "Go on with a saved chat.",
    "/help": "Show this.",
    "/exit": "End the chat, as Ctrl-D does.",
}
EXITS = ("/exit", "/bye")
_WORDS = [*(usage.split()[0] for usage in COMMANDS), *EXITS]
_KEYS = 'Alt-Enter starts a new line. A turn that starts with """ goes on until the next """.'
_ESCAPE = "To send a line that begins like a command, such as /think, begin it with //."
_COMMAND = re.compile(r"(/(?:[a-zA-Z][\w-]*|\?))(?:\s+(.*))?", re.DOTALL)

Show = Callable[[Stream, Iterator[Chunk]], None]  # shows the chunks, and the stream's progress


def _nearest(word: str) -> str:
    if word == "/show":
        return " Did you mean /set?"
    return suggestion(word, _WORDS)


class Session:
    def __init__(self, model: CurrentModel, conversation: Conversation, show: Show) -> None:
        self._model, self._show = model, show
        self._conversation = conversation
        self._attempt = 0  # counts the retries, so that each has another seed
        self._left_out = 0  # of the oldest turns, for the last answer
        self._file: Path | None = None  # where it was last saved, or loaded from
        self._saved_turns: list[Turn] = []
        self._prefill: Prefill | None = None

    @property
    def _engine(self) -> Engine:
        return self._model.engine

    def take(self, line: str) -> None:
        """Neither an error nor Ctrl-C ends the chat."""
        try:
            self._carry_out(line)
        except OutriderError as error:
            note(f"Error: {error}")
        except KeyboardInterrupt:
            note("Stopped.")

    def read_ahead(self, draft: str) -> None:
        """Read the conversation and what has been typed. If that fails, so will the question."""
        with contextlib.suppress(OutriderError):
            earlier, question = self._prefill, "" if _COMMAND.fullmatch(draft) else draft
            self._prefill = self._conversation.read_ahead(self._engine, question)
            if earlier:
                earlier.cancel()

    def _carry_out(self, line: str) -> None:
        turns, found = self._conversation.turns, _COMMAND.fullmatch(line)
        match found and found.groups():
            case "/set", words:
                self._set(words)
            case "/model", None:
                note(f"This is {self._model.name}. `outrider list` shows the others.")
            case "/model", name:
                self._prefill = None
                self._model.change_to(name.strip("'\""))
            case "/save", name:
                self._save(self._path(name, "/save"))
            case "/load", name:
                self._load(self._path(name, "/load"))
            case "/clear", None:
                turns.clear()
                self._file = None
                note("The conversation starts over.")
            case "/undo" | "/retry", None if not turns:
                note("There is no turn to take back.")
            case "/undo", None:
                turns.pop()
                note("The last turn is taken back.")
            case "/retry", None:
                self._attempt += 1
                self._answer(turns[-1].question, len(turns) - 1, self._attempt)
            case "/help" | "/?", _ if "\n" not in line:
                for usage, effect in COMMANDS.items():
                    note(f"{usage:16} {effect}")
                note(_KEYS)
                note(_ESCAPE)
            case str(word), _ if word in _WORDS and "\n" not in line:
                note(f"{word} takes nothing after it. {_ESCAPE}")
            case str(word), _ if word not in _WORDS:  # a pasted text may begin with a known one
                said = line.partition("\n")[0][:40]
                note(f"{said} is no command.{_nearest(word)} /help lists them. {_ESCAPE}")
            case _:
                is_escaped = line.startswith("//") and _COMMAND.fullmatch(line[1:])
                self._answer(line[1:] if is_escaped else line, len(turns), 0)

    def _answer(self, question: str, place: int, attempt: int) -> None:
        """What was written before a stop is kept. If nothing was, the turns stay as they were."""
        written: list[str] = []

        def recorded(stream: Stream) -> Iterator[Chunk]:
            for chunk in stream:
                written.append(remembered(self._engine, chunk))
                yield chunk

        if not self._engine.sees_images and paths_in(question):
            note("This model reads only text, so it gets the image's name and not the image.")
        stream, left_out = self._conversation.ask(self._engine, question, attempt, place)
        if left_out > self._left_out:
            oldest = "turn is" if left_out == 1 else f"{left_out:,} turns are"
            note(f"The context is full, so the oldest {oldest} left out.")
        self._left_out = left_out
        try:
            self._show(stream, recorded(stream))
            result = stream.result()
        finally:
            stream.cancel()  # and do not wait for its pass to end
            if written:
                self._conversation.turns[place:] = [Turn(question, "".join(written))]
        cut_off = "The answer was cut off. " * (result.finish_reason == "length")
        aside(cut_off + gain_line(result.metrics))

    def _set(self, words: str | None) -> None:
        if words:
            name, value = settings.parsed(words)
            settings.apply(self._conversation, {name: value})
            if name == "think" and not self._engine.tokenizer.template.can_switch_thinking():
                note("This model has no switch for thinking, so that changes nothing.")
        own = settings.settings_of(self._conversation)
        usual = settings.settings_of(Conversation(self._engine.default_sampling))
        listed = [
            f"{name} {json.dumps(value, ensure_ascii=False)}" + " (the model's)" * (name not in own)
            for name, value in (usual | own).items()
        ]
        note(f"Set: {', '.join(listed) or 'nothing'}.")
        if not words:
            note(f"You can set {', '.join(settings.NAMES)}. The value default unsets one.")

    def _save(self, path: Path) -> None:
        if not os.path.isdir(path.parent):
            raise OutriderError(f"There is no folder {path.parent}.")
        if os.path.lexists(path):
            try:
                saved.load(path)
            except OutriderError as error:
                raise OutriderError(f"{error} It is not overwritten. Choose another.") from error
            if path != self._file and not agrees(f"{path} holds a chat. Replace it?"):
                return note(f"{path} holds a chat, and is not overwritten. Choose another name.")
        saved.save(self._conversation, self._model.name, path)
        self._file, self._saved_turns = path, list(self._conversation.turns)
        note(f"Saved {self._count()} to {path}.")

    def _load(self, path: Path) -> None:
        loaded, turns = saved.load(path), self._conversation.turns
        is_unsaved = turns and turns != self._saved_turns and sys.stdin.isatty()
        if is_unsaved and not agrees("This conversation is not saved. Replace it?"):
            return
        self._conversation, self._file, self._saved_turns = loaded, path, list(loaded.turns)
        note(f"Loaded {self._count()} from {path}.")
        for turn in self._conversation.turns[-1:]:
            aside(f"> {textwrap.shorten(turn.question[:2000], 200, placeholder='…')}")
            answer = turn.answer.rpartition(THOUGHT)[2]
            aside(textwrap.shorten(answer[:2000], 400, placeholder="…"))

    def _path(self, name: str | None, command: str) -> Path:
        if name is None and self._file:
            return self._file
        if not (name := (name or "").strip("'\"")) or not name.isprintable():
            raise OutriderError(f"Name a file, as in {command} trip.json.")
        path = os.path.expanduser(name)
        return Path(path if Path(path).suffix or os.path.lexists(path) else f"{path}.json")

    def _count(self) -> str:
        count = len(self._conversation.turns)
        return f"{count:,} turn{'s' * (count != 1)}"
