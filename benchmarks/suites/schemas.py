"""Twenty varied JSON schemas. All bound their answers, so that even a model with random weights ends them."""

from typing import Any

Schema = dict[str, Any]


def _text(most: int = 12, **rest: Any) -> Schema:
    return {"type": "string", "maxLength": most, **rest}


def _integer(low: int = 0, high: int = 120) -> Schema:
    return {"type": "integer", "minimum": low, "maximum": high}


def _list(items: Schema, least: int = 1, most: int = 3) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def _object(optional: tuple[str, ...] = (), **properties: Schema) -> Schema:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


_BOOLEAN = {"type": "boolean"}
_PLACE = {"$ref": "#/$defs/place"}
_PLACES = {"$defs": {"place": _object(city=_text(), code={"type": "string", "pattern": "^[0-9]{5}$"})}}

SCHEMAS: dict[str, Schema] = {
    "person": _object(name=_text(), age=_integer(), member=_BOOLEAN),
    "sentiment": {"enum": ["positive", "negative", "neutral"]},
    "mixed enum": _object(value={"enum": [1, 2.5, "three", None, True, [4], {"five": 5}]}),
    "nested": _object(order=_object(customer=_object(name=_text(), address=_object(street=_text())), paid=_BOOLEAN)),
    "list of objects": _list(_object(item=_text(8), count=_integer(1, 9))),
    "matrix": _list(_list(_integer(-9, 9), 2, 2), 2, 3),
    "tuple": {"type": "array", "prefixItems": [_text(6), _integer(), _BOOLEAN], "items": False, "minItems": 3},
    "reference": _object(home=_PLACE, work=_PLACE) | _PLACES,
    "list of references": _list(_PLACE, 1, 2) | _PLACES,
    "chained references": _object(trip={"$ref": "#/$defs/trip"})
    | {"$defs": _PLACES["$defs"] | {"trip": _object(day=_integer(1, 31), to={"anyOf": [_PLACE, {"type": "null"}]})}},
    "non-ASCII keys": _object(名前=_text(6), größe=_integer(), город=_text(6)),
    "non-ASCII enum": _list({"enum": ["晴れ", "θυμός", "naïve", "🦙", "שלום"]}),
    "non-ASCII pattern": _object(word={"type": "string", "pattern": "^[ぁ-ん]{2,5}$"}),
    "escapes": _object(text={"enum": ['a "quote"', "back\\slash", "two\nlines"]}, note=_text(8, minLength=3)),
    "optional": _object(("nickname", "height"), name=_text(), nickname=_text(6), height=_integer(100, 220)),
    "nullable": _object(reason={"type": ["string", "null"], "maxLength": 10}, step=_integer(0, 99) | {"multipleOf": 5}),
    "union": {"anyOf": [_object(error=_text()), _object(result=_list(_integer()))]},
    "tagged union": {
        "oneOf": [_object(kind={"const": "cat"}, lives=_integer(1, 9)), _object(kind={"const": "dog"}, good=_BOOLEAN)]
    },
    "intersection": {"allOf": [_integer(10, 500), _integer(200, 900)]},
    "formats": _object(id={"type": "string", "format": "uuid"}, host={"type": "string", "format": "ipv4"}),
}
