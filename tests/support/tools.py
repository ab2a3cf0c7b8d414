"""Programs and packages from outside the project. CI must have them; elsewhere a test skips without them."""

import importlib
import os
from pathlib import Path

import pytest

from benchmarks.fleet.tools import find_tool


def _lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def tool(name):
    try:
        return find_tool(name)
    except FileNotFoundError as error:
        return _lacking(str(error))


def client_tool(path):
    """A path under build/clients."""
    found = Path(__file__).parents[2] / "build/clients" / path
    return found if found.exists() else _lacking(f"{found} is missing; run scripts/client-tools")


def package(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return _lacking(f"{name} is missing; run scripts/setup dev")
