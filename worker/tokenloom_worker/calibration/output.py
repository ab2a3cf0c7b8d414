"""Writes a checkpoint folder, which either becomes whole or is taken away again."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.weights.source import Source, read_json

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("tokenizer.model", "ice_text.model", "qwen.tiktoken", "vocab.json", "merges.txt", "tokenization_chatglm.py"),
)
MODEL_FILES = ("generation_config.json", "LICENSE", "NOTICE")
SHARD_BYTES = 1 << 30
_UNFINISHED = "unfinished"


def require_empty(out: Path) -> None:
    if os.path.lexists(out) and not out.is_dir():
        raise StartupError(f"OUT is {str(out)!r}, which is not a folder")
    held = sorted(set(os.listdir(out)) - {"lost+found"}) if out.exists() else []  # a new volume has that
    if held == [_UNFINISHED]:
        raise StartupError(f"another run is writing {out}, or one was killed there; if so, remove {out / _UNFINISHED}")
    if held:
        raise StartupError(f"OUT is {str(out)!r}, which already holds {held[0]}; give a new or empty folder")


class Draft:
    """The files of a checkpoint under way. No more than a shard is held in memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._held: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []
        self._bytes = 0

    def add(self, name: str, tensor: Tensor) -> None:
        if self._held and sum(each.nbytes for each in self._held.values()) + tensor.nbytes > SHARD_BYTES:
            self._flush()
        self._held[name] = tensor.contiguous().to("cpu", copy=True)
        self._bytes += tensor.nbytes

    def copy(self, source: Source, files: tuple[str, ...], naming_code: str) -> None:
        """Those that the source has, and the Python files that transformers would run for `naming_code`."""
        classes = json.dumps((read_json(source, naming_code) or {}).get("auto_map", {}))
        wanted = [*files, *(f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', classes))]
        for file in wanted:
            if not (self.folder / file).exists() and (path := source.find(file)):
                shutil.copyfile(path, self.folder / file)
                if file.endswith(".py"):
                    wanted += (f"{each.decode()}.py" for each in re.findall(rb"from \.(\w+) import", path.read_bytes()))

    def finish(self, config: Mapping[str, Any]) -> None:
        self._flush()
        count = len(self._shards)
        places: dict[str, str] = {}
        for index, names in enumerate(self._shards, 1):
            file = "model.safetensors" if count == 1 else f"model-{index:05}-of-{count:05}.safetensors"
            (self.folder / str(index)).rename(self.folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            self._write("model.safetensors.index.json", {"metadata": {"total_size": self._bytes}, "weight_map": places})
        self._write("config.json", config)

    def _flush(self) -> None:
        self._shards.append(list(self._held))
        save_file(self._held, file := self.folder / str(len(self._shards)), {"format": "pt"})
        file.chmod(self.folder.stat().st_mode & 0o666)  # the library makes it private, and servers run as other users
        self._held = {}

    def _write(self, file: str, content: Mapping[str, Any]) -> None:
        (self.folder / file).write_text(json.dumps(content, indent=2) + "\n")


@contextlib.contextmanager
def drafting(out: Path) -> Iterator[Draft]:
    """The draft lies inside `out`, which may be a mount point. config.json arrives last, so nothing loads before."""
    try:
        require_empty(out)
        with contextlib.ExitStack() as undo:
            if not out.exists():
                out.mkdir(parents=True)
                undo.callback(out.rmdir)
            (folder := out / _UNFINISHED).mkdir()
            undo.callback(shutil.rmtree, folder)
            yield Draft(folder)
            for file in sorted(folder.iterdir(), key=lambda each: each.name == "config.json"):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
                undo.callback(file.rename(out / file.name).unlink)
            folder.rmdir()
            undo.pop_all()
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot write {out}: {error}") from None
