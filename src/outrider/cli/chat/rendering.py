"""An answer on a terminal, as Markdown, while it is being written.

A terminal cannot change lines that have scrolled away. So only the last block, which may still
change, is drawn again and again. All above it is printed once, and stays in the scrollback.
"""

import itertools
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, ListItem, Markdown
from rich.progress_bar import ProgressBar
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from outrider.chat.markdown.parser import make_parser
from outrider.chat.replies.parts import Kind, Part
from outrider.cli.terminal import harmless
from outrider.engine.answer.results import Chunk
from outrider.engine.answer.stream import Stream

_LONG_WAIT = 0.7  # seconds, after which the progress through the prompt is shown
_FRAME = 0.05  # the fewest seconds between two drawings
_DRAWING_SHARE = 0.05  # of the time, as drawing takes the cores from the model

_PARSER = make_parser().disable("image")  # rich would hide its address
_PARAGRAPH_END = re.compile(r"\n\n+(?=\S)")
_THEME = Theme({"markdown.code": "cyan"})  # with no background, which would clash with light ones

Lines = list[list[Segment]]


class _Code(CodeBlock):
    """In the terminal's own colours and with no margin, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).rstrip()
        yield Syntax(code, self.lexer_name, theme="ansi_light", word_wrap=True)


class _Item(ListItem):
    """With the number that the model wrote, where rich would count on from the first."""

    number = 0

    @classmethod
    def create(cls, markdown: Markdown, token: Token) -> Self:
        item = cls()
        item.number = int(token.info or 0)
        return item

    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        return super().render_number(console, options, self.number, max(self.number, last_number))


class _Markdown(Markdown):
    elements: ClassVar[dict[str, Any]] = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "list_item_open": _Item,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)  # a link shows where it leads
        self.parsed = _PARSER.parse(text)
        for token in itertools.chain(*(each.children or () for each in self.parsed)):
            if token.type == "softbreak":  # as in a poem, a model means its line ends
                token.type = "hardbreak"
            elif token.type == "formula":  # a terminal shows LaTeX as it was written
                token.type = "text"


class _Page:
    def __init__(self, live: Live) -> None:
        self._live, self._console = live, live.console
        self._kind: Kind = "content"
        self._text = ""  # from the start of the first block that is not wholly printed
        self._printed = 0  # of that block's lines

    def add(self, part: Part) -> None:
        if part.kind != self._kind:
            self.finish(gap=True)
            self._kind = part.kind
        self._text += harmless(part.text.replace("\r", ""))

    def draw(self) -> None:
        # An unfinished line may yet turn out to belong to the block before it.
        self._print_ended_blocks(self._text[: self._text.rfind("\n") + 1])
        lines, room = self._lines(self._text), max(1, self._console.height - 3)
        scrolled = max(self._printed, len(lines) - room)
        self._live.update(SegmentLines(lines[scrolled:], new_lines=True))
        self._print(lines[self._printed : scrolled])
        self._printed = scrolled
        self._live.refresh()

    def finish(self, gap: bool = False) -> None:
        """Print the rest of the text for good."""
        self._print_ended_blocks(self._text)
        self._print_block(len(self._text), gap)

    def _print_ended_blocks(self, text: str) -> None:
        if self._kind == "reasoning":
            starts = [found.end() for found in _PARAGRAPH_END.finditer(text)]
        else:
            line_starts = [0, *(found.end() for found in re.finditer("\n", text))]
            blocks = (token for token in _PARSER.parse(text) if not token.level)
            starts = [line_starts[block.map[0]] for block in blocks if block.map][1:]
        for start, end in itertools.pairwise([0, *starts]):
            self._print_block(end - start, gap=True)

    def _print_block(self, length: int, gap: bool) -> None:
        lines = self._lines(self._text[:length])
        self._live.update("")
        self._print(lines[self._printed :] + [[]] * (gap and bool(lines)))
        self._text, self._printed = self._text[length:], 0

    def _lines(self, text: str) -> Lines:
        """Draw a text, with no blank lines around it."""
        shown = Text(text.strip(), "dim") if self._kind == "reasoning" else _Markdown(text)
        lines = list(map(_trimmed, self._console.render_lines(shown, pad=False)))
        filled = [number for number, line in enumerate(lines) if line]
        return lines[filled[0] : filled[-1] + 1] if filled else []

    def _print(self, lines: Lines) -> None:
        if lines:
            self._console.print(SegmentLines(lines, new_lines=True), end="")


def _trimmed(line: list[Segment]) -> list[Segment]:
    """Drop the blanks with which rich fills a line, as they would be copied with it."""
    width = Text("".join(segment.text for segment in line).rstrip()).cell_len
    return Segment.adjust_line_length(line, width) if width else []


def write_markdown(chunks: Iterable[Chunk]) -> None:
    """Thinking is dimmed. If the chunks end in an error, what came before it stays."""
    console, due = Console(theme=_THEME), 0.0
    with Live(console=console, auto_refresh=False, transient=True) as live:
        page = _Page(live)
        try:
            for chunk in chunks:
                for part in chunk.parts:
                    page.add(part)
                if (start := time.monotonic()) >= due:
                    page.draw()
                    due = start + max(_FRAME, (time.monotonic() - start) / _DRAWING_SHARE)
        finally:
            page.finish()


def with_progress(stream: Stream, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Wait for the first chunk, with a bar if the prompt takes long to read. Return all chunks."""
    began = time.monotonic()

    def bar() -> RenderableType:
        if time.monotonic() - began < _LONG_WAIT:
            return ""
        read, total = stream.prompt_tokens_read, stream.prompt_tokens
        (row := Table.grid(padding=(0, 1))).add_row(
            "Reading", ProgressBar(total, read, width=30), f"{read:,} of {total:,} tokens"
        )
        return row

    with Live(get_renderable=bar, transient=True):
        first = next(chunks)
    return itertools.chain([first], chunks)
