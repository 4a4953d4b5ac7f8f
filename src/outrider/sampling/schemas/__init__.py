"""Rewriting a JSON schema, as libraries such as pydantic and Zod write it, for llguidance.

The rewritten schema allows no answer that the original forbids, unless it is not strict and has a
keyword that no grammar can hold. Then that keyword alone is ignored, with a warning.
"""

import logging
from collections.abc import Mapping
from typing import Any

from outrider.errors import OutriderError
from outrider.sampling.schemas.closing import closed
from outrider.sampling.schemas.compiling import ignored_in, problem_with
from outrider.sampling.schemas.keywords import with_known_keywords, with_listed_sets
from outrider.sampling.schemas.parts import Schema, list_at, mapping_at, resolved, subschemas
from outrider.sampling.schemas.relaxing import IGNORED, relaxed

log = logging.getLogger("outrider")

__all__ = ["MOST_OPTIONAL", "Schema", "for_llguidance", "resolved"]

MOST_OPTIONAL = 2000  # properties of one object: compiling takes time by the square of their number

# With one way to space it, all text between two values is forced, and no answer loops on blanks.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Otherwise a model that means `\u00e9` is pushed into the escape of a control character.
_ESCAPES = {"json_allow_general_unicode_escapes": True}


def for_llguidance(schema: Mapping[str, Any], strict: bool, tool: str | None = None) -> Schema:
    """`tool` names the tool whose parameters these are.

    A tool's schema is seldom the user's own work, so unless it is strict even its mistakes are
    passed over. Those in a `response_format` are refused.
    """
    subject = f"tools: the schema of {tool}" if tool else "response_format"
    forgiving = bool(tool) and not strict
    try:
        _check_size(dict(schema))
        known = with_known_keywords(closed(dict(schema), forgiving))
        known["x-guidance"] = _SPACING | _ESCAPES | {"lenient": not strict}
        held = known if strict else relaxed(known, subject, forgiving)
        with_sets = with_listed_sets(held)
        problem = problem_with(with_sets)
        if problem and strict:
            raise OutriderError(problem)
        final = held if problem else with_sets
        if ignored := ignored_in(final):
            log.warning(IGNORED, subject, ignored)
        return final
    except OutriderError as error:
        raise OutriderError(f"{subject} is not supported: {error}.") from error
    except RecursionError as error:
        raise OutriderError(f"{subject} is nested too deeply.") from error


def _check_size(schema: Schema) -> None:
    for _, part in subschemas(schema):
        if isinstance(part, dict):
            required = set(map(str, list_at(part, "required")))
            if (count := len(mapping_at(part, "properties").keys() - required)) > MOST_OPTIONAL:
                raise OutriderError(
                    f"an object has {count:,} optional properties, and the most is "
                    f"{MOST_OPTIONAL:,}. Group them in nested objects"
                )
