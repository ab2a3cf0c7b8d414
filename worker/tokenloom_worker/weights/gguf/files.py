"""Finds the files that a GGUF model's name stands for: a path, `FOLDER:TAG` or `owner/repo:TAG`."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from tokenloom.errors import StartupError, quote
from tokenloom_worker.weights.containers.gguf_file import RandomAccess
from tokenloom_worker.weights.hub import HUB_NAME, HubSettings, PartialHub

PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_NO_MODEL = re.compile(r"mmproj|imatrix|(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)  # they lie beside models
_LISTED = 30


class LocalFile:
    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path
        self.size = path.stat().st_size

    def read(self, offset: int, count: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                content = file.read(count)
        except OSError as error:
            raise StartupError(f"cannot read {self.path}: {error.strerror}") from None
        if len(content) < count:
            raise StartupError(f"{self.path} is cut short: it ends before byte {offset + count}; download it again")
        return content

    def download(self) -> None:
        """It is here."""


class _HubFile:
    """Read in ranges until it is downloaded."""

    def __init__(self, hub: PartialHub, file: str, size: int) -> None:
        self.name, self.size, self.path = f"{file} of {hub.name}", size, Path(file)
        self._hub, self._file = hub, file
        self._local: LocalFile | None = None

    def read(self, offset: int, count: int) -> bytes:
        return self._local.read(offset, count) if self._local else self._hub.read_range(self._file, offset, count)

    def download(self) -> None:
        self._local = self._local or LocalFile(self._hub.download(self._file))
        self.path = self._local.path


def find_parts(model: str, settings: HubSettings, subfolder: str) -> list[RandomAccess]:
    """The one file, or all the parts of a split one in their order."""
    path, (place, _, tag) = Path(model).expanduser(), model.rpartition(":")
    if os.path.isfile(path):
        return _with_siblings(model, path.name, lambda file: _local(path.parent / file))
    if os.path.exists(path):
        raise StartupError(f"model {model!r} is neither a regular file nor a folder")
    if place and os.path.isdir(folder := Path(place).expanduser() / subfolder):
        names = [str(each.relative_to(folder)) for each in (*folder.glob("*.gguf"), *folder.glob("*/*.gguf"))]
        return _with_siblings(model, _choose(place, names, tag), lambda file: _local(folder / file))
    if not re.fullmatch(HUB_NAME, place):
        raise StartupError(
            f"there is no file {quote(model, 300)}; a GGUF model on the hub is named like owner/repo:Q4_K_M"
        )
    hub, within = PartialHub(place, settings), f"{subfolder}/".lstrip("/")
    if tag.endswith(".gguf"):
        chosen = within + tag
    else:
        chosen = _choose(hub.listed, [name for name in hub.list_files() if name.startswith(within)], tag)
    return _with_siblings(model, chosen, lambda file: _on_hub(hub, file))


def _choose(place: str, names: Collection[str], tag: str) -> str:
    """The tag is a whole part of a name, so that F16 does not match BF16, nor Q4_K Q4_K_M."""
    if tag in names:
        return tag
    models = sorted({_first_part(name) for name in names if name.endswith(".gguf")})
    models = [name for name in models if not _NO_MODEL.search(os.path.basename(name))]
    found = [name for name in models if re.search(rf"(^|[-._/]){re.escape(tag)}[-./]", name, re.IGNORECASE)]
    if len(found) > 1:  # Q4_K_M beside UD-Q4_K_M or Q4_K_M-imat: the one whose name has nothing more
        stem = min(map(_stem, found), key=len)
        words = set(re.split(r"[-._]", stem))
        if all(words <= set(re.split(r"[-._]", _stem(name))) for name in found):
            found = [name for name in found if _stem(name) == stem]
    if len(found) == 1:
        return found[0]
    if not models:
        raise StartupError(f"{place} has no GGUF model")
    listed = ", ".join((found or models)[:_LISTED])
    raise StartupError(
        f"{place} has {len(found) or 'no'} GGUF models that match {quote(tag)}; after the colon, name one of {listed}"
    )


def _first_part(name: str) -> str:
    return f"{part[1]}-00001-of-{part[3]}.gguf" if (part := PART.fullmatch(name)) else name


def _stem(name: str) -> str:
    return os.path.basename(part[1] if (part := PART.fullmatch(name)) else name.removesuffix(".gguf"))


def _with_siblings(model: str, name: str, open_file: Callable[[str], RandomAccess | None]) -> list[RandomAccess]:
    names = [name]
    if (part := PART.fullmatch(name)) and int(part[3]):
        names = [f"{part[1]}-{number:05}-of-{part[3]}.gguf" for number in range(1, int(part[3]) + 1)]
    files = []
    for each in names:
        if (file := open_file(each)) is None:
            advice = f"all {len(names)} parts must lie side by side" if len(names) > 1 else "check the name"
            raise StartupError(f"{model} needs the file {each}, which is missing; {advice}")
        files.append(file)
    return files


def _local(path: Path) -> LocalFile | None:
    return LocalFile(path) if os.path.isfile(path) else None


def _on_hub(hub: PartialHub, file: str) -> RandomAccess | None:
    found = hub.locate(file)
    return None if found is None else LocalFile(found) if isinstance(found, Path) else _HubFile(hub, file, found)
