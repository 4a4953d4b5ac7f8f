"""Reading a turn from a terminal, with line editing, history and completion."""

import contextlib
import re
import sys
import termios
import tty
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.shortcuts import CompleteStyle

from outrider.cli.terminal import note
from outrider.files.writing import make_private

_QUOTES = '"""'  # around several typed lines, as in Ollama
_QUOTED = re.compile(rf"(?P<command>/set system\s+)?{_QUOTES}(?P<rest>.*)", re.DOTALL)

_keys = KeyBindings()


@_keys.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_keys.add("enter", filter=~is_searching)
def _send(event: KeyPressEvent) -> None:
    found = _QUOTED.match(event.current_buffer.text)
    if found and _QUOTES not in found["rest"]:
        _new_line(event)
    else:
        event.current_buffer.validate_and_handle()


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):  # a full disk must not end the chat
            super().store_string(string)


class Editor:
    def __init__(self, completions: Mapping[str, Any], history: Path | None) -> None:
        self._session = PromptSession[str](
            [("bold", "> ")],
            multiline=True,
            prompt_continuation="  ",
            key_bindings=_keys,
            history=_history(history),
            completer=NestedCompleter.from_nested_dict(completions),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
        )

    def turns(self) -> Iterator[str]:
        """Yield each until Ctrl-D. A pasted block waits for Enter, and is one turn."""
        while True:
            try:
                text = self._session.prompt().rstrip()
            except EOFError:
                return
            except KeyboardInterrupt:
                if not self._session.default_buffer.text:
                    note("To end the chat, press Ctrl-D.")
                continue
            found = _QUOTED.match(text)
            if found and text.endswith(_QUOTES) and text.count(_QUOTES) == 2:
                text = (found["command"] or "") + found["rest"].removesuffix(_QUOTES)
            yield text.rstrip().lstrip("\n")  # a first line keeps its indentation

    @contextlib.contextmanager
    def holding_keys(self) -> Iterator[None]:
        """Keep what is typed or pasted during an answer for the next prompt, and do not echo it."""
        modes, output = termios.tcgetattr(sys.stdin), self._session.output
        held = list(modes)
        held[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON)
        held[tty.LFLAG] |= termios.NOFLSH  # or Ctrl-C would discard them
        termios.tcsetattr(sys.stdin, termios.TCSANOW, held)
        output.enable_bracketed_paste()
        output.flush()
        try:
            yield
        finally:
            output.disable_bracketed_paste()
            output.flush()
            termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)


def _history(path: Path | None) -> History:
    if path is None:
        return InMemoryHistory()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    make_private(path)
    return _History(path)
