"""The CUDA ops beside their reference ops in float32, and inputs that show a stray read."""

import itertools
import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tokenloom_worker.ops.batch import Sequences
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.codes import LARGEST, Coding, Rounding
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.ops import CudaOps
from tokenloom_worker.ops.cuda.queue import CudaQueue
from tokenloom_worker.ops.interface import AttentionRule
from tokenloom_worker.ops.reference.ops import ReferenceOps

E4M3, HALF = torch.float8_e4m3fn, torch.float16
CODINGS = {
    "int4": Coding(4, group=32, scale_dtype=HALF),
    "gptq": Coding(4, group=128, scale_dtype=torch.bfloat16, zeros=True),
    "int4 by row": Coding(4, zeros=True),
    "int4 in twenties": Coding(4, group=20, zeros=True),
    "nf4": Coding(4, "nf4", 64),
    "fp4": Coding(4, "fp4", 96),
    "int8": Coding(8),
    "int8 with zeros": Coding(8, group=256, zeros=True),
    "int8 by spans": Coding(8, group=32, scale_dtype=HALF, rounding=Rounding(steps="span")),
    "w8a8": Coding(8, rounding=Rounding()),
    "static w8a8": Coding(8, rounding=Rounding(steps="static")),
    "bnb-int8": Coding(8, rounding=Rounding(outliers=6.0)),
    "fp8 weights": Coding(8, "e4m3", 128),
    "fp8": Coding(8, "e4m3", rounding=Rounding(E4M3)),
    "static fp8": Coding(8, "e4m3", rounding=Rounding(E4M3, "static")),
}


class Kit:
    def __init__(self, place, dtype):
        self.place, self.dtype, self.reference = place, dtype, ReferenceOps(place, torch.float32)
        properties = torch.cuda.get_device_properties(place)
        # So few multiprocessors make each program take several items.
        self.chip = Chip(10 * properties.major + properties.minor, multiprocessors=1)
        self.block_size, self.narrow_cache, self.magnitude = 16, None, 1.0  # the last is that of keys and values

    def ops(self, heads=1, kv_heads=1, size=16, invariant=False, context=1 << 17):
        probe = Probe(
            self.dtype, heads, kv_heads, size, 0, context, block_size=self.block_size, narrow_cache=self.narrow_cache
        )
        return CudaOps(self.place, CudaQueue(self.place), probe, self.chip, invariant)

    def rows(self, count, width):
        """A view with a stride of its own, between NaNs."""
        room = torch.full((count, width + 5), math.nan, dtype=self.dtype, device=self.place)
        return room[:, :width].copy_(torch.randn(count, width))

    def floats(self, *shape):
        return torch.randn(shape).to(self.place)

    def ints(self, values):
        return torch.tensor(list(values), dtype=torch.int32).to(self.place)

    def close(self, got, expected, ulps=2):
        tolerance = max(ulps * torch.finfo(self.dtype).eps, 2e-5)
        assert got.dtype == self.dtype
        torch.testing.assert_close(got.float(), expected.float(), rtol=tolerance, atol=tolerance)

    def cache(self, ops, blocks, kv_heads, size):
        """Full of NaN. Static steps differ widely, and cut some values off."""
        kind, static = self.narrow_cache, None
        if kind and kind.static:
            spread = 2 + torch.arange(2 * kv_heads * size).view(2, kv_heads, size) * 7 % 11
            static = spread * self.magnitude / LARGEST[kind.dtype]
        shape = (blocks, kv_heads, self.block_size, size)
        cache = ops.allocate_cache(shape, kind.dtype if kind else self.dtype, static)
        for stored in cache.by_block:
            stored.view(torch.uint8).fill_(255)
        return cache

    def paged(self, ops, kv_heads, size, lengths):
        """A cache with NaN wherever no key is, and sequences of (queries, keys) on shuffled blocks."""
        counts = [-(-keys // self.block_size) for _, keys in lengths]
        starts, blocks = [0, *itertools.accumulate(counts)], torch.randperm(sum(counts) + 1).int().to(self.place)
        cache = self.cache(ops, len(blocks), kv_heads, size)
        for (_, keys), start in zip(lengths, starts, strict=False):
            index = torch.arange(keys, device=self.place)
            slots = blocks[start + index // self.block_size] * self.block_size + index % self.block_size
            self.reference.rotary(self.floats(keys, 3 * kv_heads * size) * self.magnitude, None, slots, None, cache)
        queries, keys = zip(*lengths, strict=True)
        return cache, Sequences(self.ints(queries), self.ints(keys), self.ints(starts[:-1]), blocks)


def attend(ops, queries, cache, sequences, rule):
    return ops.attention(queries, cache, ops.schedule(sequences, len(queries)), rule)


def check_attention(
    kit,
    heads,
    kv_heads,
    size,
    lengths,
    window=None,
    alibi=False,
    decoded=None,
    cap=None,
    opened=None,
    sinks=None,
    causal=False,
):
    ops = kit.ops(heads, kv_heads, size)
    cache, sequences = kit.paged(ops, kv_heads, size, lengths)
    queries = kit.rows(sum(count for count, _ in lengths), heads * size).mul_(2)
    rule = AttentionRule(
        size**-0.5 / kit.magnitude, window, kit.floats(heads).abs() / 32 if alibi else None, cap, sinks, causal
    )
    sequences = sequences._replace(
        bidirectional_counts=opened and kit.ints(opened), decoded_counts=decoded and kit.ints(decoded)
    )
    with sdpa_kernel(SDPBackend.MATH):
        expected = kit.reference.attention(queries.float().contiguous(), cache, sequences, rule)
    kit.close(attend(ops, queries, cache, sequences, rule) / kit.magnitude, expected / kit.magnitude)
