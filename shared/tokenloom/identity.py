"""Spells out the records that go into weight-cache keys and fingerprints, in words that no rename changes.

A changed key orphans users' caches, and a changed fingerprint stops streams from moving between two releases. So each
such record states its spelling beside its definition. In it, only the names within braces are Python's.
"""

import dataclasses
import hashlib
import string
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

Record = TypeVar("Record", bound=type)


@dataclasses.dataclass(frozen=True)
class _Spelling:
    template: str
    fields: Collection[str]
    optional: Mapping[str, dataclasses.Field[Any]]  # by label


_SPELLINGS: dict[type, _Spelling] = {}


def spelled(
    template: str, optional: Mapping[str, str] | None = None, omitted: Collection[str] = ()
) -> Callable[[Record], Record]:
    """Decorates a dataclass. Each of its fields must be in one of the three, so that none is forgotten.

    `optional` maps labels to fields that are spelled only if they differ from their defaults. A new field goes there,
    which keeps the spelling of all that does not use it. `omitted` fields change no result.
    """

    def register(record: Record) -> Record:
        fields = {field.name: field for field in dataclasses.fields(record)}
        named = [name for _, name, _, _ in string.Formatter().parse(template) if name]
        if differing := fields.keys() ^ {*named, *(optional or {}).values(), *omitted}:
            raise TypeError(f"{record.__name__}'s fields and spelling differ in {', '.join(sorted(differing))}")
        _SPELLINGS[record] = _Spelling(template, named, {key: fields[name] for key, name in (optional or {}).items()})
        return record

    return register


def spell(value: object) -> str:
    """Built-in values are spelled as Python prints them."""
    if dataclasses.is_dataclass(value):
        return _spell_record(value)
    if type(value) is list:
        return f"[{', '.join(map(spell, value))}]"
    if type(value) is tuple:
        return f"({', '.join(map(spell, value))}{',' if len(value) == 1 else ''})"
    if type(value) is dict:
        return "{" + ", ".join(f"{spell(key)}: {spell(each)}" for key, each in value.items()) + "}"
    return repr(value)


def digest(value: object) -> str:
    return hashlib.sha256(spell(value).encode()).hexdigest()[:32]


def _spell_record(record: object) -> str:
    if (spelling := _SPELLINGS.get(type(record))) is None:
        raise TypeError(f"{type(record).__name__} goes into a key or a fingerprint, so it needs @spelled")
    text = spelling.template.format_map({name: spell(getattr(record, name)) for name in spelling.fields})
    for label, field in spelling.optional.items():
        if (value := getattr(record, field.name)) != field.default:
            text += f" {label}={spell(value)}"
    return text
