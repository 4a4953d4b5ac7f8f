"""Holding each object to the properties that its schema lists, unless that allows others.

JSON Schema allows any further key by default, and a model that may invent keys does. One object may
have to meet several schemas, through `allOf`, `$ref` or a union. Each of these is closed to the
keys that any of them names, or they would forbid one another's.
"""

import logging
from collections.abc import Iterable
from typing import Any

from outrider.errors import OutriderError
from outrider.sampling.schemas.parts import (
    DEFINITIONS,
    Path,
    Schema,
    list_at,
    mapping_at,
    resolved,
    with_parts,
)

log = logging.getLogger("outrider")

_FURTHER_KEYS = ("additionalProperties", "unevaluatedProperties", "propertyNames")
_DEPENDENT = ("dependentRequired", "dependentSchemas", "dependencies")
_ABOUT_CONTENTS = {"properties", "patternProperties", "required", "minProperties", "enum", "const"}
_ABOUT_CONTENTS |= {"items", "prefixItems", *_FURTHER_KEYS, *_DEPENDENT}
_NOT_COPIED = (*DEFINITIONS, "$id", "id", "$anchor", "$schema")
_MOST_STEPS = 1_000_000  # references can multiply one another


def closed(root: Schema, forgiving: bool) -> Schema:
    """Afterwards each reference by path leads to a definition, so any part can stand alone.

    With `forgiving`, a reference that leads only back to itself is ignored, and not refused.
    """
    closer = _Closer(root, forgiving)
    schema: Schema = closer.close(root, [])
    if closer.copies:
        schema["$defs"] = mapping_at(schema, "$defs") | closer.copies
    return schema


class _Closer:
    def __init__(self, root: Schema, forgiving: bool) -> None:
        self._root, self._forgiving, self._steps = root, forgiving, 0
        self.copies: dict[str, Any] = {}  # of what references lead to, by their new names
        self._names: dict[tuple[str, frozenset[int]], str] = {}

    def close(self, schema: Any, beside: list[Schema]) -> Any:
        """`beside` has the schemas from further out that the same value may have to meet."""
        if not isinstance(schema, dict):
            return schema
        others = [*beside, *(each for each in self._applying([schema]) if each is not schema)]

        def around(key: object) -> list[Schema]:
            """Return what applies beside the schemas of this keyword."""
            own = [schema] if schema.keys() & _ABOUT_CONTENTS else []
            return [*beside, *own, *self._applying(self._joined(schema, without=key))]

        def close_part(path: Path, part: Any) -> Any:
            key = path[0]
            if key in DEFINITIONS:
                return self.close(part, [])
            if key in ("allOf", "anyOf", "oneOf"):  # a union's branches do not apply together
                rest = [each for each in schema[key] if each is not part] if key == "allOf" else []
                return self.close(part, [*around(key), *self._applying(rest)])
            return self.close(part, self._applying(_at_same_place(path, others)))

        result = with_parts(schema, close_part)
        target = resolved(schema, self._root)
        if self._leads_back(schema):
            del result["$ref"]
        elif isinstance(target, dict | bool) and target is not schema:
            result["$ref"] = self._reference(schema["$ref"], target, around("$ref"))
        if mapping_at(schema, "properties") and "additionalProperties" not in schema:
            _forbid_other_keys(result, [schema, *others])
        return result

    def _reference(self, reference: str, target: Any, beside: list[Schema]) -> str:
        """A definition is closed as if it stood alone. For any other use, a copy is made."""
        steps = reference.split("/")
        if not beside and len(steps) == 3 and steps[1] in DEFINITIONS:
            return reference
        key = reference, frozenset(map(id, beside))
        if key not in self._names:
            name = self._names[key] = f"outrider-{len(self._names)}"
            copy = self.close(target, beside)
            if isinstance(copy, dict):
                copy = {word: value for word, value in copy.items() if word not in _NOT_COPIED}
            self.copies[name] = copy
        return f"#/$defs/{self._names[key]}"

    def _applying(self, schemas: Iterable[Any]) -> list[Schema]:
        """Return these and all that they join or refer to, if they speak of a value's contents."""
        found: dict[int, Schema] = {}
        waiting = list(schemas)
        for schema in waiting:  # which grows meanwhile
            self._steps += 1
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                waiting += self._joined(schema)
        if self._steps > _MOST_STEPS:
            raise OutriderError("it joins too many schemas by allOf, anyOf and $ref")
        return [schema for schema in found.values() if schema.keys() & _ABOUT_CONTENTS]

    def _joined(self, schema: Schema, without: object = None) -> list[Any]:
        """Return the schemas that this one applies to its own value, but for one keyword's."""
        joined = []
        for key, value in schema.items():
            if key == without:
                continue
            if key == "$ref":
                joined.append(resolved(schema, self._root))
            elif key in ("allOf", "anyOf", "oneOf"):
                joined += list_at(schema, key)
            elif key in ("if", "then", "else"):
                joined.append(value)
            elif key in _DEPENDENT:
                joined += mapping_at(schema, key).values()
        return joined

    def _leads_back(self, schema: Any) -> bool:
        followed: list[Any] = []
        while isinstance(schema, dict) and str(schema.get("$ref")).partition("/")[0] == "#":
            if (reference := schema["$ref"]) in followed:
                problem = f"$ref {reference[:80]!r} leads only back to itself"
                if not self._forgiving:
                    raise OutriderError(f"its {problem}, so it describes no value")
                log.warning("A tool's %s. It cannot be enforced, and is ignored.", problem)
                return True
            followed.append(reference)
            schema = resolved(schema, self._root)
        return False


def _at_same_place(path: Path, schemas: list[Schema]) -> list[Any]:
    """Return the parts of these schemas that may describe the member or the item at this path."""
    found: list[Any] = []
    for schema in schemas:
        if path[0] in ("items", "prefixItems", "additionalItems"):
            found.append(schema.get("items"))
            found += [*list_at(schema, "items"), *list_at(schema, "prefixItems")]
            continue
        listed, further = mapping_at(schema, "properties"), schema.get("additionalProperties")
        is_named = path[0] == "properties"
        found += [listed.get(str(path[1]), further)] if is_named else [*listed.values(), further]
        found += mapping_at(schema, "patternProperties").values()
    return found


def _forbid_other_keys(schema: Schema, applying: list[Schema]) -> None:
    """Leave it open if one of the `applying` schemas allows keys that none names, or needs some."""
    names = dict.fromkeys(name for each in applying for name in _names_in(each))
    for each in applying:
        least = each.get("minProperties")
        if (
            any(each.get(key, False) is not False for key in _FURTHER_KEYS)
            or each.keys() & {"enum", "const"}
            or (isinstance(least, int) and least > len(names))
        ):
            return
    listed = schema["properties"]
    schema["properties"] = listed | {name: True for name in names if name not in listed}
    if patterns := {p: True for each in applying for p in mapping_at(each, "patternProperties")}:
        patterns |= mapping_at(schema, "patternProperties")
        # llguidance connects the two keywords only if no allOf or the like stands between them.
        schema.pop("patternProperties", None)
        schema["patternProperties"] = patterns
    schema["additionalProperties"] = False


def _names_in(schema: Schema) -> list[str]:
    names = [*mapping_at(schema, "properties"), *list_at(schema, "required")]
    for key in _DEPENDENT:
        dependents = mapping_at(schema, key)
        names += [name for first in dependents for name in list_at(dependents, first)]
    return [name for name in names if isinstance(name, str)]
