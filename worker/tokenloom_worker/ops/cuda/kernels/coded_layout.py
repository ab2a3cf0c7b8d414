"""How a quantized weight lies on the GPU.

Codes are [chunks of 128 inputs, outputs, words], so that a tile's chunk is one run of memory. At 4 bits word i holds
inputs i, 32 + i, 64 + i and 96 + i, lowest first; at 8 bits inputs i and 64 + i, and an integer is stored less 128.
That is the order in which levels.py reads them. Other widths have their `PLANES` one after the other. A plane of 1 or 2
bits is first made into words as at 4 bits; those are then cut into 4 or 2 runs, which fill each other's spare bits.

8-bit codes are [outputs, chunks, words], as torch's own matmuls want them. Each side is [groups, outputs].
Each row of a gate is followed by the row that it multiplies.
"""

from functools import reduce

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.codes import ALIGNED, PLANES, Codes, round_up, whole_spans
from tokenloom_worker.ops.codes import CHUNK as CHUNK_INPUTS

CHUNK = tl.constexpr(CHUNK_INPUTS)


def pack_chunks(codes: Codes, bias: Tensor | None, gated: bool) -> dict[str, Tensor]:
    def by_output(tensor: Tensor) -> Tensor:
        halves = tensor.reshape(1 + gated, -1, tensor.shape[1])
        padding = round_up(halves.shape[1], ALIGNED) - halves.shape[1]
        return functional.pad(halves, (0, 0, 0, padding)).transpose(0, 1).flatten(0, 1)

    codes = whole_spans(codes) if codes.coding.blocked else codes
    coding, depth = codes.coding, codes.codes.shape[1]
    stored = functional.pad(by_output(codes.codes), (0, round_up(depth, CHUNK_INPUTS) - depth))
    stored, widths = stored.reshape(len(stored), -1, CHUNK_INPUTS), PLANES[coding.bits]
    if coding.bits == 8:
        words = _words(*(stored ^ 128 if coding.levels == "integer" else stored).chunk(2, 2))
    elif len(widths) == 1:
        words = _plane(stored, widths[0])
    else:
        words = torch.cat([_plane(stored & (1 << widths[0]) - 1, widths[0]), _plane(stored >> widths[0], widths[1])], 2)
    tensors = {"codes": words if coding.bits == 8 else words.transpose(0, 1)}
    for name, side in codes.sides.items():
        tensors[name] = by_output(side.view(torch.int8) if side.itemsize == 1 and name != "zeros" else side).T
    tensors |= {} if bias is None else {"bias": by_output(bias[:, None])[:, 0]}
    return tensors | ({} if codes.input_step is None else {"input_step": codes.input_step})


def _words(low: Tensor, high: Tensor) -> Tensor:
    return torch.stack([low, high], dim=3).flatten(2).view(torch.int16)


def _plane(fields: Tensor, width: int) -> Tensor:  # [outputs, chunks, CHUNK] uint8 to [outputs, chunks, words]
    a, b, c, d = fields.chunk(4, 2)
    runs = _words(a | b << 4, c | d << 4).chunk(4 // width, 2)
    return reduce(torch.bitwise_or, (run << width * index for index, run in enumerate(runs)))


@triton.jit
def _field_at(row: tl.tensor, column: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`row` points to an output's plane in the column's chunk."""
    WORDS: tl.constexpr = CHUNK * WIDTH // 16
    RUN: tl.constexpr = CHUNK // 2 if WIDTH == 8 else CHUNK // 4
    shift = column % CHUNK // RUN * (16 * RUN // CHUNK) + column % RUN // WORDS * WIDTH
    return tl.load(row + column % WORDS, wanted, 0) >> shift & (1 << WIDTH) - 1


@triton.jit
def chunk_number(
    output: tl.tensor, chunk: tl.tensor, outputs: tl.tensor, depth: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """How many chunks of one output lie before this one."""
    return output.to(tl.int64) * tl.cdiv(depth, CHUNK) + chunk if BITS == 8 else chunk * outputs.to(tl.int64) + output


@triton.jit
def code_at(
    codes: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    output: tl.tensor,
    column: tl.tensor,
    wanted: tl.tensor,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Single codes, as int8."""
    LOW: tl.constexpr = 8 if BITS == 8 else 2 if BITS < 4 else 4
    row = codes + chunk_number(output, column // CHUNK, outputs, depth, BITS) * (CHUNK * BITS // 16)
    code = _field_at(row, column, wanted, LOW)
    if BITS > LOW:
        code |= _field_at(row + CHUNK * LOW // 16, column, wanted, BITS - LOW) << LOW
    return code.to(tl.int8)


@triton.jit
def load_plane(rows: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """One chunk of a plane of up to 4 bits, as words of nibbles. `rows` and `real` are [outputs, 1]."""
    words = tl.load(rows + tl.arange(0, CHUNK * WIDTH // 16)[None, :], real, 0)
    if WIDTH == 2:
        words = tl.permute(tl.join(words, words >> 2), (0, 2, 1)) & 0x3333
    elif WIDTH == 1:
        words = tl.permute(tl.join(tl.join(words, words >> 2), tl.join(words >> 1, words >> 3)), (0, 2, 3, 1)) & 0x1111
    return tl.reshape(words, (rows.shape[0], CHUNK // 4))
