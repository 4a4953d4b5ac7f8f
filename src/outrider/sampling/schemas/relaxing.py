"""Leaving out of a schema only the keywords that llguidance cannot compile.

llguidance passes over a keyword that it lacks. But it fails, without saying where, on one whose
value is beyond it, such as a pattern with look-ahead or a maximum of 1e30. So the keywords are put
back into an empty schema in groups, and a group that fails is halved.
"""

import json
import logging
from collections.abc import Collection
from typing import Any

from outrider.errors import OutriderError
from outrider.sampling.schemas.compiling import allows_nothing, problem_with
from outrider.sampling.schemas.parts import (
    DEFINITIONS,
    HOLDERS,
    Path,
    Schema,
    subschemas,
    with_parts,
)

log = logging.getLogger("outrider")

IGNORED = "%s has a part that cannot be enforced, and is ignored: %s."

# These give a value its shape. They are put back first, and the limits on a value after them.
_SHAPE = HOLDERS - {"patternProperties"} | {"type", "required", "enum", "const", "$ref"}
_ALWAYS_KEPT = (*DEFINITIONS, "x-guidance")
# If a keyword is left out, so is the one for "all the rest", which would now cover too much.
_THE_REST = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}
_MOST_COMPILED = 8_000_000  # characters, over all trials


def relaxed(schema: Schema, subject: str, forgiving: bool) -> Schema:
    """Unless `forgiving`, a schema that has a broken shape or allows no value is refused."""
    if not (problem := problem_with(schema)):
        return schema
    keywords = _keywords(schema)
    left_out = {path for path, part in keywords.items() if _fails_alone(path, part)}
    others = [path for path in keywords if path not in left_out]
    waiting = [sorted(others, key=lambda path: path[-1] not in _SHAPE)]
    untried = set(waiting[0])
    for _ in range(max(1, _MOST_COMPILED // len(json.dumps(schema)))):
        untried -= set(group := waiting.pop())
        if problem_with(_without(schema, left_out | untried)):
            if len(group) > 1:
                untried |= set(group)
                waiting += [group[len(group) // 2 :], group[: len(group) // 2]]
            else:
                left_out |= set(group)
        if not waiting:
            break
    is_mistaken = allows_nothing(schema) or any(
        path[-1] in _SHAPE or keywords[path] is None for path in left_out
    )
    if waiting or (is_mistaken and not forgiving):
        raise OutriderError(problem)
    places = ["/".join(map(str, path))[-80:] for path in keywords if path in left_out]
    named = ", ".join(places[:5]) + f" and {len(places) - 5:,} more" * (len(places) > 5)
    log.warning(IGNORED, subject, named)
    return dict(_without(schema, left_out))


def _keywords(schema: Schema) -> dict[Path, Schema | None]:
    """Map each keyword's path to the part that has it. A part that is no schema maps to None."""
    found: dict[Path, Schema | None] = {}
    for path, part in subschemas(schema):
        if isinstance(part, dict):
            found |= {(*path, key): part for key in part if key not in _ALWAYS_KEPT}
        elif not isinstance(part, bool):
            found[path] = None
    return found


def _fails_alone(path: Path, part: Schema | None) -> bool:
    """A quick test, which saves the search where the same mistake is made many times."""
    if part is None:
        return True
    if (key := str(path[-1])) in HOLDERS or key == "$ref":
        return False
    alone = {key: part[key], "x-guidance": {"lenient": True}}
    return bool(problem_with(alone) and problem_with({"type": part.get("type")} | alone))


def _without(schema: Any, left_out: Collection[Path], path: Path = ()) -> Any:
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) else True
    absent = {key for key in schema if (*path, key) in left_out}
    absent |= {_THE_REST[key] for key in absent & _THE_REST.keys()}
    kept = {key: value for key, value in schema.items() if key not in absent}
    return with_parts(kept, lambda steps, part: _without(part, left_out, path + steps))
