"""Writing a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Hashable, Iterable, Sequence

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from outrider.sampling.schemas.compiling import lark_problem
from outrider.sampling.schemas.parts import Schema

MOST_IN_ANY_ORDER = 64  # items, as llguidance gives a rule 64 bits to note those that it has seen


def containing(pattern: str) -> str | None:
    """Return a lexeme for the texts in which a schema's pattern is found, if Lark can say that."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    has_end = pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = pattern.removeprefix("^")[: -1 if has_end else None]
    lexeme = f"/{before}({regex_to_lark(inner, 'dw')}){'' if has_end else '(?s:.*)'}/"
    return None if lark_problem(f"start: {lexeme}") else lexeme


def matches(grammar: str, text: str) -> bool:
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(grammar), log_level=0)
    return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern)}/"


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(json.dumps(text, ensure_ascii=False) for text in texts)})"


class Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, bool, bool], str] = {}
        self._recursive: dict[Hashable, str] = {}

    def add(self, body: str, lazy: bool = False, lexeme: bool = False) -> str:
        """Return the name of a rule with this body. A lazy one ends as soon as it can."""
        if (key := (body, lazy, lexeme)) not in self._names:
            name = self._names[key] = f"{'T' if lexeme else 'r'}{len(self.lines)}"
            self.lines.append(f"{name}{'[lazy]' * lazy}: {body.strip() or json.dumps('')}")
        return self._names[key]

    def grammar(self, start: str) -> str:
        """Return the whole grammar. Its rules may use `TEXT`, which is any text."""
        return "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *self.lines])

    def recursive(self, key: Hashable, body: Callable[[], str]) -> str:
        """Return the name of the rule for this key. Its body may ask for the same rule."""
        if key not in self._recursive:
            name = self._recursive[key] = f"v{len(self._recursive)}"
            self.lines.append(f"{name}: {body()}")
        return self._recursive[key]

    def json(self, schema: Schema) -> str:
        return self.add(f"%json {json.dumps(schema)}")

    def in_any_order(self, items: Sequence[str], required: int, comma: str, other: str) -> str:
        """Take each item at most once, and `other` at will. The first `required` must be there.

        `comma` is the rule for what stands between two of them.
        """
        rest = f"rest{len(self.lines)}"
        choices = [
            f"{comma} {item} {rest}::set_bit({n}) %if bit_clear({n})"
            for n, item in enumerate(items)
        ]
        choices += [f"{comma} {other} {rest}::_"] * bool(other)
        done = f'"" %if is_ones([0:{required}])' if required else '""'
        self.lines.append(f"{rest}::_ : {' | '.join([done, *choices])}")
        firsts = [f"{item} {rest}::{1 << n:#x}" for n, item in enumerate(items)]
        firsts += [f"{other} {rest}::0x0"] * bool(other)
        return self.add(" | ".join(firsts if required else [*firsts, '""']))

    def in_order(self, items: Sequence[tuple[str, bool]], comma: str, other: str) -> str:
        """Each item says whether it is required. After them, take `other` at will."""
        rest = self.add(f"({comma} {other})*" if other else "")  # after a first item
        whole = self.add(f"({other} {rest})?" if other else "")
        for item, is_required in reversed(items):
            whole = self.add(f"{item} {rest}" + ("" if is_required else f" | {whole}"))
            rest = self.add(f"({comma} {item}){'' if is_required else '?'} {rest}")
        return whole
