"""A model's files, in a folder or on the Hugging Face hub, asked for by name."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from tokenloom.errors import StartupError
from tokenloom.text_files import decode_text
from tokenloom_worker.weights.hub import HUB_NAME, Hub, HubSettings


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def find(self, file: str, essential: bool = False) -> Path | None:
        """The file on this machine, or None if the model has no such file.

        It raises where that cannot be found out. With --subfolder, an `essential` file is not looked for above it.
        """


@runtime_checkable
class HoldsFiles(Protocol):
    """A source whose small files are in memory, where `find` does not see them."""

    def held(self, file: str) -> bytes | None: ...


def open_source(
    model: str,
    settings: HubSettings | None = None,
    subfolder: str | None = None,
    marks: Sequence[str] = ("config.json",),
) -> Source:
    """A hub repository must have one of the files in `marks`."""
    path, folder = Path(model).expanduser(), (subfolder or "").strip("/")
    source: Source
    if path.is_dir():
        if not (path / folder).is_dir():
            raise StartupError(f"--subfolder is {subfolder!r}, but {model} has no such folder")
        source = Folder(model, path)
    elif path.exists() or _names_gguf(model):
        from tokenloom_worker.weights.gguf.source import GgufSource  # which builds on this module

        return GgufSource(model, settings or HubSettings(), folder)
    elif not re.fullmatch(HUB_NAME, model):
        raise StartupError(f"model {model!r} is neither a folder nor a hub name such as owner/model")
    else:
        source = Hub(model, settings or HubSettings(), [f"{folder}/{mark}".lstrip("/") for mark in marks])
    return Subfolder(f"{model}/{folder}", source, folder) if folder else source


def _names_gguf(model: str) -> bool:
    """As a file that is not there, or with a tag after a colon."""
    return model.endswith(".gguf") or bool(re.fullmatch(r".+:\w[\w.-]*", model))


def refuse_lfs_pointer(file: str, start: bytes) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if start.startswith(b"version https://git-lfs"):
        raise StartupError(f"{file} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")


def file_identity(path: Path) -> tuple[int, int, int] | None:
    """It changes when the file is written or replaced."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns


def read_bytes(source: Source, file: str) -> bytes | None:
    if isinstance(source, HoldsFiles) and (held := source.held(file)) is not None:
        return held
    if (path := source.find(file)) is None:
        return None
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {file} of {source.name}: {error}") from None
    refuse_lfs_pointer(f"{file} of {source.name}", content)
    return content


def read_text(source: Source, file: str) -> str | None:
    """The same, however it was encoded and whatever ends its lines."""
    if (content := read_bytes(source, file)) is None:
        return None
    try:
        return decode_text(content)
    except UnicodeError as error:
        raise StartupError(f"cannot read {file} of {source.name}: {error}") from None


def read_json(source: Source, file: str) -> dict[str, Any] | None:
    text = read_text(source, file)
    return None if text is None else parse_json(text, f"{file} of {source.name}")


def parse_json(text: str, name: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
        if "\\ud" in text.lower():  # half of a surrogate pair is no text, and could not be sent to a router
            json.dumps(content, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{name} must hold a JSON object")
    return content


class Folder:
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._path = path

    def find(self, file: str, essential: bool = False) -> Path | None:
        return self._path / file if os.path.isfile(self._path / file) else None  # pathlib raises on too long a name


@dataclass(frozen=True)
class Subfolder:
    """Tokenizers and the like may also lie at the top."""

    name: str
    whole: Source
    folder: str

    def find(self, file: str, essential: bool = False) -> Path | None:
        found = self.whole.find(f"{self.folder}/{file}", essential)
        return found or (None if essential or file == "config.json" else self.whole.find(file))
