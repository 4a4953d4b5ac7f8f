"""The fields of a JSON schema's object, which can become columns."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from outrider.errors import OutriderError
from outrider.sampling.options import Sampling, without_further_keys
from outrider.sampling.schemas import resolved

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}


def fields_of(format: Mapping[str, Any] | None) -> dict[str, set[type]]:
    """Return each field with the simple types that the schema allows it."""
    root = format["json_schema"]["schema"] if format and format["type"] == "json_schema" else {}
    fields: dict[str, set[type]] = {}
    for schema in _branches(root, root):
        if isinstance(properties := schema.get("properties"), dict):
            for name, field in properties.items():
                fields.setdefault(name, set()).update(*map(_types, _branches(field, root)))
    if not fields:
        raise OutriderError(
            '--fields needs a --response-format that is the schema of an object, with "properties".'
        )
    return fields


def with_only_fields(sampling: Sampling) -> Sampling:
    """A key that the schema does not list would have no column, and may use up the tokens."""
    format = dict(sampling.format or {})
    described = format["json_schema"]
    format["json_schema"] = described | {"schema": without_further_keys(described["schema"])}
    return dataclasses.replace(sampling, response_format=format)


def fields_in(text: str) -> dict[str, Any] | None:
    """Return None if an answer is no whole object, as when it was cut off."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _branches(schema: Any, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield a schema, and all that it refers to or is a choice between."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(schema := waiting.pop(0), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting.append(resolved(schema, root))
            for key in ("allOf", "anyOf", "oneOf"):
                waiting += schema[key] if isinstance(schema.get(key), list) else []


def _types(schema: Mapping[str, Any]) -> set[type]:
    named = schema.get("type")
    names = named if isinstance(named, list) else [named]
    choices = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    return {kind for name, kind in _TYPES.items() if name in names} | set(map(type, choices))
