"""The ops on the Triton kernels and cuBLAS. None of them waits for the GPU."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.cuda.kernels import activation as activations
from tokenloom_worker.ops.cuda.kernels import matmul, rotary, sampling, scoring
from tokenloom_worker.ops.cuda.kernels import norm as norms
from tokenloom_worker.ops.cuda.kernels.attention import Attention, Chip
from tokenloom_worker.ops.interface import (
    Activation,
    AttentionRule,
    LayerCache,
    Matrix,
    Norm,
    Probe,
    Queue,
    SamplingBatch,
    Scores,
    Sequences,
)
from tokenloom_worker.ops.reference.ops import ReferenceOps

_ALIGNED = 16  # elements; cuBLAS and Triton both run slower code on rows that start elsewhere
_METHODS = {"norm": ("norm", "add_norm"), "attention": ("schedule", "attention")}


class CudaOps(ReferenceOps):
    """Lookups and plain sums are single torch kernels already, and are inherited."""

    def __init__(self, place: torch.device, queue: Queue, probe: Probe, chip: Chip, invariant: bool = False) -> None:
        super().__init__(place, probe.dtype)
        self._queue = queue
        self._invariant = invariant
        self._attention = Attention(probe, chip, invariant)

    def fall_back(self, ops: Collection[str]) -> None:
        """From now on these run as their reference twins."""
        twins = ReferenceOps(self._place, self._dtype)
        for method in (method for op in ops for method in _METHODS.get(op, (op,))):
            setattr(self, method, getattr(twins, method))

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        outputs, depth = weight.shape
        padded = outputs if gated else _round_up(outputs)
        data = torch.zeros((padded, depth), dtype=weight.dtype, device=self._place)
        data[:outputs].copy_(weight)
        if bias is not None:
            bias = functional.pad(bias, (0, padded - outputs)).to(self._place, self._dtype)
        return Matrix(data, bias, outputs // (2 if gated else 1), depth, gated)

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
        self, qkv: Tensor, positions: Tensor | None, slots: Tensor, table: Tensor | None, cache: LayerCache
    ) -> Tensor:
        return rotary.rotary(qkv, positions, slots, table, cache)

    def schedule(self, sequences: Sequences, tokens: int) -> Sequences:
        return self._attention.schedule(sequences, tokens)

    def attention(self, queries: Tensor, cache: LayerCache, sequences: Sequences, rule: AttentionRule) -> Tensor:
        return self._attention(queries, cache, sequences, rule)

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
        if len(ids) or self._invariant:
            room = torch.empty((rows, _round_up(vocabulary)), dtype=torch.float32, device=place)
            logits = room[:, :vocabulary].copy_(logits)
        if len(ids):
            sampling.edit(logits, settings, starts, ids, offsets.view(torch.float32), repeated)
        tokens = torch.empty(rows, dtype=torch.int32, device=place)
        sampling.sample(logits, settings, tokens)
        return tokens

    def score(self, logits: Tensor, tokens: Tensor, alternatives: int) -> Scores:
        return scoring.score(logits, tokens, alternatives)


def _round_up(count: int) -> int:
    return -(-count // _ALIGNED) * _ALIGNED
