"""What of a model a device must know to check the kernels that will serve it."""

from dataclasses import dataclass

import torch

from tokenloom_worker.ops.codes import Coding
from tokenloom_worker.ops.interface import CacheKind


@dataclass(frozen=True)
class Sizes:
    """The defaults are ragged on purpose."""

    hidden: int = 70
    mlp: int = 70
    vocabulary: int = 9003
    depth: int = 810  # of a matmul, which no kernel is compiled for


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

    @property
    def cache(self) -> CacheKind:
        return self.narrow_cache or CacheKind(self.dtype)
