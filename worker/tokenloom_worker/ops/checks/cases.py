"""Each op at the sizes of a real model, with the bytes and the arithmetic that it cannot avoid."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom_worker.ops.adapters import NO_ADAPTER
from tokenloom_worker.ops.batch import SamplingBatch, Sequences, StateIndices
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.lone_site import Effect
from tokenloom_worker.ops.checks.pooling import packed_texts
from tokenloom_worker.ops.checks.probe import LatentSizes, Probe, Sizes
from tokenloom_worker.ops.checks.recurrent import random_convolution, random_scan
from tokenloom_worker.ops.codes import CodedMatrix, Codes, Coding, Remap, Rounding
from tokenloom_worker.ops.device import Device, Traits
from tokenloom_worker.ops.interface import (
    Activation,
    AttentionRule,
    ExpertGroup,
    Experts,
    ExpertWeight,
    HeadMatrices,
    Matrix,
    Norm,
    Ops,
    Routes,
    RoutingRule,
)
from tokenloom_worker.ops.pooling import PackedRule, PooledRows
from tokenloom_worker.ops.recurrent import ConvolutionShape, ScanShape
from tokenloom_worker.ops.scale_search import searched_coding
from tokenloom_worker.ops.state_slots import NO_SLOT

LORA_RANK = 16
EXPERTS, TOP_K = 32, 8  # each is half as wide as the model, as in Granite
_MOST_SCANNED = 256  # tokens, which the reference ops take one at a time
_MOST_COPIES = 16
_DISTINCT_ROWS = 256  # of a coded weight; drawing them all would take longer than timing them


def common_codings(traits: Traits) -> dict[str, Coding]:
    """What the usual values of `--quantize` come to on a device."""
    native = Rounding(torch.float8_e4m3fn) if torch.float8_e4m3fn in traits.fast_roundings else None
    return {
        "int8": Coding(8, rounding=traits.rounding_for(8)),
        "int4": searched_coding(4, traits.rounding_for(4)),
        "nf4": Coding(4, "nf4", group=64, rounding=traits.fine_rounding(Coding(4, "nf4"))),
        "bnb-int8": Coding(8, rounding=Rounding(outliers=6.0)),
        "w8a8": Coding(8, rounding=Rounding()),
        "fp8": Coding(8, "e4m3", rounding=native or traits.fine_rounding(Coding(8, "e4m3"))),
    }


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

    def probe(self, dtype: torch.dtype, block_size: int = 16) -> Probe:
        sizes = Sizes(self.heads * self.head_size, self.mlp, self.vocabulary)
        scan = ScanShape(self.heads, self.kv_heads, self.head_size, self.head_size, delta=True)
        return Probe(
            dtype,
            self.heads,
            self.kv_heads,
            self.head_size,
            self.head_size,
            self.context,
            sizes,
            block_size,
            max_lora_rank=LORA_RANK,
            experts=EXPERTS,
            top_k=TOP_K,
            expert_groups=(4, 2),
            latent=LatentSizes(4 * self.head_size, self.head_size, self.head_size, self.head_size // 2),
            convolution=ConvolutionShape(scan.input_width, 4),
            scan=scan,
            gates=True,
            pools=True,
        )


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
    probe: Probe  # that the device was opened with

    def __iter__(self) -> Iterator[Case]:
        shape, batch, prefill = self.shape, self.device.batch_size, self.device.batch_tokens
        hidden, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        yield self._linear("attention in", 1, hidden + 2 * keys, hidden)
        yield self._linear("MLP out", 1, hidden, shape.mlp)
        yield self._linear("head", 1, shape.vocabulary, hidden)
        yield from (self._linear("gated MLP", rows, 2 * shape.mlp, hidden, "silu") for rows in (1, batch, prefill))
        for name, coding in common_codings(self.device).items():
            yield from (self._coded_linear(name, coding, rows) for rows in (1, batch, prefill))
        yield from (self._experts(rows) for rows in (1, batch, prefill))
        for rows, adapters in ((1, 1), (batch, 0), (batch, min(batch, 64)), (prefill, 3)):
            yield self._adapt(rows, adapters, (hidden, keys, keys))
        yield from self.attention()
        yield from self._pooling_ops(4, prefill // 4)
        for runs, rows in ((1, 1), (batch, 1), (1, min(prefill, _MOST_SCANNED))):
            yield from self._recurrent(runs, rows)
        for rows in (1, prefill):
            yield from self._row_ops(rows, hidden, keys)
            yield from self._latent_ops(rows)
        for rows in (1, batch):
            yield from self._logit_ops(rows)

    def attention(self) -> Iterator[Case]:
        context, batch, prefill = self.shape.context, self.device.batch_size, self.device.batch_tokens
        for sizes in ((1, 1, min(200, context)), (1, 1, context), (batch, 1, min(200, context)), (1, prefill, prefill)):
            yield self._attention(*sizes)

    @property
    def _given(self) -> Inputs:
        return Inputs(self.probe, self.device.place, self.device.activation_dtype)

    def _rows(self, *size: int) -> Tensor:
        return torch.randn(size, dtype=self.device.activation_dtype, device=self.device.place)

    def _count(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, dtype=torch.int32, device=self.device.place)

    def _copies(self, nbytes: int) -> range:
        return range(min(-(-self.shape.uncached // nbytes), _MOST_COPIES))

    def _matrix(self, ops: Ops, width: int, depth: int, gated: bool = False) -> Matrix:
        pool = (torch.randn(width + depth) / depth**0.5).to(self.probe.dtype)
        return ops.pack(pool.as_strided((width, depth), (1, 1)).contiguous(), gated=gated)

    def _linear(self, name: str, rows: int, width: int, depth: int, activation: Activation = "none") -> Case:
        def prepare(ops: Ops) -> list[Callable[[], Tensor]]:
            matrices = [self._matrix(ops, width, depth, activation != "none") for _ in self._copies(nbytes)]
            return [partial(ops.linear, self._rows(rows, depth), matrix, activation) for matrix in matrices]

        nbytes = width * depth * self.probe.dtype.itemsize
        return Case("linear", f"{name}, {rows} rows", nbytes, 2 * rows * width * depth, prepare)

    def _codes(self, coding: Coding, width: int, depth: int) -> Codes:
        few, rows = self._given.codes(coding, _DISTINCT_ROWS, depth), torch.arange(width) % _DISTINCT_ROWS
        sides: dict[str, Any] = {name: side[rows] for name, side in few.sides.items()}
        return replace(few, codes=few.codes[rows], **sides)

    def _coded_linear(self, name: str, coding: Coding, rows: int) -> Case:
        width, depth = 2 * self.shape.mlp, self.shape.heads * self.shape.head_size

        def prepare(ops: Ops) -> list[Callable[[], Tensor]]:
            first = ops.pack_codes(self._codes(coding, width, depth), gated=True)
            matrices = [_copy(first) for _ in (self._copies(nbytes) if rows <= self.device.batch_size else range(1))]
            return [partial(ops.coded_linear, self._rows(rows, depth), matrix, "silu") for matrix in matrices]

        nbytes = self.device.packing.nbytes(width, depth, True, coding)
        return Case("coded_linear", f"{name} gated MLP, {rows} rows", nbytes, 2 * rows * width * depth, prepare)

    def _experts(self, rows: int) -> Case:
        hidden, pairs = self.shape.heads * self.shape.head_size, rows * TOP_K

        def group(ops: Ops, width: int, depth: int, gated: bool) -> ExpertGroup:
            first = self._matrix(ops, width, depth, gated)
            return ops.group_experts([ExpertWeight(replace(first, data=first.data.clone())) for _ in range(EXPERTS)])

        def prepare(ops: Ops) -> list[Callable[[], Tensor]]:
            experts = Experts(group(ops, hidden, hidden, True), group(ops, hidden, hidden // 2, False), "silu", True)
            x, weights = self._rows(rows, hidden), self._rows(rows, TOP_K).float()
            # Tokens take the experts in turn, and each call goes on where the last one stopped.
            turns = (self._count(first, first + pairs).view(rows, -1) % EXPERTS for first in range(0, EXPERTS, pairs))
            return [partial(ops.mix_experts, x, Routes(chosen, weights), experts) for chosen in turns]

        weights = 3 * hidden * hidden // 2
        nbytes = min(pairs, EXPERTS) * weights * self.probe.dtype.itemsize
        return Case("mix_experts", f"{TOP_K} of {EXPERTS}, {rows} rows", nbytes, 2 * pairs * weights, prepare)

    def _adapt(self, rows: int, adapters: int, widths: tuple[int, ...]) -> Case:
        depth, given = widths[0], self._given

        def prepare(ops: Ops) -> list[Callable[[], Tensor]]:
            # UP is 0, or each call would change the result of the next.
            loras = [given.lora(width, depth, LORA_RANK) for width in widths]
            site = given.site(widths, *[Effect([replace(each, up=each.up * 0) for each in loras])] * max(adapters, 1))
            slots = self._count(rows) * adapters // rows if adapters else self._count(rows) * 0 + NO_ADAPTER
            call = partial(ops.adapt, self._rows(rows, sum(widths)), self._rows(rows, depth), slots)
            copies = self._copies(site.pool.nbytes if rows <= self.device.batch_size else self.shape.uncached)
            return [partial(call, replace(site, pool=site.pool.clone())) for _ in copies]

        weights, used = LORA_RANK * (len(widths) * depth + sum(widths)), rows if adapters else 0
        nbytes = adapters * weights * self.probe.dtype.itemsize
        nbytes += used * (depth + 2 * sum(widths)) * self.device.activation_dtype.itemsize
        size = f"attention in, {adapters} of rank {LORA_RANK}, {rows} rows"
        return Case("adapt", size, nbytes, 2 * used * weights, prepare)

    def _attention(self, count: int, queries: int, keys: int) -> Case:
        shape, kind, blocks = self.shape, self.probe.cache, -(-keys // self.probe.block_size)
        width = shape.heads * shape.head_size

        def prepare(ops: Ops) -> list[Callable[[], Tensor]]:
            ones = self._count(count) * 0 + 1
            listed = Sequences(ones * queries, ones * keys, self._count(count) * blocks, self._count(count * blocks))
            caches = [
                self._given.cache(ops, count * blocks) for _ in (self._copies(nbytes) if queries == 1 else range(1))
            ]
            rest = (ops.schedule(listed, count * queries), AttentionRule(shape.head_size**-0.5))
            return [partial(ops.attention, self._rows(count * queries, width), cache, *rest) for cache in caches]

        nbytes = count * keys * shape.kv_heads * kind.head_bytes(shape.head_size)
        pairs = count * queries * (2 * keys - queries + 1) // 2
        stored = {torch.int16: "int16 ", torch.int8: "int8 ", torch.float8_e4m3fn: "fp8 "}.get(kind.dtype, "")
        size = f"{count} x {queries} queries on {keys} {'static ' * kind.static}{stored}keys"
        return Case("attention", size, nbytes, 4 * pairs * width, prepare)

    def _recurrent(self, runs: int, rows: int) -> Iterator[Case]:
        assert self.probe.convolution
        assert self.probe.scan
        convolution, rule = (
            random_convolution(self._given, self.probe.convolution),
            random_scan(self._given, self.probe.scan),
        )
        tokens, slots = self._count(runs * rows), self._count(runs)
        writes = torch.where(tokens % rows == rows - 1, tokens // rows, NO_SLOT)
        indices, x = (
            StateIndices(slots * rows, slots * 0 + rows, slots, writes),
            self._rows(runs * rows, rule.shape.input_width),
        )

        def case(op: str, shape: tuple[int, ...], operations: int, *arguments: object) -> Case:
            def prepare(ops: Ops) -> list[Callable[[], Tensor]]:
                return [partial(getattr(ops, op), x, *arguments, torch.zeros(runs, *shape, device=x.device), indices)]

            floats = runs * math.prod(shape)
            size = f"{runs} x {rows} tokens"
            return Case(op, size, 8 * floats + x.nbytes, operations * rows * floats, prepare, capturable=False)

        yield case("convolve", convolution.shape.state, 2, convolution)
        yield case("scan", rule.shape.state, 7, x, rule)

    def _row_ops(self, rows: int, hidden: int, keys: int) -> Iterator[Case]:
        shape, itemsize = self.shape, self.device.activation_dtype.itemsize
        x, update, qkv = (self._rows(rows, width) for width in (hidden, hidden, hidden + 2 * keys))
        index, logits = self._count(rows), self._rows(rows, EXPERTS)
        norm, table = Norm(self._rows(hidden).float(), None, 1e-5, False), self._rows(rows, shape.head_size).float()
        blocks = -(-rows // self.probe.block_size)
        codes = self._codes(common_codings(self.device)["int8"], rows, hidden)
        remap = Remap(torch.randperm(hidden).int().to(x.device), norm.weight, norm.weight)
        calls: dict[str, tuple[int, Callable[[Ops], Callable[[], Tensor]]]] = {
            "embed": (2 * hidden, lambda ops: partial(ops.embed, index, self._matrix(ops, rows, hidden))),
            "coded_embed": (hidden, lambda ops: partial(ops.coded_embed, index, ops.pack_codes(codes))),
            "remap": (2 * hidden, lambda ops: partial(ops.remap, x, remap)),
            "activate": (
                3 * shape.mlp,
                lambda ops: partial(ops.activate, self._rows(rows, 2 * shape.mlp), "silu", True),
            ),
            "add": (3 * hidden, lambda ops: partial(ops.add, x, update)),
            "gate": (3 * hidden, lambda ops: partial(ops.gate, x, update, 0, "silu")),
            "scale": (2 * hidden, lambda ops: partial(ops.scale, x, 0.5, 30.0)),
            "route": (EXPERTS, lambda ops: lambda: ops.route(logits, RoutingRule(TOP_K, True)).weights),
            "norm": (4 * hidden, lambda ops: lambda: ops.add_norm(x, update, norm)[1]),
            "rotary": (
                2 * qkv.shape[1],
                lambda ops: partial(ops.rotary, qkv, index, index, table, self._given.cache(ops, blocks)),
            ),
            "gather": (2 * hidden, lambda ops: partial(ops.gather, x, index)),
        }
        for op, (values, bind) in calls.items():
            yield Case(op, f"{rows} rows", rows * values * itemsize, 0, partial(_repeated, bind))

    def _latent_ops(self, rows: int) -> Iterator[Case]:
        sizes, heads, index = self.probe.latent, self.shape.heads, self._count(rows)
        assert sizes is not None
        queries, absorbed = self._rows(rows, heads * (sizes.key + sizes.rotary)), self._rows(rows, heads * sizes.latent)
        keys, table = self._rows(rows, sizes.latent + sizes.rotary), self._rows(rows, sizes.rotary).float()

        def multiply(ops: Ops) -> Callable[[], Tensor]:
            group = ops.group_experts([ExpertWeight(self._matrix(ops, sizes.latent, sizes.key)) for _ in range(heads)])
            return partial(ops.linear_heads, queries, HeadMatrices(group, sizes.key))

        def rotate(ops: Ops) -> Callable[[], Tensor]:
            cache = self._given.latent_cache(ops, -(-rows // self.probe.block_size))
            return partial(ops.latent_rotary, absorbed, queries, keys, index, index, table, cache)

        weights, size = heads * sizes.latent * sizes.key, f"{rows} rows"
        yield Case(
            "linear_heads", size, weights * self.probe.dtype.itemsize, 2 * rows * weights, partial(_repeated, multiply)
        )
        yield Case("latent_rotary", size, 2 * (heads + 1) * keys.nbytes, 0, partial(_repeated, rotate))

    def _pooling_ops(self, count: int, length: int) -> Iterator[Case]:
        shape, size = self.shape, f"{count} texts of {length} tokens"
        hidden, texts = shape.heads * shape.head_size, packed_texts(self._given, [length] * count)
        qkv = self._rows(count * length, hidden + 2 * shape.kv_heads * shape.head_size)
        rule, x = PackedRule(shape.heads, shape.head_size, shape.head_size**-0.5), self._rows(len(qkv), hidden)
        rows = PooledRows(texts.starts, texts.lengths, torch.zeros_like(texts.starts))

        def attend(ops: Ops) -> list[Callable[[], Tensor]]:
            return [partial(ops.packed_attention, qkv, None, None, texts, rule)]

        yield Case("packed_attention", size, qkv.nbytes, 4 * len(qkv) * length * hidden, attend, capturable=False)
        yield Case("pool", size, x.nbytes, 0, lambda ops: [partial(ops.pool, x, rows, ("mean",))], capturable=False)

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


def _copy(matrix: CodedMatrix) -> CodedMatrix:
    return replace(matrix, tensors={name: tensor.clone() for name, tensor in matrix.tensors.items()})


def _repeated(bind: Callable[[Ops], Callable[[], Tensor]], ops: Ops) -> list[Callable[[], Tensor]]:
    """A single small kernel would time the launch of its graph."""
    return [bind(ops)] * _MOST_COPIES
