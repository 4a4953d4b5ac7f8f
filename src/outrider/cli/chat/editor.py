"""Reading a turn from a terminal, with line editing, history and completion."""

import contextlib
import os
import re
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TextIO, cast

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import StdoutProxy
from prompt_toolkit.shortcuts import CompleteStyle

from outrider.cli.terminal import note
from outrider.files.writing import make_private

_QUOTES = '"""'  # around several typed lines, as in Ollama
_QUOTED = re.compile(rf"(?P<command>/set system\s+)?{_QUOTES}(?P<rest>.*)", re.DOTALL)

_PAUSE = 0.3  # seconds between two looks at what has been typed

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


class _Notes(StdoutProxy):
    def isatty(self) -> bool:
        """A bar would fight with the prompt for the last line, so progress comes as lines."""
        return False


class _Interrupted(Exception):
    """Ends the prompt that is shown while the model loads."""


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
        self._early: Future[str] | None = None  # a turn that was entered while the model loaded
        self._begun = Document()  # or else what had been typed by then

    @contextlib.contextmanager
    def taking_keys_meanwhile(self) -> Iterator[None]:
        """Let the user begin to type. Notes appear above the prompt."""
        app, started = self._session.app, threading.Event()

        def prompt() -> str:
            try:
                return self._session.prompt(pre_run=started.set, handle_sigint=False)
            except KeyboardInterrupt:
                os.kill(os.getpid(), signal.SIGINT)  # it stops the loading, on the main thread
                raise
            finally:
                started.set()

        def interrupt() -> None:
            if app.is_running and not app.is_done:
                app.erase_when_done, self._begun = True, app.current_buffer.document
                app.exit(exception=_Interrupted)

        with self.holding_keys(), ThreadPoolExecutor(1) as thread:
            self._early = thread.submit(prompt)
            started.wait()
            try:
                with _Notes(raw=True) as notes, contextlib.redirect_stderr(cast(TextIO, notes)):
                    yield
            finally:
                with contextlib.suppress(AttributeError, RuntimeError):  # its loop has ended
                    cast(Any, app.loop).call_soon_threadsafe(interrupt)
        app.erase_when_done = False

    def turns(self, on_pause: Callable[[str], None]) -> Iterator[str]:
        """Yield each until Ctrl-D. A pasted block waits for Enter, and is one turn.

        `on_pause` is told what has been typed so far, at the start and a few times a second.
        """
        while True:
            try:
                yield _turn(self._next(on_pause))
            except EOFError:
                return
            except KeyboardInterrupt:
                if not self._session.default_buffer.text:
                    note("To end the chat, press Ctrl-D.")

    def _next(self, on_pause: Callable[[str], None]) -> str:
        early, self._early = self._early, None
        with contextlib.suppress(_Interrupted):
            if early:
                return early.result()
        begun, self._begun, has_ended = self._begun, Document(), threading.Event()

        def watch() -> None:
            told, text = None, begun.text
            while True:
                if text != told:
                    on_pause(_turn(told := text))
                if has_ended.wait(_PAUSE):
                    return
                text = self._session.default_buffer.text

        with ThreadPoolExecutor(1) as thread:
            thread.submit(watch)
            try:
                return self._session.prompt(default=begun)
            finally:
                has_ended.set()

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


def _turn(typed: str) -> str:
    found = _QUOTED.match(text := typed.rstrip())
    if found and text.endswith(_QUOTES) and text.count(_QUOTES) == 2:
        text = (found["command"] or "") + found["rest"].removesuffix(_QUOTES)
    return text.rstrip().lstrip("\n")  # a first line keeps its indentation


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
