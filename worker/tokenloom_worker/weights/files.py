"""Finds a model's weight files by their usual names."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenloom.errors import StartupError
from tokenloom_worker.weights.containers.gguf_file import MAGIC
from tokenloom_worker.weights.containers.safetensors_file import SafetensorsFile
from tokenloom_worker.weights.containers.torch_file import TorchFile
from tokenloom_worker.weights.containers.weight_file import WeightFile
from tokenloom_worker.weights.hub import GGUF_HINT, NotCachedError
from tokenloom_worker.weights.source import Source, read_json, refuse_lfs_pointer

_NAMES = (("model", "safetensors"), ("pytorch_model", "bin"))
_CONTAINERS: dict[str, Callable[[Path], WeightFile]] = {"safetensors": SafetensorsFile, "bin": TorchFile}


def find_weight_files(source: Source, variant: str | None) -> list[WeightFile]:
    if found := find_first_file(source, variant):
        name, path = found
        kind = "safetensors" if ".safetensors" in name else "bin"
        return [_weight_file(each, kind) for each in (_shards(source, name) if name.endswith(".json") else [path])]
    names = ", ".join(_file_names(source, variant))
    raise StartupError(f"{source.name} has no weights: none of {names}; {GGUF_HINT.format(source.name)}")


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
        yield from itertools.product(plain, _CONTAINERS)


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
    if start.startswith(MAGIC):
        raise StartupError(f"{path} is a GGUF file in spite of its name; give that path as MODEL")
    return _CONTAINERS[extension](path)
