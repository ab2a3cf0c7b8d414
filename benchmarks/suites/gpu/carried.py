"""What is carried to a machine without a network, and from one stage to the next: wheels, and Triton's cache."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

from benchmarks.suites.gpu.run import Run

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "build/gpu"  # git ignores it
TRITON_ARCHIVE = "triton-cache.tar.xz"
_WITH_TRANSFORMERS = ("tokenizers", "jinja2", "rich")  # so the machine has them
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36)))
_NEEDED_BY_TRITON = (".json", ".cubin", ".so")  # the other files are its compiler's intermediate forms


def gather_wheels(folder: Path, python: str, machine: str) -> None:
    """Those of the serving libraries, which a machine that is set up for torch and transformers may lack."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [each for each in project["dependencies"] if not each.startswith(_WITH_TRANSFORMERS)]
    for earlier in folder.glob("*.whl"):  # pip refuses two versions of one package
        earlier.unlink()
    target = [f"--python-version={python}", *(f"--platform={name}_{machine}" for name in _PLATFORMS)]
    _pip("download", "--only-binary=:all:", *target, f"--constraint={ROOT}/constraints.txt", f"-d{folder}", *wanted)
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB, are in {folder}")


def use_wheels(folder: Path, site: Path) -> None:
    """Unpacks them into `site`, from where this process and its children import first."""
    if not (wheels := [str(wheel) for wheel in folder.glob("*.whl")]):
        raise FileNotFoundError(f"{folder} holds no wheels; `scripts/gpu wheels` downloads them")
    _pip("install", "--no-index", "--no-deps", "--no-compile", f"--target={site}", *wheels)
    sys.path.insert(0, str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))


def _pip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def unpack_triton_cache(archive: Path) -> None:
    with tarfile.open(archive) as packed:
        packed.extractall(os.environ["TRITON_CACHE_DIR"], filter="data")


def pack_triton_cache(run: Run) -> None:
    """Its entries hold absolute paths, so they are found again only in a folder of the same name."""
    cache, unfinished = Path(os.environ["TRITON_CACHE_DIR"]), run.scratch / TRITON_ARCHIVE
    files = sorted((file for file in cache.glob("*/*") if file.suffix in _NEEDED_BY_TRITON), key=lambda it: it.name)
    with tarfile.open(unfinished, "w:xz", preset=1) as packed:
        for file in files:
            packed.add(file, file.relative_to(cache))
    run.record("packed", kernels=sum(file.suffix == ".cubin" for file in files), MiB=unfinished.stat().st_size / 2**20)
    shutil.move(unfinished, run.out / TRITON_ARCHIVE)
