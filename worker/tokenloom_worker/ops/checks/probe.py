"""What of a model a device must know to check the kernels that will serve it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tokenloom_worker.ops.codes import Coding
from tokenloom_worker.ops.interface import CacheKind
from tokenloom_worker.ops.recurrent import ConvolutionShape, ScanShape


@dataclass(frozen=True)
class Sizes:
    """The defaults are ragged on purpose."""

    hidden: int = 70
    mlp: int = 70
    vocabulary: int = 9003
    depth: int = 810  # of a matmul, which no kernel is compiled for


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int


class LatentSizes(NamedTuple):
    latent: int
    key: int  # of a head, without its rotary part
    value: int
    rotary: int


@dataclass(frozen=True)
class Probe:
    """What of a model decides which code its ops run."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    context: int  # the most keys in a sequence
    sizes: Sizes = Sizes()
    block_size: int = 16
    narrow_cache: CacheKind | None = None  # if it is not of `dtype`
    codings: tuple[Coding, ...] = ()
    max_lora_rank: int = 0  # 0 on a worker without adapters
    experts: int = 0  # that a router chooses from; 0 in a dense model
    top_k: int = 0
    other_heads: tuple[HeadShape, ...] = ()  # of layers that differ from the first
    sinks: bool = False  # these six say whether any layer needs that
    slopes: bool = False
    capped: bool = False
    shared_kv: bool = False
    scaled_routes: bool = False
    clamped_swiglu: bool = False
    expert_groups: tuple[int, int] | None = None  # how many there are, and how many a token takes
    latent: LatentSizes | None = None  # if it has latent attention
    convolution: ConvolutionShape | None = None  # these two of recurrent layers
    scan: ScanShape | None = None
    gates: bool = False  # whether any layer calls `Ops.gate`
    pools: bool = False  # whether it embeds or reranks, and so has packed attention

    @property
    def cache(self) -> CacheKind:
        return self.narrow_cache or CacheKind(self.dtype)

    @property
    def cached_latent(self) -> int | None:
        """`LayerCache.latent` for its first head shape."""
        sizes = self.latent
        return sizes.latent if sizes and (self.kv_heads, self.head_size) == (1, sizes.latent + sizes.rotary) else None

    def with_heads(self, shape: HeadShape) -> "Probe":
        """Adds a layer's shape. Of layers that differ only in how much of a head rotates, the widest counts."""
        first = HeadShape(self.heads, self.kv_heads, self.head_size, self.rotary_size)
        known = sorted([first, *self.other_heads, shape] if self.heads else [shape])
        first, *others = {each[:3]: each for each in known}.values()
        return replace(self, **first._asdict(), other_heads=tuple(others))

    def by_head_shape(self) -> list["Probe"]:
        alone = replace(self, other_heads=())
        return [alone, *(replace(alone, **shape._asdict()) for shape in self.other_heads)]
