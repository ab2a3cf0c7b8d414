"""Counts the fields of a large protobuf message before it is parsed.

An empty submessage is 2 bytes on the wire and about 100 in memory, and the parser has no limit but on depth.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

_MAX_FIELDS = 1 << 17  # a request at every other limit has about a third of that
_SMALL = 1 << 20  # bytes
_VARINT, _SIZED = 0, 2  # wire types
_WIDTHS = {1: 8, 5: 4}

M = TypeVar("M", bound=Message)


def bounded_parser(kind: type[M]) -> Callable[[bytes], M]:
    def parse(data: bytes) -> M:
        if len(data) > _SMALL and any(islice(_fields(data, 0, len(data), kind.DESCRIPTOR), _MAX_FIELDS, None)):
            raise DecodeError(f"it has more than {_MAX_FIELDS} fields and list entries")
        return kind.FromString(data)

    return parse


def _fields(data: bytes, at: int, end: int, descriptor: Any) -> Iterator[bool]:
    """One for each, and for each in its submessages. A packed list is one. Damage is left for the parser to find."""
    while at < end:
        yield True
        tag, at = _varint(data, at)
        if tag & 7 == _SIZED:
            size, start = _varint(data, at)
            at, field = min(start + size, end), descriptor.fields_by_number.get(tag >> 3)
            if field and field.message_type:
                yield from _fields(data, start, at, field.message_type)
        else:
            at = _varint(data, at)[1] if tag & 7 == _VARINT else at + _WIDTHS.get(tag & 7, 0)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value and its end."""
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    return value, at + 10
