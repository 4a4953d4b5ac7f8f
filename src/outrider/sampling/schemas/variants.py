"""Listing the alternatives that a schema allows, for tool calls that are not written as JSON."""

import logging
from typing import Any

from outrider.sampling.schemas.parts import Schema, list_at, mapping_at, resolved

log = logging.getLogger("outrider")

ANY = "any"  # in place of a type, where a schema names none

_JOINING = ("$ref", "allOf", "anyOf", "oneOf")
_TYPE_NAMES = {str: "string", bool: "boolean", type(None): "null", dict: "object", list: "array"}
_MOST = 4096  # variants of one part; unions multiply one another
_DEEPEST = 64


class Variants:
    """A variant is a schema with no reference, `allOf` or union, except further inside."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._by_reference: dict[str, list[Schema]] = {}

    def of(self, schema: Any, depth: int = 0) -> list[Schema]:
        """Return the variants, one of which a value must meet to meet this part."""
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return [] if schema is False else [{}]
        unions = [self._referred(schema, depth)] if "$ref" in schema else []
        unions += [self.of(part, depth + 1) for part in list_at(schema, "allOf")]
        for branches in filter(None, (list_at(schema, "anyOf"), list_at(schema, "oneOf"))):
            unions.append([each for branch in branches for each in self.of(branch, depth + 1)])
        found = [{key: value for key, value in schema.items() if key not in _JOINING}]
        for union in unions:
            if len(found) * len(union) > _MOST:
                log.warning("A union of over %d schemas cannot be enforced, and is ignored.", _MOST)
            else:
                found = [_both(one, other) for one in found for other in union]
        return [variant for variant in found if types_of(variant)]

    def types(self, schema: Any) -> set[str]:
        return {name for variant in self.of(schema) for name in types_of(variant)}

    def types_of_member(self, key: str) -> set[str]:
        """Return the types that the root allows under this key."""
        variants = self.of(self._root)
        listed = [mapping_at(variant, "properties") for variant in variants]
        parts = [properties[key] for properties in listed if key in properties]
        if not parts:
            parts = [part for v in variants for part in mapping_at(v, "patternProperties").values()]
            parts += [v["additionalProperties"] for v in variants if "additionalProperties" in v]
        return self.types({"anyOf": parts})

    def _referred(self, schema: Schema, depth: int) -> list[Schema]:
        if (reference := str(schema["$ref"])) not in self._by_reference:
            self._by_reference[reference] = [{}]  # stands in if the reference is recursive
            target = resolved(schema, self._root)
            if target is not schema:
                self._by_reference[reference] = self.of(target, depth + 1)
        return self._by_reference[reference]


def listed_values(variant: Schema) -> list[Any] | None:
    """Return the only values that it allows, if it lists them."""
    values = [variant["const"]] if "const" in variant else variant.get("enum")
    if not isinstance(values, list):
        return None
    named = {"number" if name == "integer" else name for name in _named_types(variant)}
    return [value for value in values if _type_of(value) in named] or values


def objects(variant: Schema) -> list[Schema]:
    """If it lists whole objects as its values, return a variant for each."""
    listed = [value for value in listed_values(variant) or () if isinstance(value, dict)]
    return [
        {
            "properties": {key: {"const": member} for key, member in value.items()},
            "required": list(value),
            "additionalProperties": False,
        }
        for value in listed
    ] or [variant]


def types_of(variant: Schema) -> set[str]:
    if (values := listed_values(variant)) is not None:
        return set(map(_type_of, values))
    return _named_types(variant)


def _type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def _named_types(variant: Schema) -> set[str]:
    named = variant.get("type", ANY)
    return set(map(str, named if isinstance(named, list) else [named]))


def _both(one: Schema, other: Schema) -> Schema:
    """Return a variant for the values that meet two."""
    both = one | other
    if "type" in one and "type" in other:
        first, second = _named_types(one), _named_types(other)
        whole = {"integer"} if all(s & {"integer", "number"} for s in (first, second)) else set()
        both["type"] = sorted(first & second or whole)
    if (ours := listed_values(one)) is not None and (theirs := listed_values(other)) is not None:
        both.pop("const", None)
        both["enum"] = [value for value in ours if value in theirs]
    for key in one.keys() & other.keys():
        if key in ("items", "additionalProperties"):
            both[key] = _part_for_both(one[key], other[key])
        elif key[:3] in ("min", "max") and type(one[key]) is type(other[key]) is int:
            both[key] = (max if key.startswith("min") else min)(one[key], other[key])
        elif key == "required":
            both[key] = [*list_at(one, key), *list_at(other, key)]
    if names := [*mapping_at(one, "properties"), *mapping_at(other, "properties")]:
        both["properties"] = {n: _part_for_both(_member(one, n), _member(other, n)) for n in names}
    return both


def _member(variant: Schema, name: str) -> Any:
    further = variant.get("additionalProperties", True)
    has_patterns = "patternProperties" in variant
    return mapping_at(variant, "properties").get(name, True if has_patterns else further)


def _part_for_both(one: Any, other: Any) -> Any:
    if one is True or one is other:
        return other
    return one if other is True else {"allOf": [one, other]}
