"""The seam between a quantized format and the loader: a format only says how one module's tensors become `Codes`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.errors import StartupError
from tokenloom_worker.ops.codes import Codes, Coding, Rounding
from tokenloom_worker.weights.checkpoint import Checkpoint, Shapes, TensorInfo, read_floats
from tokenloom_worker.weights.linear import LAYER_ROLES, LinearSource

T = TypeVar("T")

CACHED_FLOATS = 1 << 16  # for each thread, so that many passes over them stay in its cache
_WEIGHTS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Module:
    """One of a source's modules. A `kind` is the rest of a tensor's name, after the module's and a dot."""

    name: str
    source: LinearSource
    checkpoint: Checkpoint
    dtype: torch.dtype  # that the model is served in
    prefix: str
    within: Mapping[str, str] | None = None  # as in `TensorNames`

    @property
    def width(self) -> int:
        return self.source.modules[self.name]

    @property
    def depth(self) -> int:
        return self.source.depth

    @property
    def full_name(self) -> str:
        """As configs spell it."""
        return self.name if self.source.role == "head" and "." not in self.name else self.prefix + self.name

    @property
    def spellings(self) -> list[str]:
        """The config of a larger model, such as one with a vision tower, names the module from there."""
        name, within = self.full_name, (self.within or {}).items()
        return [name, *(outer + name.removeprefix(inner) for outer, inner in within if name.startswith(inner))]

    def info(self, kind: str) -> TensorInfo | None:
        return self.checkpoint.info(f"{self.name}.{kind}")

    def holds(self, kind: str, skipped: Sequence[str] = (), head: bool = False) -> bool:
        """Whether it is quantized: by the tensor that says so, or with no files by the names that a config skips."""
        if self.checkpoint.paths:
            return self.info(kind) is not None
        named = any(f".{name}." in f".{own}." for name in skipped for own in self.spellings)
        return self.source.role in (*LAYER_ROLES, "projection", *["head"] * head) and not named

    def either(self, kind: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
        """The stored shape if it is one of these, else the first."""
        return stored.shape if (stored := self.info(kind)) and stored.shape in shapes else shapes[0]

    def coding(self, bits: int, group: int | None = None, short: torch.dtype = torch.float16, **others: Any) -> Coding:
        """Narrower codes go into the next width. Group scales are of type `short` in a 16-bit model."""
        group = None if group is None or group >= self.depth else group
        if group and group % 4:
            raise self.refusal("weight", f"has groups of {group} inputs, and the kernels need a multiple of 4")
        scale_dtype = short if group and self.dtype.itemsize == 2 else torch.float32
        return Coding(4 if bits <= 4 else 8, group=group, scale_dtype=scale_dtype, **others)

    def pieces(self, rows: slice) -> list[slice]:
        """Few enough rows at a time for temporaries to stay small."""
        step = max(1, _WEIGHTS_AT_ONCE // self.depth // 64) * 64
        return [slice(first, min(first + step, rows.stop)) for first in range(rows.start, rows.stop, step)]

    def read(self, kind: str, *region: slice) -> Tensor:
        return self.checkpoint.read(f"{self.name}.{kind}", [region])[0]

    def scales(self, kind: str, positive: bool = False) -> Tensor:
        return read_scales(self.checkpoint, f"{self.name}.{kind}", positive)

    def integers(self, kind: str, length: int) -> TensorInfo:
        stored = self.info(kind)
        return TensorInfo((length,), "int64" if stored and stored.dtype == "int64" else "int32")

    def groups(self, kind: str, count: int) -> Tensor | None:
        """Each input's group, if that is stored."""
        if count == 1 or not self.info(kind):
            return None
        groups = self.read(kind).clone()
        if groups.min() < 0 or groups.max() >= count:
            raise self.refusal(kind, f"names groups other than 0 to {count - 1}")
        return groups

    def float_shapes(self) -> Shapes:
        return {"weight": (self.depth, self.width) if self.source.transposed else (self.width, self.depth)}

    def floats(self, rows: slice, columns: range | None = None) -> Tensor:
        """Of an unquantized weight, as [outputs, inputs] in float32."""
        own = slice(columns.start, columns.stop) if columns else slice(0, self.depth)
        return read_floats(self.checkpoint, self.name, self.source.transposed, rows, own)

    def refusal(self, kind: str, reason: str) -> StartupError:
        return StartupError(f"the tensor {self.full_name}.{kind} {reason}")


@dataclass(frozen=True)
class Inputs:
    """What a module asks of its inputs. Modules that agree on it can be multiplied as one."""

    groups: Tensor | None = None  # [depth] each one's group, where they may be out of order
    shift: Tensor | None = None  # [depth] as in `Remap`
    factor: Tensor | None = None
    scale: Tensor | None = None  # [1] for static rounding
    offset: Tensor | None = None  # [1] added before that rounding, and taken out again by the bias

    def same_as(self, other: "Inputs") -> bool:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)


@dataclass(frozen=True)
class Opened:
    read: Callable[[slice], Codes]  # these outputs; the scales may be of any float type
    inputs: Inputs = Inputs()
    first: int = 0  # the input that `read` starts at, which begins a (super) group; it reaches past this rank's last


@dataclass(frozen=True)
class Storage(ABC):
    """It is `@spelled` into the weight cache's key and the fingerprint, so its fields must say all that matters."""

    coding: Coding
    scattered: bool = field(default=False, kw_only=True)  # whether the inputs of a group may lie anywhere
    rounds_inputs: ClassVar[bool] = False  # whether the format's own runtime rounds activations to 8 bits on a CPU

    @abstractmethod
    def shapes(self, module: Module) -> Shapes:
        """By kind."""

    @abstractmethod
    def open(self, module: Module) -> Opened: ...

    @property
    def static(self) -> bool:
        return self.coding.rounding is not None and self.coding.rounding.steps == "static"


class Scheme(Protocol):
    """A quantized checkpoint's config."""

    @property
    def name(self) -> str:
        """For people."""

    def storage(self, module: Module) -> Storage | None:
        """None for a module that is stored as floats."""


@dataclass(frozen=True)
class Settings:
    """Part of a config, so that a bad value is reported by its key. A null counts as absent."""

    values: Mapping[str, Any]
    place: str

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def choice(self, key: str, allowed: Sequence[T], default: T | None = None) -> T:
        value = self.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(each) and value == each for each in allowed):
            raise self.error(key, " or ".join(map(json.dumps, allowed)))
        return allowed[allowed.index(value)]

    def flag(self, key: str, default: bool = False) -> bool:
        return self.choice(key, (True, False), default)

    def group(self, key: str, default: int | None = None) -> int | None:
        value = self.get(key, default)
        if type(value) is not int or (value < 1 and value != -1):
            raise self.error(key, "a positive whole number, or -1 for all inputs")
        return None if value == -1 else value

    def names(self, key: str) -> tuple[str, ...]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise self.error(key, "a list of names")
        return tuple(value)

    def section(self, key: str) -> "Settings":
        if not isinstance(value := self.get(key, {}), dict):
            raise self.error(key, "an object")
        return Settings(value, f"{key} of {self.place}")

    def error(self, key: str, expected: str) -> StartupError:
        found = "missing" if self.get(key) is None else repr(self.values[key])
        return StartupError(f"{key} in {self.place} is {found}; it must be {expected}")


def read_scales(checkpoint: Checkpoint, name: str, positive: bool = False) -> Tensor:
    scales = checkpoint.read(name)[0].to(torch.float32, copy=True)
    if not (sound := scales.isfinite() & (scales > 0 if positive else True)).all():
        raise StartupError(f"the tensor {name} holds {scales[~sound][0].item()}, which cannot be a scale")
    return scales


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row, which is one stream of bits, the lowest first. They come as uint8."""
    stream = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if 8 % bits == 0:
        return torch.stack([stream >> low & (1 << bits) - 1 for low in range(0, 8, bits)], 2).flatten(1)[:, :count]
    starts, wide = torch.arange(count) * bits, functional.pad(stream, (0, 1)).short()
    pairs = wide[:, :-1] | wide[:, 1:] << 8
    return (pairs[:, starts // 8] >> (starts % 8).short() & (1 << bits) - 1).byte()


def packed_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unsigned(levels: Tensor) -> Tensor:
    """The 8-bit codes of whole numbers from -128 to 127."""
    return levels.to(torch.int8).view(torch.uint8) ^ 128


def outlier_rounding(threshold: float) -> Rounding:
    return Rounding(outliers=float(threshold) or None)
