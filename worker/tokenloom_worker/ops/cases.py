"""Each op at the sizes of a real model, with the bytes and the arithmetic that it cannot avoid."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenloom_worker.ops.interface import (
    Activation,
    AttentionRule,
    Device,
    Matrix,
    Norm,
    Ops,
    Probe,
    SamplingBatch,
    Sequences,
    Sizes,
)

_MOST_COPIES = 16


@dataclass(frozen=True)
class Shape:
    name: str
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    vocabulary: int
    context: int
    uncached: int = 256 << 20  # bytes; weights and keys are taken in turn from copies that add up to this

    def probe(self, dtype: torch.dtype) -> Probe:
        sizes = Sizes(self.heads * self.head_size, self.mlp, self.vocabulary)
        return Probe(dtype, self.heads, self.kv_heads, self.head_size, self.head_size, self.context, sizes)


@dataclass(frozen=True)
class Case:
    op: str
    size: str
    nbytes: int
    operations: int
    prepare: Callable[[Ops], Sequence[Callable[[], Tensor]]]  # the same call on each copy of its inputs
    capturable: bool = True


@dataclass(frozen=True)
class Cases:
    device: Device
    shape: Shape
    dtype: torch.dtype

    def __iter__(self) -> Iterator[Case]:
        shape, batch, prefill = self.shape, self.device.batch_size, self.device.batch_tokens
        hidden, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        yield self._linear("attention in", 1, hidden + 2 * keys, hidden)
        yield self._linear("MLP out", 1, hidden, shape.mlp)
        yield self._linear("head", 1, shape.vocabulary, hidden)
        yield from (self._linear("gated MLP", rows, 2 * shape.mlp, hidden, "silu") for rows in (1, batch, prefill))
        short = min(200, shape.context)
        for sizes in ((1, 1, short), (1, 1, shape.context), (batch, 1, short), (1, prefill, prefill)):
            yield self._attention(*sizes)
        for rows in (1, prefill):
            yield from self._row_ops(rows, hidden, keys)
        for rows in (1, batch):
            yield from self._logit_ops(rows)

    def _rows(self, *size: int) -> Tensor:
        return torch.randn(size, dtype=self.device.activation_dtype, device=self.device.place)

    def _count(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, dtype=torch.int32, device=self.device.place)

    def _copies(self, nbytes: int) -> range:
        return range(min(-(-self.shape.uncached // nbytes), _MOST_COPIES))

    def _matrix(self, ops: Ops, width: int, depth: int, gated: bool = False) -> Matrix:
        pool = (torch.randn(width + depth) / depth**0.5).to(self.dtype)
        return ops.pack(pool.as_strided((width, depth), (1, 1)).contiguous(), gated=gated)

    def _linear(self, name: str, rows: int, width: int, depth: int, activation: Activation = "none") -> Case:
        def prepare(ops: Ops) -> list[Callable[[], Tensor]]:
            matrices = [self._matrix(ops, width, depth, activation != "none") for _ in self._copies(nbytes)]
            return [partial(ops.linear, self._rows(rows, depth), matrix, activation) for matrix in matrices]

        nbytes = width * depth * self.dtype.itemsize
        return Case("linear", f"{name}, {rows} rows", nbytes, 2 * rows * width * depth, prepare)

    def _attention(self, count: int, queries: int, keys: int) -> Case:
        shape, blocks = self.shape, -(-keys // 16)
        width = shape.heads * shape.head_size

        def prepare(ops: Ops) -> list[Callable[[], Tensor]]:
            ones, size = self._count(count) * 0 + 1, (count * blocks, shape.kv_heads, 16, shape.head_size)
            listed = Sequences(ones * queries, ones * keys, self._count(count) * blocks, self._count(count * blocks))
            caches = [
                ops.allocate_cache(size, self.dtype) for _ in (self._copies(nbytes) if queries == 1 else range(1))
            ]
            for cache in caches:
                cache.keys.copy_(self._rows(*size))
                cache.values.copy_(self._rows(*size))
            rest = (ops.schedule(listed, count * queries), AttentionRule(shape.head_size**-0.5))
            return [partial(ops.attention, self._rows(count * queries, width), cache, *rest) for cache in caches]

        nbytes = 2 * count * keys * shape.kv_heads * shape.head_size * self.dtype.itemsize
        pairs = count * queries * (2 * keys - queries + 1) // 2
        return Case("attention", f"{count} x {queries} queries on {keys} keys", nbytes, 4 * pairs * width, prepare)

    def _row_ops(self, rows: int, hidden: int, keys: int) -> Iterator[Case]:
        shape, itemsize = self.shape, self.device.activation_dtype.itemsize
        x, update, qkv = (self._rows(rows, width) for width in (hidden, hidden, hidden + 2 * keys))
        index = self._count(rows)
        norm, table = Norm(self._rows(hidden).float(), None, 1e-5, False), self._rows(rows, shape.head_size).float()
        blocks = (-(-rows // 16), shape.kv_heads, 16, shape.head_size)
        calls: dict[str, tuple[int, Callable[[Ops], Callable[[], Tensor]]]] = {
            "embed": (2 * hidden, lambda ops: partial(ops.embed, index, self._matrix(ops, rows, hidden))),
            "add": (3 * hidden, lambda ops: partial(ops.add, x, update)),
            "norm": (4 * hidden, lambda ops: lambda: ops.add_norm(x, update, norm)[1]),
            "rotary": (
                2 * qkv.shape[1],
                lambda ops: partial(ops.rotary, qkv, index, index, table, ops.allocate_cache(blocks, self.dtype)),
            ),
            "gather": (2 * hidden, lambda ops: partial(ops.gather, x, index)),
        }
        for op, (values, bind) in calls.items():
            yield Case(op, f"{rows} rows", rows * values * itemsize, 0, partial(_repeated, bind))

    def _logit_ops(self, rows: int) -> Iterator[Case]:
        logits, tokens = self._rows(rows, self.shape.vocabulary) * 3, self._count(rows)
        edits = (np.zeros(rows + 1, np.int32), np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, np.bool_))

        def sample(settings: tuple[float, ...], ops: Ops) -> list[Callable[[], Tensor]]:
            return [partial(ops.sample, logits, SamplingBatch(np.array([settings] * rows, np.float64), *edits))]

        for name, settings in (("greedy", (0, 0, 1, 0, 1, 0)), ("top-p", (0.8, 0, 0.9, 0, 1, 0.5))):
            yield Case("sample", f"{name}, {rows} rows", logits.nbytes, 0, partial(sample, settings), capturable=False)
        yield Case(
            "score", f"top 5, {rows} rows", logits.nbytes, 0, lambda ops: [lambda: ops.score(logits, tokens, 5)[0]]
        )


def _repeated(bind: Callable[[Ops], Callable[[], Tensor]], ops: Ops) -> list[Callable[[], Tensor]]:
    """A single small kernel would time the launch of its graph."""
    return [bind(ops)] * _MOST_COPIES
