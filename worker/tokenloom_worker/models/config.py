"""Typed access to config.json, so that a bad value is reported by its key."""

import reprlib
from collections.abc import Mapping
from typing import Any

from tokenloom.errors import StartupError
from tokenloom_worker.ops.interface import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python": "gelu",
    "relu": "relu",
}
MOST = 1 << 24  # float32 tells no more positions apart, and other sizes are far below it
_LARGEST = 3e38  # float32 holds it


class Config:
    """A null counts as absent. A key without a default is required."""

    def __init__(self, values: Mapping[str, Any], file: str = "config.json") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = {key for key, value in values.items() if value is None}
        self._file = file

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def aliased(self, **older: str) -> "Config":
        """Each key falls back on the value of its older spelling."""
        return Config({key: self.values.get(old) for key, old in older.items()} | self.values, self._file)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config({**defaults, **dict.fromkeys(self.nulls), **self.values}, self._file)

    def without(self, *keys: str) -> "Config":
        return Config(dict.fromkeys(self.nulls) | self.values | dict.fromkeys(keys), self._file)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 1:
            raise self.error(key, "a positive whole number")
        if value > MOST:
            raise self.error(key, f"at most {MOST}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= _LARGEST:
            raise self.error(key, "a number from 0 up")
        return float(value)

    def numbers(self, key: str, length: int) -> list[float]:
        values = self.values.get(key)
        if not isinstance(values, list) or len(values) != length:
            raise self.error(key, f"a list of {length} numbers")
        return [Config({key: value}, self._file).number(key) for value in values]

    def indices(self, key: str) -> list[int]:
        values = self.values.get(key, [])
        if not isinstance(values, list) or not all(type(value) is int for value in values):
            raise self.error(key, "a list of whole numbers")
        return values

    def token(self, key: str, default: int) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not 0 <= value < MOST:
            raise self.error(key, "a token id")
        return value

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "true or false")
        return value

    def section(self, key: str) -> dict[str, Any]:
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "an object")
        return value

    def within(self, key: str, defaults: Mapping[str, Any] | None = None) -> "Config":
        return Config({**(defaults or {}), **self.section(key)}, f"{key} of {self._file}")

    def activation(self, key: str, default: str) -> Activation:
        name = str(self.values.get(key, default))
        if name not in _ACTIVATIONS:
            raise self.error(key, f"one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def error(self, key: str, expected: str) -> StartupError:
        found = repr(self.values[key]) if key in self.values else "missing"
        return StartupError(f"{key} in {self._file} is {found}; it must be {expected}")

    def unread(self, values: Mapping[str, Any]) -> StartupError:
        """For keys that would change the answers, and that nothing here follows."""
        listed = ", ".join(f"{key} to {reprlib.repr(value)}" for key, value in values.items())
        return StartupError(
            f"{self._file} sets {listed}, which tokenloom does not implement for this model, so its answers would be "
            "wrong; if the model was trained without that, remove it from the file"
        )
