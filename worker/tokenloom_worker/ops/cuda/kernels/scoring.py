"""The logprob of one token in each row of logits, and of the row's best tokens.

A program walks one row once for its peak, once for its mass, and once more for each alternative.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.batch import Scores
from tokenloom_worker.ops.cuda.kernels.sampling import CHUNK, WARPS, best_after, load_chunk


@triton.jit(do_not_specialize=["tokens", "alternatives"])
def _score(
    logits: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    alternatives: tl.tensor,
    stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride
    peak, token = best_after(row, float("inf"), -1, VOCABULARY, CHUNK)
    mass = tl.zeros((CHUNK,), tl.float32)
    for first in range(0, VOCABULARY, CHUNK):
        mass += tl.exp(load_chunk(row, first, VOCABULARY, CHUNK) - peak)
    shift = tl.log(tl.sum(mass))
    tl.store(logprobs + index, tl.load(row + tl.load(tokens + index)).to(tl.float32) - peak - shift)
    value = peak
    for rank in range(alternatives):
        if rank > 0:
            value, token = best_after(row, value, token, VOCABULARY, CHUNK)
        tl.store(top_ids + index * alternatives + rank, token)
        tl.store(top_logprobs + index * alternatives + rank, value - peak - shift)


def score(logits: Tensor, tokens: Tensor, alternatives: int) -> Scores:
    (rows, vocabulary), place = logits.shape, logits.device
    scores = Scores(
        torch.empty(rows, dtype=torch.float32, device=place),
        torch.empty((rows, alternatives), dtype=torch.int32, device=place),
        torch.empty((rows, alternatives), dtype=torch.float32, device=place),
    )
    _score[(rows,)](logits, tokens, *scores, alternatives, logits.stride(0), vocabulary, CHUNK, num_warps=WARPS)
    return scores
