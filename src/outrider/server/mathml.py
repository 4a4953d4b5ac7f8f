"""LaTeX as a tree of MathML elements, in plain data. The library math-core does the converting."""

import re
from html.parser import HTMLParser

from math_core import LatexError, LatexToMathML

from outrider.server.errors import Json

_CONVERTER = LatexToMathML(allow_unreliable_rendering=True)
# The converter recurses, so a formula is short, and may not grow through macros of its own.
_LONGEST = 2_000  # characters
_DEFINITION = re.compile(r"\\([egx]?def|let|[a-z]+command)(?![a-z])")
_DEEPEST = 40  # elements inside each other; more would make JSON too deep
_LINE_BREAK = re.compile(r"\\\\(?!\s*(\\end|$))")  # but for one that ends the last line


def mathml_of(latex: str, is_displayed: bool) -> Json | None:
    """Return `{tag, attributes, children}`, or None if the formula cannot be shown faithfully."""
    if len(latex) > _LONGEST or _DEFINITION.search(latex):
        return None
    latex = re.sub(r"(?<!\\)%", r"\\%", latex)  # a model means per cent, and not a comment
    latex = re.sub(r"(\\[%$&]) ", r"\1\\ ", latex)  # the converter would swallow this space
    breaks = len(_LINE_BREAK.findall(latex))
    if breaks:  # they count only in a table
        latex = rf"\begin{{gathered}}{latex}\end{{gathered}}"
    try:
        markup = _CONVERTER.convert_with_local_state(latex, displaystyle=is_displayed)
    except (LatexError, UnicodeError):
        return None
    if markup.count("<mtr") - markup.count("<mtable") < breaks:
        return None  # a break was dropped, which would turn `2 \\ 3` into 23
    reader = _Reader()
    reader.feed(markup)
    return reader.elements[0] if reader.depth <= _DEEPEST else None


class _Reader(HTMLParser):
    """The markup has HTML's named characters, which a parser of XML refuses."""

    def __init__(self) -> None:
        super().__init__()
        self.elements: list[Json] = []
        self.depth = 0  # the greatest so far
        self._open = [self.elements]  # the children of each element that is not closed yet

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        children: list[Json] = []
        self._open[-1].append({"tag": tag, "attributes": dict(attrs), "children": children})
        self.depth = max(self.depth, len(self._open))
        self._open.append(children)

    def handle_endtag(self, tag: str) -> None:
        self._open.pop()

    def handle_data(self, data: str) -> None:
        self._open[-1].append({"text": data})
