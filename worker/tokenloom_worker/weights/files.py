"""Finds a model's weight files, and opens safetensors and PyTorch ones alike."""

import contextlib
import itertools
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.weights.checkpoint import Outline
from tokenloom_worker.weights.hub import NotCachedError
from tokenloom_worker.weights.source import Source, read_json, refuse_lfs_pointer

_NAMES = (("model", "safetensors"), ("pytorch_model", "bin"))
_REMAP_AFTER = 24 << 20  # bytes
_SAFETENSORS_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": "float8_e4m3fn"}
_SAFETENSORS_DTYPES |= {"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64"}


class WeightFile(Protocol):
    @property
    def path(self) -> Path: ...

    def outlines(self) -> Mapping[str, Outline]: ...

    def open(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """Gives something to slice. The file is mapped anew, since pages that stayed mapped would count as memory."""


def find_weight_files(source: Source, variant: str | None) -> list[WeightFile]:
    if found := find_first_file(source, variant):
        name, path = found
        kind = "safetensors" if ".safetensors" in name else "bin"
        return [_weight_file(each, kind) for each in (_shards(source, name) if name.endswith(".json") else [path])]
    raise StartupError(f"{source.name} has no weights: none of {', '.join(_file_names(source, variant))}")


def find_first_file(source: Source, variant: str | None) -> tuple[str, Path] | None:
    """The name and path of the weights, or of their index. Safetensors win, and a single file over shards."""
    unknown = None
    for name in _file_names(source, variant):
        try:
            path = source.find(name, essential=True)
        except NotCachedError as error:  # a later form may be
            path, unknown = None, error
        if path:
            return name, path
    if unknown:
        raise unknown
    return None


def _file_names(source: Source, variant: str | None) -> Iterator[str]:
    tag = f".{variant}" if variant else ""
    for stem, kind in itertools.chain(_NAMES, _autogptq_names(source)):
        yield from (f"{stem}{tag}.{kind}", f"{stem}.{kind}.index{tag}.json")


def _autogptq_names(source: Source) -> Iterator[tuple[str, str]]:
    """It names the file after its settings, unless it was given a name."""
    settings = read_json(source, "quantize_config.json")
    settings = settings or (read_json(source, "config.json") or {}).get("quantization_config")
    if isinstance(settings, dict) and "bits" in settings:
        stems = (
            settings.get("model_file_base_name"),
            f"gptq_model-{settings['bits']}bit-{settings.get('group_size', -1)}g",
        )
        plain = (stem for stem in dict.fromkeys(map(str, filter(None, stems))) if re.fullmatch(r"\w[\w.-]*", stem))
        yield from itertools.product(plain, ("safetensors", "bin"))


def _shards(source: Source, index: str) -> list[Path]:
    places = (read_json(source, index) or {}).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise StartupError(f"{index} of {source.name} has no usable weight_map")
    shards = {name: source.find(name, essential=True) for name in sorted(set(places.values()))}
    if missing := [name for name, path in shards.items() if path is None]:
        raise StartupError(f"{source.name} lacks shards that its index names: {', '.join(missing)}")
    return [path for path in shards.values() if path]


def _weight_file(path: Path, extension: str) -> WeightFile:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    refuse_lfs_pointer(str(path), start)
    return _Safetensors(path) if extension == "safetensors" else _Pickled(path)


@dataclass(frozen=True)
class _Safetensors:
    path: Path

    def outlines(self) -> dict[str, Outline]:
        try:
            with safe_open(self.path, "pt") as file:
                views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                return {
                    name: Outline(tuple(view.get_shape()), _SAFETENSORS_DTYPES.get(view.get_dtype(), view.get_dtype()))
                    for name, view in views.items()
                }
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{self.path} is not a whole safetensors file ({error}); download it again") from None

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Any]:
        with safe_open(self.path, "pt") as file:
            yield file.get_slice(name)


class _Pickled:
    """Read weights-only: a file that names any code but torch's own tensor builders is refused."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rewritten: Any = None
        self._mapped: Any = None
        self._touched = 0  # bytes of it

    def outlines(self) -> dict[str, Outline]:
        try:
            content = self._load()
        except Exception as error:  # torch has no one type for this
            if code := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise StartupError(
                    f"{self.path} holds more than weights, and is not run (it names {code[1]})"
                ) from None
            reason = str(error).partition(". ")[0][:100] or type(error).__name__
            raise StartupError(f"{self.path} is not a whole PyTorch file ({reason}); download it again") from None
        if not isinstance(content, Mapping):
            raise StartupError(f"{self.path} holds a {type(content).__name__}, not tensors by name")
        tensors = {name: each for name, each in content.items() if isinstance(each, Tensor)}
        return {
            name: Outline(tuple(each.shape), str(each.dtype).removeprefix("torch.")) for name, each in tensors.items()
        }

    def open(self, name: str) -> contextlib.AbstractContextManager[Tensor]:
        if not self._rewritten and not zipfile.is_zipfile(self.path):
            # The format before torch 1.6 cannot be mapped, and would be read whole for each tensor.
            content, self._rewritten = self._load(), tempfile.NamedTemporaryFile()  # noqa: SIM115
            torch.save(content, self._rewritten.name)
            del content
        content = self._mapped or self._load()
        # Mapping takes as long as reading many small tensors, so those share one.
        self._touched += content[name].nbytes + (2 << 20)  # the system may map a huge page's worth around it
        self._mapped, self._touched = (content, self._touched) if self._touched < _REMAP_AFTER else (None, 0)
        return contextlib.nullcontext(content[name].detach())

    def _load(self) -> Any:
        path = self._rewritten.name if self._rewritten else self.path
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
