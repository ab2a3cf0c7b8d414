"""The ops on the Triton kernels and cuBLAS. None of them waits for the GPU."""

import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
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
from tokenloom_worker.ops.cuda.kernels.coded_torch import suits_torch, torch_matmul
from tokenloom_worker.ops.cuda.kernels.experts import linear_heads, mix_experts, with_table
from tokenloom_worker.ops.cuda.kernels.packed_attention import packed_attention
from tokenloom_worker.ops.cuda.matmuls import Matmuls, Method, Product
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
_MATMUL_OPS = ("linear", "coded_linear", "mix_experts", "linear_heads")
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
        self._attention = Attention(probe, chip)
        self.matmuls = Matmuls(invariant)

    def retreat(self, op: str) -> bool:
        """From now on it runs a plainer kernel. False if it has none."""
        return self._attention.retreat() if op == "attention" else op in _MATMUL_OPS and self.matmuls.retreat(op)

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
        held, top_k = len(experts.mlp_in.weights), routes.experts.shape[1]

        def multiply(x: Tensor, method: Method, rows: int) -> Tensor:
            scores = (x[:, :1].float() * torch.arange(1, held + 1, device=x.device)).sin()  # each row's own
            weights, chosen = scores.sort(dim=1, descending=True, stable=True)
            made_up = Routes(chosen[:, :top_k].int().contiguous() + experts.first, weights[:, :top_k].contiguous())
            return mix_experts(x, made_up, experts, None, self._chip, method == Method.CAREFUL)

        matrices = [group.weights[0].matrix for group in (experts.mlp_in, experts.mlp_out)]
        method, _ = self._choose("mix_experts", x, matrices, multiply)
        return mix_experts(x, routes, experts, adapters, self._chip, method == Method.CAREFUL)

    def coded_embed(self, ids: Tensor, table: CodedMatrix, residual: Tensor | None = None) -> Tensor:
        return look_up(ids, table, residual, self._dtype)

    def coded_linear(
        self, x: Tensor, matrix: CodedMatrix, activation: Activation = "none", residual: Tensor | None = None
    ) -> Tensor:
        def multiply(
            x: Tensor, method: Method, rows: int, activation: Activation = "none", residual: Tensor | None = None
        ) -> Tensor:
            if method == Method.TORCH:
                return torch_matmul(x, matrix, activation, residual, rows)
            return coded_matmul(x, matrix, activation, residual, self._chip, self._invariant, method == Method.CAREFUL)

        has_torch = suits_torch(matrix.coding, x.dtype, self._chip)
        method, rows = self._choose("coded_linear", x, [matrix], multiply, has_torch)
        if rows >= len(x):
            return multiply(x, method, rows, activation, residual)
        pieces = zip(x.split(rows), itertools.repeat(None) if residual is None else residual.split(rows), strict=False)
        return torch.cat([multiply(piece, method, rows, activation, added) for piece, added in pieces])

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
        def multiply(x: Tensor, method: Method, rows: int) -> Tensor:
            if method != Method.TORCH:
                return matmul.matmul(x, matrix.data, matrix.bias, self._chip, method == Method.CAREFUL)
            # cuBLAS also picks its kernel by strides and alignment, so those must be as they were in the check.
            if rows == len(x) and not (self._invariant and (x.stride(0) != x.shape[1] or x.storage_offset() % 128)):
                return functional.linear(x, matrix.data, matrix.bias)
            padded = x.new_empty((rows, x.shape[1]))
            padded[: len(x)] = x
            return functional.linear(padded, matrix.data, matrix.bias)[: len(x)]

        method, rows = self._choose("linear", x, [matrix], multiply, has_torch=True)
        y = (
            multiply(x, method, rows)
            if rows >= len(x)
            else torch.cat([multiply(piece, method, rows) for piece in x.split(rows)])
        )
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
        def multiply(x: Tensor, method: Method, rows: int) -> Tensor:
            return linear_heads(x, matrices, None, None, self._chip, method == Method.CAREFUL)

        method, _ = self._choose("linear_heads", x, [matrices.group.weights[0].matrix], multiply)
        return linear_heads(x, matrices, slots, site, self._chip, method == Method.CAREFUL)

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
        return recurrent.scan(x, controls, rule, states, indices, self._chip)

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

    def _choose(
        self,
        op: str,
        x: Tensor,
        matrices: Sequence[Matrix | CodedMatrix],
        multiply: Callable[[Tensor, Method, int], Tensor],
        has_torch: bool = False,
    ) -> tuple[Method, int]:
        shapes = tuple(map(_shape_of, matrices))

        def describe() -> Product:
            name = " and ".join(f"{(1 + each.gated) * each.width} x {each.depth}" for each in matrices)
            quantized = any(isinstance(each, CodedMatrix) for each in matrices)
            return Product(op, f"weights of {name}", x.shape[1], multiply, has_torch, quantized)

        return self.matmuls.choose(op, (op, shapes), len(x), describe)


def _shape_of(matrix: Matrix | CodedMatrix) -> Hashable:
    """All that decides which kernel multiplies by it."""
    own = matrix.coding if isinstance(matrix, CodedMatrix) else matrix.bias is None
    return matrix.width, matrix.depth, matrix.gated, own
