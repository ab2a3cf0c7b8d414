"""Where benchmarks find a model's files, and keep what they download and build."""

import math
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tokenloom_worker.calibration.output import TOKENIZER_FILES
from tokenloom_worker.weights.files import find_weight_files
from tokenloom_worker.weights.source import open_source

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tokenloom/peers"


def run(*command: object, **variables: str) -> str:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, env=os.environ | variables)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
    return result.stdout


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """Has `make` write the file or folder, unless an earlier run finished it."""
    if not path.exists():
        print(f"making {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(unfinished := path.with_name(f"{path.name}.partial"))
        unfinished.rename(path)
    return path


def pip_download(cache: Path, *arguments: str) -> None:
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", cache, *arguments)


def model_folder(model: str) -> Path:
    """With every file that a peer reads."""
    source = open_source(model)
    if (config := source.find("config.json")) is None:
        raise SystemExit(f"{model} has no config.json")
    find_weight_files(source, None)
    for file in TOKENIZER_FILES:
        source.find(file)
    return config.parent


def count_weights(folder: Path) -> int:
    files = find_weight_files(open_source(str(folder)), None)
    return sum(math.prod(info.shape) for file in files for info in file.infos().values())
