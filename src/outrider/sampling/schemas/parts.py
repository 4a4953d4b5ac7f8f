"""Finding the schemas inside a JSON schema."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
Path = tuple[str | int, ...]  # the keys and indices that lead from the root to a part

DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", *DEFINITIONS)
_IN_A_LIST = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_ALONE = ("items", "additionalItems", "additionalProperties")
HOLDERS = frozenset((*_BY_NAME, *_IN_A_LIST, *_ALONE))  # the keywords whose schemas are enforced


def resolved(schema: Any, root: Mapping[str, Any]) -> Any:
    """Follow a reference within the schema, as pydantic writes for an Enum. None if broken."""
    match schema:
        case {"$ref": str(reference)} if reference == "#" or reference.startswith("#/"):
            found: Any = root
            for step in unquote(reference).split("/")[1:]:
                if isinstance(found, list):
                    found = {str(index): each for index, each in enumerate(found)}
                key = step.replace("~1", "/").replace("~0", "~")
                found = found.get(key) if isinstance(found, Mapping) else None
            return found
    return schema


def with_parts(schema: Schema, change: Callable[[Path, Any], Any]) -> Schema:
    """Return a copy in which each schema directly inside it is changed, given the path to it."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: change((key, name), part) for name, part in value.items()}
        elif key in _IN_A_LIST and isinstance(value, list):
            copy[key] = [change((key, index), part) for index, part in enumerate(value)]
        elif key in _ALONE:
            copy[key] = change((key,), value)
    return copy


def rewritten(schema: Schema, rewrite: Callable[[Schema], None]) -> Schema:
    """Return a copy in which `rewrite` has changed every part in place, the innermost first."""
    copy = with_parts(
        schema, lambda _, part: rewritten(part, rewrite) if isinstance(part, dict) else part
    )
    rewrite(copy)
    return copy


def subschemas(schema: Any) -> Iterator[tuple[Path, Any]]:
    """Yield a schema and all inside it, the outermost first."""
    found: list[tuple[Path, Any]] = [((), schema)]
    for path, part in found:  # which grows meanwhile
        yield path, part
        if isinstance(part, dict):
            with_parts(part, lambda steps, inner: found.append((path + steps, inner)))  # noqa: B023


def mapping_at(schema: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return a keyword's value, or nothing if it is absent or malformed."""
    return value if isinstance(value := schema.get(key), dict) else {}


def list_at(schema: Mapping[str, Any], key: str) -> list[Any]:
    """As `mapping_at`, for a keyword whose value is a list."""
    return value if isinstance(value := schema.get(key), list) else []
