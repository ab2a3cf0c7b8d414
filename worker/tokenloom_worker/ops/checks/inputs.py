"""The seeded tensors, caches and batches that trials and timed cases give to ops."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.adapters import Change, Site
from tokenloom_worker.ops.batch import Sequences
from tokenloom_worker.ops.checks.lone_site import Effect, lone_site
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.codes import ALIGNED, LARGEST, Codes, Coding, Remap, round_up, sides_near
from tokenloom_worker.ops.interface import (
    LayerCache,
    Ops,
    Routes,
)
from tokenloom_worker.ops.reference.codes import narrow, narrow_words, round_inputs

LONGEST = 380  # keys in a trial: enough that a GPU splits them, and uses each of its buffers twice


@dataclass(frozen=True)
class Inputs:
    """Seeded numbers on a device. Sizes are ragged on purpose."""

    probe: Probe
    place: torch.device
    activation_dtype: torch.dtype
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0), init=False)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def floats(self, *shape: int) -> Tensor:
        return self.normal(*shape).to(self.place)

    def rows(self, *shape: int) -> Tensor:
        return self.normal(*shape).to(self.place, self.activation_dtype)

    def as_logits(self, values: Tensor) -> Tensor:
        """With the aligned rows that a head gives them."""
        width = values.shape[1]
        padded = functional.pad(values, (0, round_up(width, ALIGNED) - width))
        return padded.to(self.place, self.activation_dtype)[:, :width]

    def rows_for(self, codes: Codes, count: int) -> Tensor:
        """Some values are outliers. None lies so near a tie that two right kernels could round it differently."""
        x = (self.normal(count, codes.codes.shape[1]) * 2.5).to(self.activation_dtype).float()
        if rounding := codes.coding.rounding:
            error = x - (rounded := round_inputs(x, rounding, codes.input_step))
            moved = round_inputs(x + error / 256, rounding, codes.input_step) - rounded
            x[moved.abs() > error.abs() + x.abs() / 4096] = 0
        return x.to(self.place, self.activation_dtype)

    def indices(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.place)

    def weight(self, width: int, depth: int) -> Tensor:
        return self.normal(width, depth).div(depth**0.5).to(self.probe.dtype)

    @property
    def blocks(self) -> int:
        """Enough for the longest sequence of a trial."""
        return -(-LONGEST // self.probe.block_size)

    def cache(self, ops: Ops, blocks: int | None = None) -> LayerCache:
        """A larger one repeats the blocks of a trial's."""
        probe, kind = self.probe, self.probe.cache
        shape = (self.blocks, probe.kv_heads, probe.block_size, probe.head_size)
        repeated = torch.arange(blocks or self.blocks, device=self.place) % self.blocks
        static = (3 + self.normal(2, shape[1], shape[3]).abs()) / LARGEST[kind.dtype] if kind.static else None
        cache = ops.allocate_cache((len(repeated), *shape[1:]), kind.dtype, static, probe.cached_latent)
        for part, stored in enumerate([cache.keys, cache.values]):
            values = self.normal(*shape[:3], stored.shape[3])
            if kind.dtype == torch.int16:
                values, steps = narrow_words(values, bool(part))
            elif kind.dtype in LARGEST:
                values, steps = narrow(values, kind.dtype, None if static is None else static[part, :, None])
            if cache.token_scales is not None:
                cache.token_scales[:, :, part].copy_(steps[..., 0].to(self.place)[repeated])
            stored.copy_(values.to(self.place)[repeated])
        return cache

    def latent_cache(self, ops: Ops, blocks: int | None = None) -> LayerCache:
        sizes, kind = self.probe.latent, replace(self.probe.cache, static=False)
        assert sizes is not None
        probe = replace(self.probe, kv_heads=1, head_size=sizes.latent + sizes.rotary, narrow_cache=kind)
        return replace(self, probe=probe).cache(ops, blocks)

    def codes(self, coding: Coding, width: int, depth: int) -> Codes:
        """Any code but e4m3's two for NaN, with scales that keep a product's size near 1."""
        by_group, levels = (width, coding.groups(depth)), 1 << coding.bits
        codes = torch.randint(levels, (width, depth), generator=self.generator, dtype=torch.uint8)
        codes[codes & 127 == 127] -= int(coding.levels == "e4m3")
        zeros = torch.randint(levels, by_group, generator=self.generator, dtype=torch.uint8) if coding.zeros else None
        spread = {"integer": levels / 3, "e4m3": 100, "e2m1": 3, "iq4": 70}.get(coding.levels, 0.5)
        sides = sides_near(coding, self.normal(*by_group) / spread / depth**0.5)
        static = coding.rounding and coding.rounding.steps == "static"
        step = torch.tensor([5 / LARGEST[coding.rounding.dtype]]) if coding.rounding and static else None
        return replace(Codes(coding, codes, **sides), zeros=zeros, input_step=step)

    def remap(self, depth: int) -> Remap:
        order = torch.randperm(depth, generator=self.generator, dtype=torch.int32)
        return Remap(order.to(self.place), self.floats(depth) / 4, 1 + self.floats(depth) / 4)

    def routes(self, rows: int, experts: int, top_k: int) -> Routes:
        weights, chosen = self.normal(rows, experts).softmax(1).topk(top_k)
        return Routes(chosen.int().to(self.place), weights.to(self.place))

    def lora(self, width: int, depth: int, rank: int) -> Change:
        rank = min(rank, self.probe.max_lora_rank)
        return Change(self.weight(width, rank), self.weight(rank, depth))

    def site(self, widths: tuple[int, ...], *effects: Effect, first: int | None = None) -> Site:
        return lone_site(effects, widths, self.probe.dtype, self.place, first)

    def sequences(
        self, ops: Ops, *lengths: tuple[int, int], bidirectional_count: int = 0, decoded: Sequence[int] | None = None
    ) -> Sequences:
        """Each is a number of queries and of keys. They all read the same blocks, which are out of order."""
        queries, keys = zip(*lengths, strict=True)
        blocks = self.indices(*((7 * block + 1) % self.blocks for block in range(self.blocks)))
        listed = blocks.repeat(len(keys))
        starts = self.indices(*range(0, len(listed), self.blocks))
        opened = self.indices(*(min(count, bidirectional_count) for count in keys))
        counts = self.indices(*(count == 1 for count in queries) if decoded is None else decoded)
        return ops.schedule(
            Sequences(self.indices(*queries), self.indices(*keys), starts, listed, opened, counts), sum(queries)
        )
