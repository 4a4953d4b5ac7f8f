"""A Markdown parser that keeps every character of a sum, a name or a path.

Models seldom escape anything. Standard Markdown takes the stars in `2*3*4` and the underscores in
`__init__.py` for emphasis, and drops them. Here, a character that may be meant as text is text.
"""

import re

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_inline import StateInline, emphasis, link

from outrider.chat.markdown import formulas

DEEPEST = 40  # elements inside each other; more would make parsing slow

# Chinese, Japanese and Korean put emphasis between letters, with no space around it.
_UNSPACED = "\u2e80-\ud7af\uf900-\ufaff\uff00-\uffef"
_BEFORE_EMPHASIS = re.compile(f"""[\\s(\\[~"'“‘«¿¡—–{_UNSPACED}]""")  # noqa: RUF001
_INSIDE_A_TERM = re.compile(f"[./]?[^\\W{_UNSPACED}]|[(\\[]")  # what follows the star in a*b
_GLOB = re.compile(r"\*\.|\*+[/\\]")  # *.py and **/tests
_SPACED_PRODUCT = re.compile(r"\d \*\d")  # 2 *3
_ESCAPE = re.compile(r"\\(\$(?=\d))|\\[\\*$]?")  # the character after it starts no markup
_WRITTEN_SUM = re.compile(r"[\d.,]+\n[-*] +[\d.,]+")  # a number, and below it "- 30"
_CODE_OR_FORMULA = re.compile(r"`[^`]+`|\\\(.+?\\\)|\$[^\s\d$][^$]*(?<!\s)\$")
_BAR = re.compile(r"(?<!\\)\|")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Anything else stays text, which also keeps a call such as `f[0](x)` whole."""
        return url.lower().startswith(("http://", "https://", "mailto:"))

    def normalizeLinkText(self, link: str) -> str:
        return link


def make_parser() -> MarkdownIt:
    """Return a parser with tables and formulas, and without HTML."""
    parser = _Parser("js-default", {"maxNesting": DEEPEST})
    parser.disable("reference")  # so that no block depends on a distant one
    parser.disable("entity")  # `&lt;` is shown as it was written
    parser.disable("lheading")  # a line with only `=` is part of an equation, not an underline
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.inline.ruler.at("escape", _backslash)
    parser.inline.ruler.at("link", _link)
    parser.inline.ruler.before("escape", "formula", formulas.inline)
    # `alt` names the blocks that a rule may end with no blank line between them.
    blocks, ended = parser.block.ruler, ["paragraph", "blockquote"]
    blocks.at("table", _table, {"alt": ["paragraph"]})
    blocks.at("list", _list, {"alt": ended})
    blocks.at("blockquote", _quote, {"alt": [*ended, "list"]})
    blocks.at("heading", _heading, {"alt": ended})
    blocks.after("fence", "formula", formulas.block, {"alt": [*ended, "list"]})
    return parser


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Let stars open emphasis only before a word, and close it only after one. `_` never does."""
    text, start, known = state.src, state.pos, len(state.delimiters)
    if text[start] != "*" or not emphasis.tokenize(state, silent):
        return False
    is_before_word = start == 0 or _BEFORE_EMPHASIS.match(text, start - 1)
    is_operator = _GLOB.match(text, start) or _SPACED_PRODUCT.match(text, max(0, start - 2))
    is_after_cjk = re.match(f"[{_UNSPACED}]", text[start - 1 : start])
    is_after_word = is_after_cjk or not _INSIDE_A_TERM.match(text, state.pos)
    is_in_path = text[start - 1 : start] == "/"
    for star in state.delimiters[known:]:
        star.open = star.open and bool(is_before_word) and not is_operator
        star.close = star.close and bool(is_after_word) and not is_in_path
    return True


def _backslash(state: StateInline, silent: bool) -> bool:
    r"""Keep a backslash, as `C:\src\*.py` needs it. Only the one in a price, `\$5`, is dropped."""
    if not (escape := _ESCAPE.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += escape[1] or escape[0]
    state.pos = escape.end()
    return True


def _link(state: StateInline, silent: bool) -> bool:
    """A link with no text would be invisible."""
    return not state.src.startswith("[]", state.pos) and link(state, silent)


def _heading(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Drop hashes at the end only if as many opened it, so that `## Order #` keeps its last."""
    is_heading = rules_block.heading(state, start, end, silent)
    if is_heading and not silent:
        opener, *words = getLine(state, start).split()
        if words and words[-1] != opener:
            state.tokens[-2].content = getLine(state, start).lstrip("#").strip()
    return is_heading


def _list(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A bullet would hide the sign in a sum that is written over several lines."""
    line, above = getLine(state, start).strip(), getLine(state, start - 1).strip() if start else ""
    if line.startswith("+") or _WRITTEN_SUM.fullmatch(f"{above}\n{line}"):
        return False
    if re.fullmatch(r"\d+[.)]|[-*]", line):  # "24." or "*" is an answer, and not an empty item
        return False
    return rules_block.list_block(state, start, end, silent)


def _quote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Ask for a space after the `>`, so that `>= 5` and Python's `>>>` are text."""
    is_quote = getLine(state, start)[:2].strip() == ">"
    return is_quote and rules_block.blockquote(state, start, end, silent)


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Put a row's surplus cells, as `P(a|b)` makes them, into its last. Markdown drops them."""
    known = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    row = []
    for token in state.tokens[known:]:
        if token.type == "inline":
            row.append(token)
        elif token.type == "tr_close":
            assert row[-1].map
            cells = _cells(getLine(state, row[-1].map[0]), columns=len(row))
            for cell, text in zip(row, cells, strict=True):
                cell.content = text.strip()
            row = []
    return True


def _cells(line: str, columns: int) -> list[str]:
    """In a row with too many cells, a bar inside code or a formula does not divide them."""

    def split(text: str) -> list[str]:
        cells = escapedSplit(text.strip().removeprefix("|"))
        return cells if cells[-1] else cells[:-1]

    guarded = split(_CODE_OR_FORMULA.sub(lambda span: _BAR.sub(r"\\|", span[0]), line))
    cells = guarded if len(guarded) >= columns else split(line)
    cells += [""] * (columns - len(cells))
    return [*cells[: columns - 1], "|".join(cells[columns - 1 :])]
