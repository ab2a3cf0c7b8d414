"""Finds the programs that `scripts/fleet-tools` installs."""

import os
import shutil
from pathlib import Path

_FOLDER = Path(__file__).parents[2] / "build/tools"


def find_tool(name: str) -> str:
    search = os.pathsep.join([str(_FOLDER / "sbin"), str(_FOLDER / "bin"), os.environ.get("PATH", "")])
    if path := shutil.which(name, path=search):
        return path
    raise FileNotFoundError(f"{name} is missing; run scripts/fleet-tools, or put it on PATH")
