"""Typed access to a GGUF file's metadata, so that a bad value is reported by its key."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tokenloom.errors import StartupError

T = TypeVar("T")

_KINDS = {int: "whole numbers", float: "numbers", str: "texts", bool: "flags"}


@dataclass(frozen=True)
class Metadata:
    """A key without a default is required."""

    file: str
    values: Mapping[str, Any]
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def under(self, prefix: str) -> "Metadata":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(self.prefix + key, default)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        if type(value := self.get(key, default)) is not int or value < least:
            raise self.error(key, f"a whole number from {least} up")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 <= value < math.inf:
            raise self.error(key, "a number from 0 up")
        return float(value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.error(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str):
            raise self.error(key, "a text")
        return value

    def items(self, key: str, kind: type[T], length: int | None = None, default: list[T] | None = None) -> list[T]:
        """Any beyond `length` are left out."""
        values, allowed = self.get(key, default), {int, float} if kind is float else {kind}
        if not isinstance(values, list) or len(values) < (length or 0) or not set(map(type, values)) <= allowed:
            raise self.error(key, f"a list of {f'{length} ' if length else ''}{_KINDS[kind]}")
        return values[:length]

    def error(self, key: str, expected: str) -> StartupError:
        found = reprlib.repr(self.get(key)) if key in self else "missing"
        return StartupError(f"{self.prefix}{key} in {self.file} is {found}; it must be {expected}")
