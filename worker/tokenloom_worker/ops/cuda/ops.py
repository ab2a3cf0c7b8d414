"""The ops on the Triton kernels and cuBLAS. None of them waits for the GPU."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.adapters import Site
from tokenloom_worker.ops.batch import SamplingBatch, Scores, Sequences, StateIndices
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.codes import ALIGNED, CodedMatrix, Codes, Remap, round_up
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.kernels import activation as activations
from tokenloom_worker.ops.cuda.kernels import (
    adapters,
    coded_inputs,
    latent,
    matmul,
    recurrent,
    rotary,
    routing,
    sampling,
    scoring,
)
from tokenloom_worker.ops.cuda.kernels import norm as norms
from tokenloom_worker.ops.cuda.kernels.attention import Attention
from tokenloom_worker.ops.cuda.kernels.coded_embed import look_up
from tokenloom_worker.ops.cuda.kernels.coded_layout import pack_chunks
from tokenloom_worker.ops.cuda.kernels.coded_matmul import coded_matmul
from tokenloom_worker.ops.cuda.kernels.experts import linear_heads, mix_experts, with_table
from tokenloom_worker.ops.cuda.kernels.packed_attention import packed_attention
from tokenloom_worker.ops.device import Queue
from tokenloom_worker.ops.interface import (
    Activation,
    AttentionRule,
    ExpertAdapters,
    ExpertGroup,
    Experts,
    ExpertWeight,
    GateFunction,
    HeadMatrices,
    LayerCache,
    Matrix,
    Norm,
    Routes,
    RoutingRule,
)
from tokenloom_worker.ops.pooling import PackedRule, PackedTexts
from tokenloom_worker.ops.recurrent import Convolution, Scan
from tokenloom_worker.ops.reference.ops import ReferenceOps
from tokenloom_worker.ops.reference.pooling import split_heads

CODED_OPS = ("coded_embed", "coded_linear")  # they share a layout, and so fall back together
_METHODS = {
    "norm": ("norm", "add_norm"),
    "attention": ("schedule", "attention"),
    **dict.fromkeys(CODED_OPS, ("pack_codes", *CODED_OPS)),
}


class CudaOps(ReferenceOps):
    """Lookups and plain sums are single torch kernels already, and are inherited."""

    def __init__(self, place: torch.device, queue: Queue, probe: Probe, chip: Chip, invariant: bool = False) -> None:
        super().__init__(place, probe.dtype)
        self._queue = queue
        self._chip = chip
        self._invariant = invariant
        self._attention = Attention(probe, chip, invariant)

    def fall_back(self, ops: Collection[str]) -> None:
        """From now on these run as their reference ops."""
        reference = ReferenceOps(self._place, self._dtype)
        for method in (method for op in ops for method in _METHODS.get(op, (op,))):
            setattr(self, method, getattr(reference, method))
        if {"mix_experts", *CODED_OPS} & {*ops}:  # it then runs on the dense ops, which know the weights' layout
            self.mix_experts = partial(ReferenceOps.mix_experts, self)  # type: ignore[method-assign]
        if {"linear_heads", *CODED_OPS} & {*ops}:
            self.linear_heads = partial(ReferenceOps.linear_heads, self)  # type: ignore[method-assign]

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        halves, depth = 1 + gated, weight.shape[1]
        width = len(weight) // halves
        padded = round_up(width, ALIGNED)
        data = torch.zeros((halves, padded, depth), dtype=weight.dtype, device=self._place)
        for half, rows in zip(data, weight.split(width), strict=True):
            half[:width].copy_(rows)
        if bias is not None:
            bias = (
                functional.pad(bias.reshape(halves, width), (0, padded - width)).flatten().to(self._place, self._dtype)
            )
        return Matrix(data.flatten(0, 1), bias, width, depth, gated)

    def pack_codes(self, codes: Codes, bias: Tensor | None = None, gated: bool = False) -> CodedMatrix:
        tensors = pack_chunks(codes, None if bias is None else bias.to(self._dtype), gated)
        return self._place_codes(codes, tensors, gated)

    def group_experts(self, weights: Sequence[ExpertWeight]) -> ExpertGroup:
        return with_table(super().group_experts(weights))

    def scale(self, x: Tensor, factor: float, cap: float | None = None) -> Tensor:
        return activations.scale(x, factor, cap)

    def route(self, logits: Tensor, rule: RoutingRule) -> Routes:
        return routing.route(logits, rule)

    def mix_experts(
        self, x: Tensor, routes: Routes, experts: Experts, adapters: ExpertAdapters | None = None
    ) -> Tensor:
        return mix_experts(x, routes, experts, adapters, self._chip, self._invariant)

    def coded_embed(self, ids: Tensor, table: CodedMatrix, residual: Tensor | None = None) -> Tensor:
        return look_up(ids, table, residual, self._dtype)

    def coded_linear(
        self, x: Tensor, matrix: CodedMatrix, activation: Activation = "none", residual: Tensor | None = None
    ) -> Tensor:
        return coded_matmul(x, matrix, activation, residual, self._chip, self._invariant)

    def remap(self, x: Tensor, remap: Remap) -> Tensor:
        return coded_inputs.remap(x, remap)

    def adapt(self, y: Tensor, x: Tensor | None, slots: Tensor, site: Site) -> Tensor:
        return adapters.adapt(y, x, slots, site, self._chip)

    def activate(self, y: Tensor, activation: Activation, gated: bool) -> Tensor:
        return activations.activate(y, y.shape[1] // (1 + gated), activation, gated, None)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return norms.norm_heads(x, norm, norm.head_size) if norm.head_size else norms.add_norm(x, None, norm)[1]

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return norms.add_norm(x, update, norm)

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation = "none", residual: Tensor | None = None
    ) -> Tensor:
        y = (matmul.matmul if self._invariant else functional.linear)(x, matrix.data, matrix.bias)
        if matrix.gated or activation != "none" or residual is not None:
            return activations.activate(y, matrix.width, activation, matrix.gated, residual)
        return y if y.shape[1] == matrix.width else y[:, : matrix.width]

    def rotary(
        self, qkv: Tensor, positions: Tensor | None, slots: Tensor | None, table: Tensor | None, cache: LayerCache
    ) -> Tensor:
        return rotary.rotary(qkv, positions, slots, table, cache)

    def linear_heads(
        self, x: Tensor, matrices: HeadMatrices, slots: Tensor | None = None, site: Site | None = None
    ) -> Tensor:
        return linear_heads(x, matrices, slots, site, self._chip, self._invariant)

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
        return latent.latent_rotary(absorbed, queries, keys, positions, slots, table, cache)

    def schedule(self, sequences: Sequences, tokens: int) -> Sequences:
        return self._attention.schedule(sequences, tokens)

    def attention(self, queries: Tensor, cache: LayerCache, sequences: Sequences, rule: AttentionRule) -> Tensor:
        return self._attention(queries, cache, sequences, rule)

    def packed_attention(
        self, qkv: Tensor, positions: Tensor | None, table: Tensor | None, texts: PackedTexts, rule: PackedRule
    ) -> Tensor:
        return packed_attention(*split_heads(self, qkv, positions, table, rule), texts, rule)

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, indices: StateIndices) -> Tensor:
        return recurrent.convolve(x, convolution, states, indices)

    def scan(self, x: Tensor, controls: Tensor, rule: Scan, states: Tensor, indices: StateIndices) -> Tensor:
        return recurrent.scan(x, controls, rule, states, indices)

    def gate(self, x: Tensor, gates: Tensor, first: int, function: GateFunction) -> Tensor:
        return activations.gate(x, gates, first, function)

    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        (rows, vocabulary), place = logits.shape, self._place
        floats = (batch.settings.astype(np.float32).ravel(), batch.edit_offsets)
        columns = [column.view(np.int32) for column in floats] + [
            batch.edit_starts,
            batch.edit_ids,
            batch.edit_repeated,
        ]
        joined = torch.empty(sum(map(len, columns)), dtype=torch.int32, device=place)
        self._queue.upload(np.concatenate(columns, dtype=np.int32), joined)
        settings, offsets, starts, ids, repeated = joined.split_with_sizes([len(column) for column in columns])
        settings = settings.view(torch.float32)
        # Edits go to a copy. The logits' type decides the order of the sums, so invariance needs one type for all.
        if len(ids) or self._invariant or batch.masks is not None:
            room = torch.empty((rows, round_up(vocabulary, ALIGNED)), dtype=torch.float32, device=place)
            logits = room[:, :vocabulary].copy_(logits)
        if batch.masks is not None:
            words = torch.empty(batch.masks.size, dtype=torch.int32, device=place)
            self._queue.upload(batch.masks.ravel(), words)
            bits = words.view(torch.uint8).view(rows, -1, 1) >> torch.arange(8, dtype=torch.uint8, device=place)
            logits.masked_fill_(
                bits.bitwise_not_().bitwise_and_(1).view(torch.bool).flatten(1)[:, :vocabulary], -np.inf
            )
        if len(ids):
            sampling.edit(logits, settings, starts, ids, offsets.view(torch.float32), repeated)
        tokens = torch.empty(rows, dtype=torch.int32, device=place)
        sampling.sample(logits, settings, tokens)
        return tokens

    def score(self, logits: Tensor, tokens: Tensor, alternatives: int) -> Scores:
        return scoring.score(logits, tokens, alternatives)
