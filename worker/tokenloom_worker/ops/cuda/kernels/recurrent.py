"""The ops of recurrent layers. A program holds its part of a state in registers, and takes a run's tokens in turn.

States are laid out as their shapes say. Every token goes through the same loop body, in float32, so its bits are the
same in any chunk and any batch. What a prompt can still gain is time for each token: a program is one warp, so its sums
need no barrier, and the loads run several tokens ahead of the arithmetic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.batch import StateIndices
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.recurrent import Convolution, Scan

_CHANNELS = 128  # of a convolution, in one program
_AHEAD = tl.constexpr(8)  # tokens whose inputs a convolution has asked for
_INDICES = list(StateIndices._fields)


@triton.jit(do_not_specialize=_INDICES)
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    states: tl.tensor,
    first_rows: tl.tensor,
    row_counts: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    SILU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    run, channels = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, read = channels < CHANNELS, tl.load(reads + run).to(tl.int64)
    first, count = tl.load(first_rows + run).to(tl.int64), tl.load(row_counts + run)
    window, taps = (), ()  # the oldest first
    for j in tl.static_range(TAPS):
        taps += (tl.load(weight + j * CHANNELS + channels, inside, 0.0),)  # type: ignore[assignment]
    for j in tl.static_range(TAPS - 1):
        stored = states + (read * (TAPS - 1) + j) * CHANNELS + channels
        window += (tl.load(stored, inside & (read >= 0) & (count > 0), 0.0),)  # type: ignore[assignment]
    start = tl.zeros((TILE,), tl.float32) if bias is None else tl.load(bias + channels, inside, 0.0)
    tl.debug_barrier()  # the slot that was read may be written next
    for token in tl.range(count, num_stages=_AHEAD):
        row = first + token
        own, write = x + row * stride + channels, tl.load(writes + row).to(tl.int64)
        newest = tl.load(own, inside, 0.0).to(tl.float32)
        if GATED:
            newest *= tl.load(own + 2 * CHANNELS, inside, 0.0).to(tl.float32)
        total = start
        for j in tl.static_range(TAPS - 1):
            total += taps[j] * window[j]
        total += taps[TAPS - 1] * newest
        if SILU:
            total *= tl.sigmoid(total)
        if GATED:
            total *= tl.load(own + CHANNELS, inside, 0.0).to(tl.float32)
        tl.store(out + row * CHANNELS + channels, total, inside)
        moved = ()
        for j in tl.static_range(1, TAPS - 1):
            moved += (window[j] + 0.0,)  # type: ignore[assignment]  # Triton prefetches in no loop that only renames
        window = moved + (newest,)  # type: ignore[assignment]  # noqa: RUF005 (Triton cannot unpack)
        for j in tl.static_range(TAPS - 1):
            tl.store(states + (write * (TAPS - 1) + j) * CHANNELS + channels, window[j], inside & (write >= 0))


def convolve(x: Tensor, convolution: Convolution, states: Tensor, indices: StateIndices) -> Tensor:
    channels, taps, gated = convolution.shape
    out = x.new_empty((len(x), channels))
    _convolve[len(indices.reads), triton.cdiv(channels, _CHANNELS)](
        *(x, convolution.weight, convolution.bias, states, *indices, out, x.stride(0)),
        *(channels, taps, gated, convolution.silu, _CHANNELS),
        num_warps=1,
    )
    return out


@triton.jit(do_not_specialize=[*_INDICES, "controls", "control_stride"])
def _scan(
    x: tl.tensor,
    controls: tl.tensor,  # at the first head's a
    rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,  # None in a delta net
    states: tl.tensor,
    first_rows: tl.tensor,
    row_counts: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    control_stride: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    TILE: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    run, head = tl.program_id(0), tl.program_id(1)
    down, across = tl.arange(0, PADDED_KEY), tl.program_id(2) * TILE + tl.arange(0, TILE)
    in_key, in_value = down < KEY_SIZE, across < VALUE_SIZE
    inside = in_key[:, None] & in_value[None, :]
    cells = states + (head * KEY_SIZE + down[:, None]) * VALUE_SIZE + across[None, :]
    first, count = tl.load(first_rows + run).to(tl.int64), tl.load(row_counts + run)
    read, rate, bias = tl.load(reads + run).to(tl.int64), tl.load(rates + head), tl.load(step_bias + head)
    state = tl.load(cells + read * (HEADS * KEY_SIZE * VALUE_SIZE), inside & (read >= 0) & (count > 0), 0.0)
    keys, values = head // (HEADS // KEY_HEADS) * KEY_SIZE + down, head * VALUE_SIZE + across
    tl.debug_barrier()  # the slot that was read may be written next
    own_skip = 0.0 if skip is None else tl.load(skip + head)
    # Triton prefetches no load as small as a control, so the loop asks for those a token ahead.
    control = controls + first * control_stride + head
    next_a = tl.load(control, count > 0, 0.0)
    next_b = tl.load(control - HEADS, count > 0, 0.0) if skip is None else next_a
    for token in tl.range(count, num_stages=AHEAD):
        row, more = first + token, token + 1 < count
        own, control = x + row * stride, controls + (row + 1) * control_stride + head
        a, b, write = next_a.to(tl.float32), next_b.to(tl.float32), tl.load(writes + row).to(tl.int64)
        next_a = tl.load(control, more, 0.0)
        next_b = tl.load(control - HEADS, more, 0.0) if skip is None else next_a
        q = tl.load(own + keys, in_key, 0.0).to(tl.float32)
        k = tl.load(own + KEY_HEADS * KEY_SIZE + keys, in_key, 0.0).to(tl.float32)
        v = tl.load(own + 2 * KEY_HEADS * KEY_SIZE + values, in_value, 0.0).to(tl.float32)
        step = tl.minimum(tl.maximum(_softplus(a + bias), least_step), most_step)
        state *= tl.exp(-rate * step)
        if skip is None:
            # The lengths scale the sums, which thus need not wait for them.
            to_unit = tl.rsqrt(tl.sum(k * k) + 1e-6)
            change = (v - tl.sum(k[:, None] * state, 0) * to_unit) * (tl.sigmoid(b) * to_unit)
            state += k[:, None] * change[None, :]
            result = tl.sum(q[:, None] * state, 0) * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_SIZE)
        else:
            state += k[:, None] * (v * step)[None, :]
            result = tl.sum(q[:, None] * state, 0) + own_skip * v
        tl.store(out + row * (HEADS * VALUE_SIZE) + values, result, in_value)
        if write >= 0:
            tl.store(cells + write * (HEADS * KEY_SIZE * VALUE_SIZE), state, inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Where 1 + e would lose most of e, a series takes the logarithm."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.02, e * (1 - e * (0.5 - e * (1 / 3 - e / 4))), tl.log(1 + e))


def scan(x: Tensor, controls: Tensor, rule: Scan, states: Tensor, indices: StateIndices, chip: Chip) -> Tensor:
    heads, key_heads, key_size, value_size, _ = rule.shape
    out, padded = x.new_empty((len(x), rule.shape.value_width)), triton.next_power_of_2(key_size)
    sizes = chip.table.tiles["scan"]
    tile = min(max(sizes.rows * sizes.columns // padded, 1), triton.next_power_of_2(value_size))
    limits = (min(float(each), torch.finfo(torch.float32).max) for each in rule.step_limit)
    _scan[len(indices.reads), heads, triton.cdiv(value_size, tile)](
        *(x, controls[:, -heads:], rule.rates, rule.step_bias, rule.skip, states, *indices, out),
        *(x.stride(0), controls.stride(0), *limits),
        *(heads, key_heads, key_size, value_size, padded, tile, sizes.stages),
        num_warps=sizes.warps,
    )
    return out
