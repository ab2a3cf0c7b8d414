"""Runs another project's Python tool from an environment of its own, which borrows this one's torch."""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness.files import CACHE

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "HF_DATASETS_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}


def run_tool(requirement: str, module: str, *arguments: str, folder: Path) -> None:
    """Installs it on first use. It runs in `folder`, and its output goes to standard error."""
    home = CACHE / f"{module}-{requirement.partition('==')[2]}"
    python, installed = home / "bin/python", home / "installed"
    if not installed.exists():
        venv.create(home, with_pip=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    (packages / "shared.pth").write_text(sysconfig.get_path("purelib") + "\n")
    if not installed.exists():
        torch = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([python, "-m", "pip", "install", "--quiet", requirement, torch], check=True)
        installed.touch()
    environment = os.environ | _QUIET | {"HF_DATASETS_CACHE": str(folder / "datasets")}
    subprocess.run([python, "-m", module, *arguments], cwd=folder, env=environment, stdout=sys.stderr, check=True)
