"""A command in a pseudo-terminal, and what a terminal emulator makes of its output."""

import contextlib
import os
import time

import pexpect
import pyte

PASTE = "\x1b[200~{}\x1b[201~"


class Terminal:
    def __init__(self, process, rows, columns):
        self.process, self.raw = process, ""
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self.screen.write_process_input = process.send  # it is asked where the cursor is
        self._stream = pyte.Stream(self.screen)

    @property
    def lines(self):
        """Those that have scrolled away, and then those on the screen."""
        rows = [
            *self.screen.history.top,
            *(self.screen.buffer[y] for y in range(self.screen.lines)),
        ]
        return ["".join(row[x].data for x in range(self.screen.columns)).rstrip() for row in rows]

    @property
    def text(self):
        return "\n".join(self.lines).rstrip()

    def type(self, keys):
        self.process.send(keys)

    def wait_for(self, wanted, seconds=90):
        """`wanted` is a text, or a function of the whole text."""
        end = time.monotonic() + seconds
        while not (wanted(self.text) if callable(wanted) else wanted in self.text):
            assert time.monotonic() < end, self.text
            with contextlib.suppress(pexpect.TIMEOUT):
                self.raw += (data := self.process.read_nonblocking(65536, 0.1))
                self._stream.feed(data)

    def wait_for_prompt(self, after, count=1):
        self.wait_for(lambda text: text.count(after) >= count and text.endswith("\n>"))


@contextlib.contextmanager
def terminal(command, rows=24, columns=80):
    program, *arguments = map(str, command)
    settings = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "COLUMNS", "LINES")}
    settings["TERM"] = "xterm-256color"
    with pexpect.spawn(
        program, arguments, env=settings, dimensions=(rows, columns), encoding="utf-8"
    ) as process:
        process.delaybeforesend = None
        yield Terminal(process, rows, columns)
