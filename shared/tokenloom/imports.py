"""Keeps down what a process spends on finding and importing code."""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterator
from importlib import metadata


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    """They make many objects and no garbage. The collector would walk those again and again, and once more at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def installed_entry_points(group: str, name: str) -> metadata.EntryPoints:
    """As `importlib.metadata.entry_points`, which reads every package's files again at each call."""
    return _entry_points_on(tuple(sys.path), group).select(name=name)


@functools.cache
def _entry_points_on(path: tuple[str, ...], group: str) -> metadata.EntryPoints:
    return metadata.entry_points(group=group)
