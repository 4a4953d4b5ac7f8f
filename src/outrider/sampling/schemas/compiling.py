"""Asking llguidance what it can compile."""

import functools
import json

from llguidance import LLMatcher

from outrider.errors import first_line
from outrider.sampling.schemas.parts import Schema


def grammar_of(schema: Schema) -> str:
    return json.dumps({"grammars": [{"json_schema": schema}]})


def problem_with(schema: Schema) -> str:
    """Say why llguidance cannot hold a value to this schema, if it cannot."""
    return _report(grammar_of(schema))[0]


def ignored_in(schema: Schema) -> str:
    """Name a keyword that llguidance passes over in this schema, if there is one."""
    return _report(grammar_of(schema))[1]


def allows_nothing(schema: Schema) -> bool:
    return problem_with(schema).startswith("Unsatisfiable")


def lark_problem(grammar: str) -> str:
    return _report(LLMatcher.grammar_from_lark(grammar))[0]


def reason(problem: str) -> str:
    """Shorten one of llguidance's errors to a line."""
    lines = problem.strip().splitlines() or [""]  # a regex's error names its cause last
    return first_line(ValueError(f"{lines[0]} {lines[-1]}" if lines[0].endswith(":") else lines[0]))


@functools.lru_cache(256)
def _report(grammar: str) -> tuple[str, str]:
    """Return the error and the first warning."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    first = reason(messages[0]) if messages else ""
    return (first, "") if failed else ("", first)
