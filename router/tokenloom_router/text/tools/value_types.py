"""Which types a tool's schema allows for an argument, for the forms of call that do not quote strings."""

from typing import Any
from urllib.parse import unquote

_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_ALL = frozenset((*_NAMES.values(), "null"))


def type_of(value: object) -> str:
    return _NAMES.get(type(value), "null")


def types_of(key: str, parameters: dict[str, Any]) -> frozenset[str]:
    """An integer counts as a number. The schema is unchecked, and what cannot be understood allows any type."""
    objects = branches(parameters, parameters)
    listed = [each["properties"] for each in objects if isinstance(each.get("properties"), dict)]
    schemas = [each[key] for each in listed if key in each] or [each.get("additionalProperties") for each in objects]
    found = [_own_types(node) for schema in schemas for node in branches(schema, parameters)]
    return frozenset().union(*found) or _ALL


def branches(schema: object, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema and all that it refers to or combines."""
    found: dict[int, dict[str, Any]] = {}
    pending = [schema]
    while pending:
        if isinstance(node := pending.pop(), dict) and id(node) not in found:
            found[id(node)] = node
            pending.append(_target(node.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += node[keyword] if isinstance(node.get(keyword), list) else []
    return list(found.values())


def _target(reference: object, root: dict[str, Any]) -> object:
    if not isinstance(reference, str):
        return None
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _own_types(node: dict[str, Any]) -> set[str]:
    if isinstance(values := [node["const"]] if "const" in node else node.get("enum"), list):
        return set(map(type_of, values))
    given = node.get("type", [])
    names = given if isinstance(given, list) else [given]
    return {"number" if name == "integer" else str(name) for name in names} & _ALL
