"""Asking llguidance what it can compile."""

import functools
import json

from llguidance import LLMatcher

from outrider.errors import first_line
from outrider.sampling.schemas.parts import Schema


def problem_with(schema: Schema) -> str:
    """Say why llguidance cannot hold a value to this schema, if it cannot."""
    return _problem(json.dumps({"grammars": [{"json_schema": schema}]}))


def allows_nothing(schema: Schema) -> bool:
    return problem_with(schema).startswith("Unsatisfiable")


def is_lark(grammar: str) -> bool:
    return not _problem(LLMatcher.grammar_from_lark(grammar))


def reason(problem: str) -> str:
    """Shorten one of llguidance's errors to a line."""
    lines = problem.strip().splitlines() or [""]  # a regex's error names its cause last
    return first_line(ValueError(f"{lines[0]} {lines[-1]}" if lines[0].endswith(":") else lines[0]))


@functools.lru_cache(256)
def _problem(grammar: str) -> str:
    problem = LLMatcher.validate_grammar(grammar)
    return problem and reason(problem)
