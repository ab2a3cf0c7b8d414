"""Settings that a config gives to some modules only."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tokenloom.errors import StartupError
from tokenloom_worker.weights.formats.storage import Module, Settings

T = TypeVar("T")


@dataclass(frozen=True)
class Dynamic(Generic[T]):
    """GPTQModel's `dynamic`, for GPTQ and AWQ. A pattern with -: in front leaves modules in floats, and comes first."""

    rules: tuple[tuple[re.Pattern[str], T | None], ...] = ()

    @staticmethod
    def read(settings: Settings, interpret: Callable[[Settings], T]) -> "Dynamic[T]":
        dynamic = settings.section("dynamic")
        rules: list[tuple[re.Pattern[str], T | None]] = []
        for key in sorted(dynamic.values, key=lambda key: not key.startswith("-:")):
            pattern = compile_pattern(settings, "dynamic", key[2:] if key.startswith(("+:", "-:")) else key)
            rules.append(
                (pattern, None if key.startswith("-:") else interpret(overridden(settings, dynamic.section(key))))
            )
        return Dynamic(tuple(rules))

    def find(self, module: Module, usual: T) -> T | None:
        names = module.spellings
        return next((own for pattern, own in self.rules if any(map(pattern.match, names))), usual)


def overridden(settings: Settings, own: Settings) -> Settings:
    given = {key: value for key, value in own.values.items() if value is not None}
    return Settings({**settings.values, **given}, own.place)


def compile_pattern(settings: Settings, key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise StartupError(f"{key} in {settings.place} has {pattern!r}, which is no valid pattern ({error})") from None
