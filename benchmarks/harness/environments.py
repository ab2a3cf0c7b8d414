"""Python environments for other projects' tools, whose requirements would change ours."""

import os
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Sequence
from importlib.metadata import distribution, version
from pathlib import Path

from benchmarks.harness.files import CACHE, run

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "HF_DATASETS_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}


def environment(home: Path, pins: Sequence[str], install: Callable[[Path], object]) -> Path:
    """Returns the folder of its programs. `install` is given that, unless it has finished for these pins before."""
    programs, record = home / "bin", home / "pins.txt"
    if not record.exists() or record.read_text().splitlines() != list(pins):
        print(f"installing {', '.join(pins)}", file=sys.stderr)
        venv.create(home, with_pip=True)
        install(programs)
        record.write_text("\n".join(pins))
    return programs


def our_torch() -> str:
    """As a requirement."""
    return f"torch=={version('torch').partition('+')[0]}"


def borrowing_environment(home: Path, requirements: Sequence[str]) -> Path:
    """It has this environment's packages too, unless the requirements need other versions."""

    def install(programs: Path) -> None:
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(programs.parent)}))
        (packages / "shared.pth").write_text(ours + "\n")
        run(programs / "pip", "install", "--no-compile", *requirements, our_torch())

    ours = str(distribution("torch").locate_file(""))
    return environment(home, [*requirements, ours], install)


def run_tool(requirement: str, module: str, *arguments: str, folder: Path) -> None:
    """It runs in `folder`, and its output goes to standard error."""
    python = borrowing_environment(CACHE / f"{module}-{requirement.partition('==')[2]}", [requirement]) / "python"
    variables = os.environ | _QUIET | {"HF_DATASETS_CACHE": str(folder / "datasets")}
    subprocess.run([python, "-m", module, *arguments], cwd=folder, env=variables, stdout=sys.stderr, check=True)
