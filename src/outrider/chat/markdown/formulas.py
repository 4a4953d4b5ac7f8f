r"""Markdown rules that find LaTeX, between `\( \)`, `\[ \]`, `$ $` or `$$ $$`.

Each formula becomes a token of the type "formula". Its `content` is the text as it was written,
delimiters included.
"""

import re

from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import getLine
from markdown_it.rules_inline import StateInline

_DISPLAYED = {"$$": "$$", r"\[": r"\]"}  # each opening delimiter, and its closing one
_FORMULA = re.compile(
    r"""
    (?<![A-Za-z0-9$])  # not inside a word or a path
    (?:
        \\\( (?: [^\\`] | \\[^()] )+ \\\)
      | \\\[ (?: [^\\`] | \\[^][] )+ \\\]
      | \$\$ (?: [^\\`$] | \\[\s\S] )+ \$\$
      # Single dollars are also prices and shell variables, as in "$5 or $6" and "$HOME/$USER".
      # So they must hug the formula, or else stand around one letter or a sign of mathematics.
      | \$ (?! \s | \d[^$\\\n]*\s[a-z]{2,}\s )  # nor may a number and a word follow: "$5 or 6$"
        (?: [^\\`$\n] | \\. )+ (?<![\s/:(]) \$ (?![A-Za-z0-9_({])
      | \$ [ ] (?= [^$\n]*[\\^=] | \w[ ]\$ ) (?: [^\\`$\n] | \\. )+ [ ] \$ (?![A-Za-z0-9_({])
    )
    """,
    re.VERBOSE,
)


def latex_of(written: str) -> str:
    """Return a formula without its delimiters."""
    width = 1 if written[0] == "$" and written[1] != "$" else 2
    return written[width:-width]


def is_displayed(written: str) -> bool:
    """Whether a formula is set on a line of its own."""
    return written[:2] in _DISPLAYED


def inline(state: StateInline, silent: bool) -> bool:
    if not (found := _FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("formula", "math", 0).content = found[0]
    state.pos = found.end()
    return True


def block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Make one paragraph of a formula over several lines, so that none is taken for a list.

    One that is not closed yet, as while it is being written, runs to the next blank line.
    """
    opener = getLine(state, start).strip()
    if opener not in _DISPLAYED or state.is_code_block(start):
        return False
    if silent:
        return True
    lines = [opener]
    for number in range(start + 1, end):
        if state.isEmpty(number) or state.sCount[number] < state.blkIndent:
            break
        lines.append(getLine(state, number).rstrip())
        if _DISPLAYED[opener] in lines[-1]:
            break
    state.line = start + len(lines)
    state.push("paragraph_open", "p", 1).map = [start, state.line]
    text = state.push("inline", "", 0)  # in which `inline` then finds the formula
    text.content, text.map, text.children = "\n".join(lines), [start, state.line], []
    state.push("paragraph_close", "p", -1)
    return True
