"""PaddleNLP's static W8A8: its three files of scales, and its checkpoints' names and layout.

Every number in those files is a largest magnitude, not a scale.
"""

import contextlib
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import Codes, Rounding
from tokenloom_worker.weights.checkpoint import Shapes, TensorInfo
from tokenloom_worker.weights.containers.weight_file import WeightFile
from tokenloom_worker.weights.formats.storage import Inputs, Module, Opened, Storage, unsigned
from tokenloom_worker.weights.linear import LAYER_ROLES
from tokenloom_worker.weights.source import Source, read_json

_PREFIX = re.compile(r"^(llama|qwen2)\.")


@spelled("ScaleFile(name={name}, checksum={checksum}, per_rank={per_rank})", omitted=["lists"])
@dataclass(frozen=True)
class ScaleFile:
    name: str
    checksum: int
    per_rank: bool
    lists: dict[str, Any] = field(repr=False)  # by key, from `layers.` on

    def __contains__(self, key: str) -> bool:
        """-1 stands for a missing scale."""
        value = self.lists.get(key, -1)
        return any(each != -1 for each in (value if isinstance(value, list) else [value]))

    def read(self, key: str, lengths: Sequence[int], least: float = 1e-30) -> Tensor:
        if key not in self:
            raise StartupError(f"{self.name} has no scale for {key}")
        try:
            values = torch.tensor(self.lists[key], dtype=torch.float32).flatten()
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise StartupError(f"{key} in {self.name} must be a number or a list of numbers") from None
        if len(values) not in lengths:
            wanted = " or ".join(map(str, dict.fromkeys(lengths)))
            raise StartupError(f"{key} in {self.name} has {len(values)} scales, not {wanted}")
        if not (sound := values.isfinite() & (values >= least)).all():
            raise StartupError(f"{key} in {self.name} holds {values[~sound][0].item()}, which cannot be a scale")
        return values


@dataclass(frozen=True)
class ScaleFolder:
    source: Source
    shard: int
    shards: int
    single_card: bool  # whether the config rules out files for each rank

    def find(self, stem: str) -> ScaleFile | None:
        names = [f"{stem}.json", *([] if self.single_card else [f"{stem}_{self.shard}.json"])]
        for name in names[:: -1 if self.shards > 1 else 1]:
            if (content := read_json(self.source, name)) is None:
                continue
            per_rank = name != names[0]
            if per_rank and self.source.find(extra := f"{stem}_{self.shards}.json"):
                raise StartupError(
                    f"{self.source.name} has {extra}, so its scales are for a --tensor-parallel-size over {self.shards}"
                )
            lists = {key[max(key.find("layers."), 0) :].replace(".layer.", "."): each for key, each in content.items()}
            return ScaleFile(name, zlib.crc32(json.dumps(lists, sort_keys=True).encode()), per_rank, lists)
        return None

    def missing(self, stem: str) -> StartupError:
        names = f"{stem}.json" + (f" or {stem}_{self.shard}.json" if self.shards > 1 else "")
        return StartupError(f"static scales are wanted, but {self.source.name} has no {names}; see --scales-dir")


@spelled("_Scaled(coding={coding}, scattered={scattered}, activations={activations}, weights={weights})")
@dataclass(frozen=True)
class _Scaled(Storage):
    activations: ScaleFile
    weights: ScaleFile

    def shapes(self, module: Module) -> Shapes:
        stored, shape = module.info("weight"), (module.width, module.depth)
        shapes = {kind: (module.depth,) for kind in ("shift_bias", "smooth_weight") if module.info(kind)}
        return {**shapes, "weight": TensorInfo(shape, "int8") if stored and not stored.is_float else shape}

    def open(self, module: Module) -> Opened:
        own = next(rows for name, rows in module.source.runs() if name == module.name)
        own = own if self.weights.per_rank else slice(0, module.width)
        by_output = self.weights.read(_weight_key(module), [own.stop - own.start], least=0)[:, None] / 127

        def read(rows: slice) -> Codes:
            weights, scales = module.floats(rows), by_output[rows.start - own.start : rows.stop - own.start]
            if not weights.sum().isfinite():
                raise module.refusal("weight", "holds NaN")
            if not torch.equal(weights, weights.round()):  # Paddle's own already are the levels, in a float type
                weights.mul_(1 / scales.clamp(min=1e-30)).round_().clamp_(-127, 127)
            return Codes(self.coding, unsigned(weights), scales)

        shift, factor = (module.scales(kind) if module.info(kind) else None for kind in ("shift_bias", "smooth_weight"))
        input_scale = self.activations.read(_activation_key(module), [1]) / 127 if self.static else None
        return Opened(read, Inputs(shift=shift, factor=factor, scale=input_scale))


@dataclass(frozen=True)
class Paddle:
    activations: ScaleFile
    weights: ScaleFile
    name: str = "w8a8"

    def storage(self, module: Module) -> Storage | None:
        """A module with neither scale stays unquantized. With only one, reading the other fails."""
        if module.source.role not in LAYER_ROLES:
            return None
        if not module.name.endswith("_proj") or not module.name.startswith("layers."):
            raise StartupError(f"{self.weights.name} is for models with Llama's modules, not for {module.full_name}")
        if _weight_key(module) not in self.weights and _activation_key(module) not in self.activations:
            return None
        return _Scaled(module.coding(8, rounding=Rounding(steps="static")), self.activations, self.weights)


def paddle(folder: ScaleFolder, required: bool) -> Paddle | None:
    activations = folder.find("act_scales")
    if not activations and not required:
        return None
    if not activations or not (weights := folder.find("weight_scales")):
        raise folder.missing("weight_scales" if activations else "act_scales")
    if not any(re.fullmatch(r"layers\.\d+\.\w+\.\w+_proj\.weight_quanter", key) for key in weights.lists):
        raise StartupError(f"{weights.name} has no key such as llama.layers.0.self_attn.q_proj.weight_quanter")
    return Paddle(activations, weights)


def _weight_key(module: Module) -> str:
    return f"{module.name}.weight_quanter"


def _activation_key(module: Module) -> str:
    """The first of the modules that share an input has its scale."""
    first = re.sub(r"\.[kv]_proj$", ".q_proj", module.name).replace(".up_proj", ".gate_proj")
    return f"{first}.activation_quanter"


def as_torch(files: Sequence[WeightFile]) -> Sequence[WeightFile]:
    """Paddle's files, told by their prefix, under transformers' names and with matrices as [outputs, inputs]."""
    if any(_PREFIX.match(name) for file in files if file.path.suffix == ".safetensors" for name in file.infos()):
        return [_Turned(file) for file in files]
    return files


class _Turned:
    def __init__(self, file: WeightFile) -> None:
        self._file, self._stored = file, file.infos()
        self._names = {_PREFIX.sub("model.", name).replace(".layer.", "."): name for name in self._stored}

    @property
    def path(self) -> Path:
        return self._file.path

    def infos(self) -> dict[str, TensorInfo]:
        stored = {name: self._stored[own] for name, own in self._names.items()}
        return {
            name: replace(each, shape=each.shape[::-1]) if self._turns(name) else each for name, each in stored.items()
        }

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Any]:
        with self._file.open(self._names[name]) as stored:
            yield _Transposed(stored) if self._turns(name) else stored

    def _turns(self, name: str) -> bool:
        return len(self._stored[self._names[name]].shape) == 2 and "embed_tokens" not in name


@dataclass(frozen=True)
class _Transposed:
    stored: Any

    def __getitem__(self, region: Any) -> Tensor:
        rows, columns, *_ = (*(region if isinstance(region, tuple) else ()), slice(None), slice(None))
        tensor: Tensor = self.stored[columns, rows]
        return tensor.t()
