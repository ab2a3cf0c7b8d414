"""The ops on the C++ kernels."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenloom_worker.ops.adapters import Site
from tokenloom_worker.ops.batch import SamplingBatch, Scores, Sequences, StateIndices
from tokenloom_worker.ops.codes import BFLOAT16, FINE, LARGEST, SPAN, SPLIT, CodedMatrix, Codes, Remap
from tokenloom_worker.ops.cpu import _native
from tokenloom_worker.ops.cpu.arena import Arena
from tokenloom_worker.ops.cpu.packing import pack_coded_panels, pack_panels
from tokenloom_worker.ops.cpu.tape import Eager, Recording, Tape
from tokenloom_worker.ops.interface import (
    Activation,
    AttentionRule,
    ExpertAdapters,
    ExpertGroup,
    Experts,
    ExpertWeight,
    GateFunction,
    HeadMatrices,
    Inputs,
    LayerCache,
    Matrix,
    Norm,
    Routes,
    RoutingRule,
)
from tokenloom_worker.ops.pooling import PackedRule, PackedTexts, PooledRows, PoolingMode
from tokenloom_worker.ops.recurrent import Convolution, Scan
from tokenloom_worker.ops.reference.experts import mix_experts
from tokenloom_worker.ops.reference.latent import linear_heads
from tokenloom_worker.ops.reference.ops import ReferenceOps

PANEL_OPS = {"embed", "linear", "coded_embed", "coded_linear"}  # they fall back together, so a model has one layout
_STEPS = {None: "none", FINE: "fine", SPLIT: "split", BFLOAT16: "bfloat16"}
# For each byte of a mask, what its eight logits gain.
_MASKED = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.float32(0), np.float32(-np.inf))


class CpuOps:
    """The ops named in `fallbacks` run as their reference ops, in a recording too.

    With `rounds`, activations are rounded to 16 bits where they meet 16-bit weights. A matrix unit takes bfloat16, in
    attention too. Otherwise they become integers, and the weights are held as native/kernels/words.h says.
    """

    def __init__(self, machine: _native.Machine, fallbacks: Collection[str] = (), rounds: bool = False) -> None:
        self.machine, self._rounds = machine, rounds
        self._reference = ReferenceOps(torch.device("cpu"), torch.float32)
        self._fallbacks = set(fallbacks)
        if self._fallbacks & PANEL_OPS:
            self._fallbacks |= PANEL_OPS
        self._arena, self._cache_arena = Arena(), Arena()  # apart, so that a trial's cache is given back
        self._tape: Tape = Eager(machine)

    def holds_words(self, dtype: torch.dtype) -> bool:
        return self._rounds and (dtype == torch.float16 or (dtype == torch.bfloat16 and not self.machine.has_unit))

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        if "linear" in self._fallbacks:
            return self._reference.pack(weight, bias, gated)
        matrix = pack_panels(weight, bias, gated, self.machine.panel_width, self._arena)
        if not self.holds_words(weight.dtype) or matrix.depth % SPAN:
            return matrix
        scales = torch.empty(len(matrix.data), 1, self.machine.panel_width)
        program = _native.Program(self.machine)
        program.make_words(matrix.data, scales)
        program.run()
        return replace(matrix, data=matrix.data.view(torch.int16), scales=scales)

    def pack_codes(self, codes: Codes, bias: Tensor | None = None, gated: bool = False) -> CodedMatrix:
        if "linear" in self._fallbacks:
            return self._reference.pack_codes(codes, bias, gated)
        return pack_coded_panels(codes, bias, gated, self.machine.panel_width, self._arena)

    def group_experts(self, weights: Sequence[ExpertWeight]) -> ExpertGroup:
        return self._reference.group_experts(weights)

    def allocate_cache(
        self,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        static_scales: Tensor | None = None,
        latent: int | None = None,
    ) -> LayerCache:
        blocks, heads, block_size, head_size = shape
        keys = self._cache_arena.zeros((blocks, heads, head_size, block_size), dtype)
        dynamic = dtype in LARGEST and static_scales is None
        steps = self._cache_arena.zeros((blocks, heads, 2, block_size), torch.float32) if dynamic else None
        static_scales = None if static_scales is None else static_scales.contiguous()
        values = keys.mT[..., :latent] if latent else self._cache_arena.zeros(shape, dtype)
        return LayerCache(keys.mT, values, steps, static_scales, latent=latent)

    def allocate_words(self, count: int) -> Tensor:
        return Arena().zeros((count,), torch.int32)

    def embed(self, ids: Tensor, table: Matrix, residual: Tensor | None = None) -> Tensor:
        op, weight = ("embed", table.data) if table.scales is None else ("coded_embed", _words(table))
        native = (ids, weight, table.width, residual)
        return self._call(op, ids, table.depth, native, (ids, table, residual))

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        return self._call("add", x, x.shape[1], (x, update), (x, update))

    def scale(self, x: Tensor, factor: float, cap: float | None = None) -> Tensor:
        return self._call("scale", x, x.shape[1], (x, float(factor), float(cap or 0)), (x, factor, cap))

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        native = (x, norm.weight, norm.bias, norm.eps, norm.center, norm.head_size or x.shape[1])
        return self._call("norm", x, x.shape[1], native, (x, norm))

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        total = self.add(x, update)
        return total, self.norm(total, norm)

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation = "none", residual: Tensor | None = None
    ) -> Tensor:
        rest, on_reference = (
            (matrix.bias, _native.Activation[activation], matrix.gated, residual),
            (x, matrix, activation, residual),
        )
        if matrix.scales is None:
            return self._call("linear", x, matrix.width, (x, matrix.data, *rest, self._rounds), on_reference)
        return self._call("coded_linear", x, matrix.width, (x, _words(matrix), *rest), on_reference)

    def coded_embed(self, ids: Tensor, table: CodedMatrix, residual: Tensor | None = None) -> Tensor:
        native = (ids, self._coded(table), table.width, residual)
        return self._call("coded_embed", ids, table.depth, native, (ids, table, residual))

    def coded_linear(
        self, x: Tensor, matrix: CodedMatrix, activation: Activation = "none", residual: Tensor | None = None
    ) -> Tensor:
        bias = matrix.tensors.get("bias")
        native = (x, self._coded(matrix), bias, _native.Activation[activation], matrix.gated, residual)
        return self._call("coded_linear", x, matrix.width, native, (x, matrix, activation, residual))

    def remap(self, x: Tensor, remap: Remap) -> Tensor:
        return self._call("remap", x, len(remap.order), (x, remap.order, remap.shift, remap.factor), (x, remap))

    def adapt(self, y: Tensor, x: Tensor | None, slots: Tensor, site: Site) -> Tensor:
        if "adapt" in self._fallbacks:
            self._tape.add_torch(self._reference.adapt, (y, x, slots, site), y)
            return y
        inputs = (x, None) if site.first is None else (None, x)
        self._tape.add_native("adapt", y, (y, *inputs, slots, _site(site)))
        return y

    def activate(self, y: Tensor, activation: Activation, gated: bool) -> Tensor:
        native = (y, _native.Activation[activation], gated)
        return self._call("activate", y, y.shape[1] // (2 if gated else 1), native, (y, activation, gated))

    def route(self, logits: Tensor, rule: RoutingRule) -> Routes:
        routes = Routes(self._tape.output(logits, rule.top_k, torch.int32), self._tape.output(logits, rule.top_k))
        if "route" in self._fallbacks:
            self._tape.add_torch(lambda rows: self._reference.route(rows, rule).experts, (logits,), routes.experts)
            self._tape.add_torch(lambda rows: self._reference.route(rows, rule).weights, (logits,), routes.weights)
        elif grouped := rule.grouped:
            groups = (grouped.bias, grouped.groups, grouped.chosen_groups)
            self._tape.add_native(
                "route_in_groups", logits, (logits, *groups, rule.renormalize, float(rule.scale), *routes)
            )
        else:
            self._tape.add_native("route", logits, (logits, rule.renormalize, float(rule.scale), *routes))
        return routes

    def scale_routes(self, routes: Routes, scales: Tensor) -> Routes:
        out = self._tape.output(routes.weights, routes.weights.shape[1])
        if "route" in self._fallbacks:
            self._tape.add_torch(lambda given: self._reference.scale_routes(given, scales).weights, (routes,), out)
        else:
            self._tape.add_native("scale_routes", out, (*routes, scales, out))
        return Routes(routes.experts, out)

    def mix_experts(
        self, x: Tensor, routes: Routes, experts: Experts, adapters: ExpertAdapters | None = None
    ) -> Tensor:
        out = self._tape.output(x, experts.mlp_out.weights[0].matrix.width)
        if self._fallbacks & {"mix_experts", "linear"}:  # it then runs on the dense ops, which know the layout
            self._tape.add_torch(partial(mix_experts, self), (x, routes, experts, adapters), out)
            return out
        groups = (experts.first, self._group(experts.mlp_in), self._group(experts.mlp_out))
        adapted = (adapters.slots, _site(adapters.mlp_in), _site(adapters.mlp_out)) if adapters else (None,) * 3
        native = (x, *routes, *groups, _native.Activation[experts.activation], experts.gated, *adapted, out)
        self._tape.add_native("mix_experts", x, native)
        return out

    def rotary(
        self, qkv: Tensor, positions: Tensor | None, slots: Tensor | None, table: Tensor | None, cache: LayerCache
    ) -> Tensor:
        _, kv_heads, _, head_size = cache.keys.shape
        native = (qkv, positions, slots, table, _arrays(cache))
        width = qkv.shape[1] - (0 if slots is None else 2 * kv_heads * head_size)
        return self._call("rotary", qkv, width, native, (qkv, positions, slots, table, cache))

    def linear_heads(
        self, x: Tensor, matrices: HeadMatrices, slots: Tensor | None = None, site: Site | None = None
    ) -> Tensor:
        weights = matrices.group.weights
        out = self._tape.output(x, len(weights) * weights[0].matrix.width)
        if self._fallbacks & {"linear_heads", "linear"}:  # as for experts
            self._tape.add_torch(partial(linear_heads, self), (x, matrices, slots, site), out)
        else:
            native = (x, self._group(matrices.group), matrices.inputs, slots, site and _site(site), out)
            self._tape.add_native("linear_heads", x, native)
        return out

    def latent_rotary(
        self,
        absorbed: Tensor,
        queries: Tensor,
        keys: Tensor,
        positions: Tensor | None,
        slots: Tensor,
        table: Tensor,
        cache: LayerCache,
    ) -> Tensor:
        given = (absorbed, queries, keys, positions, slots, table)
        width = absorbed.shape[1] // cache.values.shape[3] * cache.keys.shape[3]
        return self._call("latent_rotary", keys, width, (*given, _arrays(cache)), (*given, cache))

    def schedule(self, sequences: Sequences, tokens: int) -> Sequences:
        return sequences

    def attention(self, queries: Tensor, cache: LayerCache, sequences: Sequences, rule: AttentionRule) -> Tensor:
        native = (
            rule.sinks,
            queries,
            _arrays(cache),
            *sequences[:4],
            None if rule.causal else sequences.bidirectional_counts,
            rule.scale,
            rule.window,
            rule.slopes,
            rule.cap or 0.0,
            self._rounds,
        )
        on_reference = (queries, cache, sequences, rule)
        width = queries.shape[1] // cache.keys.shape[3] * cache.values.shape[3]
        return self._call("attention", queries, width, native, on_reference, sequences.query_counts)

    def packed_attention(
        self, qkv: Tensor, positions: Tensor | None, table: Tensor | None, texts: PackedTexts, rule: PackedRule
    ) -> Tensor:
        scores = (float(rule.scale), rule.causal, rule.window, float(rule.cap or 0), rule.biases)
        native = (qkv, texts.starts, texts.lengths, positions, table, rule.head_size, *scores)
        on_reference = (qkv, positions, table, texts, rule)
        return self._call("packed_attention", qkv, rule.heads * rule.head_size, native, on_reference, texts.starts)

    def pool(self, x: Tensor, rows: PooledRows, modes: Sequence[PoolingMode]) -> Tensor:
        native = (x, *rows, [_native.PoolingMode[mode] for mode in modes])
        return self._call("pool", rows.starts, len(modes) * x.shape[1], native, (x, rows, modes))

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, indices: StateIndices) -> Tensor:
        shape, activation = convolution.shape, _native.Activation["silu" if convolution.silu else "none"]
        native = (x, convolution.weight, convolution.bias, activation, shape.gated, states.flatten(1), *indices)
        return self._call("convolve", x, shape.channels, native, (x, convolution, states, indices), indices.reads)

    def scan(self, x: Tensor, controls: Tensor, rule: Scan, states: Tensor, indices: StateIndices) -> Tensor:
        shape, by_head = rule.shape, (rule.rates, rule.step_bias, rule.skip)
        native = (x, controls, shape.key_heads, shape.key_size, *by_head, *rule.step_limit, states.flatten(1), *indices)
        return self._call("scan", x, shape.value_width, native, (x, controls, rule, states, indices), indices.reads)

    def gate(self, x: Tensor, gates: Tensor, first: int, function: GateFunction) -> Tensor:
        activation = _native.Activation["none" if function == "sigmoid" else function]
        native = (x, gates, first, activation, function == "sigmoid")
        return self._call("gate", x, x.shape[1], native, (x, gates, first, function))

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return self._call("join", parts[0], sum(part.shape[1] for part in parts), (tuple(parts),), (tuple(parts),))

    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._call("gather", rows, x.shape[1], (x, rows), (x, rows))

    def call(self, function: Callable[..., Tensor], width: int, *inputs: Tensor) -> Tensor:
        out = self._tape.output(inputs[0], width)
        self._tape.add_torch(function, inputs, out)
        return out

    # These two run in every step and are never recorded. Arrays cross into C++ faster than tensors.

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        if "sample" in self._fallbacks:
            return self._reference.sample(logits, batch)
        tokens = np.empty(len(batch.settings), np.int32)
        edits = (batch.edit_starts, batch.edit_ids, batch.edit_offsets, batch.edit_repeated)
        values = logits.numpy()
        if batch.masks is not None:  # in numpy, since torch would wake threads of its own
            offsets = _MASKED.take(batch.masks.view(np.uint8), 0).reshape(len(values), -1)[:, : values.shape[1]]
            values = np.add(offsets, values, out=offsets)
        program = _native.Program(self.machine)
        program.sample(values, batch.settings, *edits, tokens)
        program.run()
        return torch.from_numpy(tokens)

    def score(self, logits: Tensor, tokens: Tensor, alternatives: int) -> Scores:
        if "score" in self._fallbacks:
            return self._reference.score(logits, tokens, alternatives)
        shape = (len(tokens), alternatives)
        results = (np.empty(shape[0], np.float32), np.empty(shape, np.int32), np.empty(shape, np.float32))
        program = _native.Program(self.machine)
        program.score(logits.numpy(), tokens.numpy(), *results)
        program.run()
        return Scores(*map(torch.from_numpy, results))

    def record(self, function: Callable[[Inputs], Tensor], largest: Inputs) -> Callable[[Inputs], Tensor]:
        eager, recording = self._tape, Recording(self.machine)
        self._tape = recording
        try:
            return recording.capture(function, largest)
        finally:
            self._tape = eager

    def _coded(self, matrix: CodedMatrix) -> _native.CodedWeight | None:
        if "linear" in self._fallbacks:
            return None
        coding, tensors, rounding = matrix.coding, matrix.tensors, matrix.coding.rounding
        steps = _native.Steps[rounding.steps if rounding and rounding not in _STEPS else _STEPS[rounding]]
        numbers = (float(tensors.get("input_step", 0)), float((rounding and rounding.outliers) or 0))
        return _native.CodedWeight(
            *(tensors["codes"], _blocks(matrix) if coding.blocked else tensors["scales"], tensors.get("zeros")),
            np.array(coding.codebook, np.float32),
            *(coding.bits, _native.Levels[coding.levels if coding.levels in ("integer", "e4m3") else "codebook"]),
            *(coding.group or 0, _native.Rounding(steps, *numbers)),
        )

    def _group(self, group: ExpertGroup) -> _native.ExpertGroup:
        matrices = []
        for matrix, remap in group.weights:
            arrays = remap and _native.RemapArrays(remap.order, remap.shift, remap.factor)
            if isinstance(matrix, CodedMatrix):
                matrices.append(_native.ExpertMatrix(None, self._coded(matrix), matrix.tensors.get("bias"), arrays))
            elif matrix.scales is None:
                matrices.append(_native.ExpertMatrix(matrix.data, None, matrix.bias, arrays))
            else:
                matrices.append(_native.ExpertMatrix(None, _words(matrix), matrix.bias, arrays))
        first = group.weights[0].matrix
        return _native.ExpertGroup(matrices, first.width, first.depth, first.gated, self._rounds)

    def _call(
        self,
        op: str,
        like: Tensor,  # has as many rows as the result
        width: int,
        native: Sequence[object],
        on_reference: Sequence[object],
        counted: Tensor | None = None,  # what the kernel loops over, if not the result's rows
    ) -> Tensor:
        out = self._tape.output(like, width)
        if op in self._fallbacks:
            self._tape.add_torch(getattr(self._reference, op), on_reference, out)
        else:
            self._tape.add_native(op, like if counted is None else counted, (*native, out))
        return out


def _words(matrix: Matrix) -> _native.CodedWeight:
    assert matrix.scales is not None
    coding = (16, _native.Levels["integer"], 0, _native.Rounding(_native.Steps["run"], 0.0, 0.0))
    return _native.CodedWeight(matrix.data.view(torch.uint8), matrix.scales, None, np.zeros(16, np.float32), *coding)


def _blocks(matrix: CodedMatrix) -> "_native.BlockArrays":
    coding, supers = matrix.coding, map(matrix.tensors.get, ("super_scales", "super_mins"))
    scale_type = _native.ScaleType[str(coding.scale_dtype).removeprefix("torch.")]
    return _native.BlockArrays(scale_type, coding.mins, *supers, coding.super_group or 0)


def _site(site: Site) -> _native.AdapterSite:
    kind = torch.empty(1, dtype=site.dtype)
    return _native.AdapterSite(site.pool, site.entries, kind, list(site.widths), site.first or 0)


def _arrays(cache: LayerCache) -> _native.CacheArrays:
    keys, values = (
        each.view(torch.uint8) if each.dtype == torch.float8_e4m3fn else each for each in (cache.keys, cache.values)
    )
    return _native.CacheArrays(keys.mT, values, cache.token_scales, cache.static_scales)
