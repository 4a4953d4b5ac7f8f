"""An answer's Markdown as a tree of plain data, from which the playground builds its elements.

Each text in the tree says where it stands in the answer, so that the page can give it the colour
of its drafter. markdown-it knows only a block's lines, so the texts are looked up in those lines.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Annotated, Any

from linkify_it import LinkifyIt
from markdown_it.token import Token
from pydantic import Field
from pygments import token as syntax
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from outrider.chat.markdown.formulas import is_displayed, latex_of
from outrider.chat.markdown.parser import DEEPEST, make_parser
from outrider.server.apis.fields import Open
from outrider.server.errors import Json
from outrider.server.mathml import mathml_of

LONGEST = 50_000  # characters of one request. The page sends only the blocks that may still grow.
_LONGEST_HIGHLIGHTED = 20_000  # characters of one block of code
_SYNTAX = {
    syntax.Comment: "comment",
    syntax.Keyword: "keyword",
    syntax.Operator.Word: "keyword",
    syntax.Name.Tag: "keyword",
    syntax.String: "string",
    syntax.Number: "number",
    syntax.Name.Function: "name",
    syntax.Name.Class: "name",
    syntax.Name.Builtin: "name",
}
_LINE_END = re.compile(r"\r\n?|\n")
_LINK_END = re.compile(r"\]\([^)]*\)")


class MarkdownBody(Open):
    text: Annotated[str, Field(max_length=LONGEST)]


class _Addresses(LinkifyIt):  # type: ignore[misc]
    """Finds bare addresses. A name such as `setup.py` is none, though `.py` is a domain."""

    def match(self, text: str) -> list[Any]:
        found = super().match(text) or []
        return [link for link in found if link.schema or link.raw.lower().startswith("www.")]


_PARSER = make_parser()
_PARSER.options["linkify"], _PARSER.linkify = True, _Addresses()


def blocks_of(text: str) -> list[Json]:
    """Return the top-level blocks, each an element with its place `at` in the text.

    An element is `{tag, children}`, and a text is `{text, at}`, counted from its block's start.
    Places count UTF-16 units, as JavaScript does. A text that is a formula also has its `mathml`.
    """
    tree = _Tree(text)
    for token in _PARSER.parse(text):
        tree.add_block(token)
    return tree.blocks


class _Tree:
    def __init__(self, text: str) -> None:
        self.blocks: list[Json] = []
        self._open = [self.blocks]  # the children of each element that is not closed yet
        self._text = text.replace("\0", "\ufffd")  # as the parser does
        self._units = [0, *itertools.accumulate(1 + (letter > "\uffff") for letter in text)]
        line_ends = list(_LINE_END.finditer(text))
        self._starts = [0, *(end.end() for end in line_ends)]
        self._ends = [*(end.start() for end in line_ends), len(text)]
        self._cursor = self._limit = 0  # the next text is looked for between these

    def add_block(self, token: Token) -> None:
        first = token.map[0] if token.map else 0
        if token.map:
            self._cursor = max(self._cursor, self._starts[first])
            self._limit = self._ends[token.map[1] - 1]
        if token.type == "inline":
            self._add_inline(token)
        elif token.nesting < 0:
            self._open.pop()
        elif token.type in ("fence", "code_block"):
            self._add_code(token, first)
        else:
            self._begin("span" if token.hidden else token.tag, _attributes(token), first)
            if token.type == "list_item_open" or token.markup.startswith(("#", ">")):
                self._skip(token.info + token.markup)
            if not token.nesting:
                self._open.pop()

    def _add_inline(self, parent: Token) -> None:
        for token in parent.children or ():
            if token.type == "text":
                self._add_text(token.content, self._skip(token.content))
            elif token.type == "formula":
                self._add_formula(token.content)
            elif token.nesting < 0:
                self._close_inline(token)
            elif token.nesting > 0:
                self._begin(token.tag, _attributes(token))
                self._skip(token.markup if token.tag != "a" else "")
            elif token.type == "code_inline":
                self._begin("code", {})
                self._skip(token.markup)
                self._add_text(token.content, self._skip(token.content))
                self._close_inline(token)
            elif token.type == "image":  # only a link to it, as loading it would tell its host
                self._begin("a", {"href": token.attrs["src"]})
                self._add_text(token.content or "image", self._skip(token.content))
                self._close_inline(token)
            else:
                self._begin("br", {})
                self._open.pop()

    def _add_formula(self, written: str) -> None:
        # Its lines are looked up one by one, as the parser has taken their indentation away.
        places = [self._skip(line) for line in written.split("\n")]
        mathml = mathml_of(latex_of(written), is_displayed(written))
        self._add_text(written, places[0], mathml=mathml)

    def _close_inline(self, token: Token) -> None:
        self._open.pop()
        if token.tag not in ("a", "img"):
            self._skip(token.markup)
        elif address := _LINK_END.match(self._text, self._cursor, self._limit):
            self._cursor = address.end()

    def _add_code(self, token: Token, first: int) -> None:
        language = next(iter(token.info.split()), "")
        self._begin("pre", {"language": token.info.strip()}, first)
        code = token.content.removesuffix("\n")
        lengths = map(len, code.split("\n"))
        # Only indentation is taken from a line of code, so it ends where its line in the text does.
        ends = self._ends[first + (token.type == "fence") :]
        starts = (end - length for end, length in zip(ends, lengths, strict=False))
        place = next(starts, 0)
        for kind, text in _highlighted(code, language):
            for part in re.findall(r".*\n|.+", text):
                self._add_text(part, place, syntax=kind)
                place = next(starts) if part.endswith("\n") else place + len(part)
        self._open.pop()

    def _begin(self, tag: str, attributes: Json, line: int = 0) -> None:
        if len(self._open) > DEEPEST:
            return self._open.append(self._open[-1])
        children: list[Json] = []
        place = {"at": self._units[self._starts[line]]} if len(self._open) == 1 else {}
        self._open[-1].append({"tag": tag, "children": children} | attributes | place)
        self._open.append(children)

    def _add_text(self, text: str, place: int, **details: object) -> None:
        if text:
            at = self._units[max(0, place)] - self.blocks[-1]["at"]
            given = {name: value for name, value in details.items() if value}
            self._open[-1].append({"text": text, "at": at} | given)

    def _skip(self, written: str) -> int:
        """Move past this text, and return where it begins. If the parser changed it, stay."""
        place = self._text.find(written, self._cursor, self._limit)
        if place < 0:
            return self._cursor
        self._cursor = place + len(written)
        return place


def _attributes(token: Token) -> Json:
    kept: Json = {"href": token.attrs["href"]} if "href" in token.attrs else {}
    if token.type == "list_item_open" and token.info:
        kept["number"] = int(token.info)  # as it was written, where Markdown would count on
    if style := token.attrs.get("style"):
        kept["align"] = str(style).removeprefix("text-align:")
    return kept


def _highlighted(code: str, language: str) -> Iterator[tuple[str | None, str]]:
    """Yield the code in runs of one kind of syntax."""
    tokens = [(syntax.Text, code)]
    if len(code) <= _LONGEST_HIGHLIGHTED:
        with contextlib.suppress(ClassNotFound):
            lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
            lexed = list(lexer.get_tokens(code))
            if "".join(text for _, text in lexed) == code:  # some drop an unfinished last line
                tokens = lexed
    for kind, run in itertools.groupby(tokens, lambda token: _kind_of(token[0])):
        yield kind, "".join(text for _, text in run)


def _kind_of(token_type: "syntax._TokenType") -> str | None:
    return next((_SYNTAX[family] for family in token_type.split() if family in _SYNTAX), None)
