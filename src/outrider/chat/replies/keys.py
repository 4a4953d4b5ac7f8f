"""The ways in which a model may write the key of an argument, for a grammar."""

import json
import re
from typing import NamedTuple

from outrider.chat.replies.forms import GEMMA, JSON, KEY, PYTHON, Bracketed, Tagged
from outrider.sampling.lark import literal, regex


class KeyForm(NamedTuple):
    """A key stands between `before` and `after`. It matches `pattern`, and never holds `never`."""

    before: str
    after: str
    pattern: str
    never: str = ""
    is_escaped: bool = False  # as in JSON

    def spelt(self, key: str) -> str | None:
        """Return what stands for this key, if it can be written in this way."""
        text = json.dumps(key, ensure_ascii=False)[1:-1] if self.is_escaped else key
        fits = re.fullmatch(self.pattern, text) and not (self.never and self.never in text)
        return text if fits else None

    @property
    def any_key(self) -> str:
        without = f" & ~(TEXT {literal(self.never)} TEXT)" if self.never else ""
        return regex(self.pattern) + without


def key_forms(form: Bracketed | Tagged, nested: bool, exact: bool = True) -> list[KeyForm]:
    """Unless the form is `exact`, a tagged argument may or may not begin a line."""
    if isinstance(form, Tagged):
        before, _, after = form.start.partition(KEY)
        befores = [before] if exact else [before, f"\n{before}"]
        return [KeyForm(each, after, r"[^\n]*", never=after) for each in befores]
    if form == GEMMA:
        return [
            KeyForm("", ":", form.bare_key, never=form.quote),
            _in_double_quotes(":"),
            KeyForm(form.quote, f"{form.quote}:", "(?s:.*)", never=form.quote),
        ]
    if form == JSON:
        return [_in_double_quotes(":")]
    if nested:
        return [_in_double_quotes(":"), KeyForm("'", "':", r"[^'\\\n]*")]
    return [KeyForm("", "=", PYTHON.bare_key), _in_double_quotes("=")]


def _in_double_quotes(assign: str) -> KeyForm:
    """Each key has one spelling, or a listed key could pass for one that is not listed."""
    pattern = r"""([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]))*"""
    return KeyForm('"', f'"{assign}', pattern, is_escaped=True)
