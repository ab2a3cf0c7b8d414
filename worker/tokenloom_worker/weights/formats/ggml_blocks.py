"""The block types of GGUF files, as `Codes` with exactly their values.

A row is a series of blocks. Each function below takes [blocks, bytes of one], and returns the fields of `Codes` by
block. The layouts are those of ggml, whose names they keep.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_worker.ops.codes import MXFP4, NVFP4, Codes, Coding

Fields = dict[str, Tensor]


def _fields(stored: Tensor, width: int, run: int) -> Tensor:
    """Of each `run` bytes: the lowest `width` bits of all of them, then the next bits of all, and so on."""
    runs = torch.unflatten(stored, 1, (-1, run))
    fields = stored.new_empty(len(stored), runs.shape[1], 8 // width, run)
    for index, field in enumerate(fields.unbind(2)):
        torch.bitwise_right_shift(runs, index * width, out=field)
    return fields.flatten(1).bitwise_and_((1 << width) - 1)


def _half(stored: Tensor) -> Tensor:
    return stored.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _fifth_bits(stored: Tensor) -> Tensor:
    by_byte = (torch.arange(256)[:, None] >> torch.arange(8) & 1).to(torch.uint8) << 4
    return by_byte.view(torch.int64).flatten().take(stored.long()).view(torch.uint8)


def _q8_0(blocks: Tensor) -> Fields:
    return {"scales": _half(blocks[:, :2]), "codes": blocks[:, 2:] ^ 128}


def _q4_0(blocks: Tensor) -> Fields:
    return {"scales": _half(blocks[:, :2]), "codes": _fields(blocks[:, -16:], 4, 16)}


def _q4_1(blocks: Tensor) -> Fields:
    return _q4_0(blocks) | {"mins": -_half(blocks[:, 2:4])}


def _q5_0(blocks: Tensor) -> Fields:
    fields = _q4_0(blocks)
    fields["codes"] |= _fifth_bits(blocks[:, -20:-16])
    return fields


def _q5_1(blocks: Tensor) -> Fields:
    return _q5_0(blocks) | {"mins": -_half(blocks[:, 2:4])}


def _q2_k(blocks: Tensor) -> Fields:
    scales, codes, scale, minimum = blocks.split([16, 64, 2, 2], 1)
    supers = {"super_scales": _half(scale), "super_mins": _half(minimum)}
    return {"scales": scales, "codes": _fields(codes, 2, 32), **supers}


def _q3_k(blocks: Tensor) -> Fields:
    high, low, low_scales, high_scales, scale = blocks.split([32, 64, 8, 4, 2], 1)
    scales = (_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4).view(torch.int8) - 32
    return {"scales": scales, "codes": _fields(low, 2, 32) | _fields(high, 1, 32) << 2, "super_scales": _half(scale)}


def _q4_k(blocks: Tensor) -> Fields:
    scale, minimum, first_scales, first_mins, rest = blocks[:, :16].split([2, 2, 4, 4, 4], 1)
    return {
        "codes": _fields(blocks[:, -128:], 4, 32),
        "scales": torch.cat([first_scales & 63, rest & 15 | first_scales >> 6 << 4], 1).view(torch.int8),
        "mins": torch.cat([first_mins & 63, rest >> 4 | first_mins >> 6 << 4], 1).view(torch.int8),
        "super_scales": _half(scale),
        "super_mins": _half(minimum),
    }


def _q5_k(blocks: Tensor) -> Fields:
    fields = _q4_k(blocks)
    fields["codes"] |= _fields(blocks[:, 16:48], 1, 32) << 4
    return fields


def _q6_k(blocks: Tensor) -> Fields:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], 1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return {"scales": scales.view(torch.int8), "codes": codes, "super_scales": _half(scale)}


def _iq4_xs(blocks: Tensor) -> Fields:
    scale, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], 1)
    scales = (_fields(low_scales, 4, 1) | _fields(high_scales, 2, 1) << 4).view(torch.int8) - 32
    return {"scales": scales, "codes": _fields(codes, 4, 16), "super_scales": _half(scale)}


def _mxfp4(blocks: Tensor) -> Fields:
    return {"scales": blocks[:, :1].contiguous().view(torch.float8_e8m0fnu), "codes": _fields(blocks[:, 1:], 4, 16)}


def _nvfp4(blocks: Tensor) -> Fields:
    scales = blocks[:, :4].masked_fill(blocks[:, :4] == 127, 0) & 127  # they have no sign, and ggml reads NaN as 0
    return {"scales": scales.view(torch.float8_e4m3fn), "codes": _fields(blocks[:, 4:], 4, 8)}


class _Type(NamedTuple):
    block_bytes: int
    read: Callable[[Tensor], Fields]
    coding: Coding


_SMALL = Coding(4, group=32, scale_dtype=torch.float16)
_K = Coding(4, group=32, scale_dtype=torch.int8, super_dtype=torch.float16, super_group=256)
_TYPES = {
    "Q8_0": _Type(34, _q8_0, replace(_SMALL, bits=8)),
    "Q4_0": _Type(18, _q4_0, _SMALL),
    "Q4_1": _Type(20, _q4_1, replace(_SMALL, mins=True)),
    "Q5_0": _Type(22, _q5_0, replace(_SMALL, bits=5)),
    "Q5_1": _Type(24, _q5_1, replace(_SMALL, bits=5, mins=True)),
    "Q2_K": _Type(84, _q2_k, replace(_K, bits=2, group=16, scale_dtype=torch.uint8, mins=True)),
    "Q3_K": _Type(110, _q3_k, replace(_K, bits=3, group=16)),
    "Q4_K": _Type(144, _q4_k, replace(_K, mins=True)),
    "Q5_K": _Type(176, _q5_k, replace(_K, bits=5, mins=True)),
    "Q6_K": _Type(210, _q6_k, replace(_K, bits=6, group=16)),
    "IQ4_NL": _Type(18, _q4_0, replace(_SMALL, levels="iq4")),
    "IQ4_XS": _Type(136, _iq4_xs, replace(_K, levels="iq4")),
    "MXFP4": _Type(17, _mxfp4, MXFP4),
    "NVFP4": _Type(36, _nvfp4, replace(NVFP4, super_dtype=None)),
}
CODINGS = {name: each.coding for name, each in _TYPES.items()}


def decode(name: str, rows: Tensor) -> Codes:
    """`rows` is [outputs, bytes] uint8: whole blocks of the type `name`, which is one of `CODINGS`."""
    block_bytes, read, coding = _TYPES[name]
    fields = read(rows.reshape(-1, block_bytes))
    return Codes(coding, **{kind: values.reshape(len(rows), -1) for kind, values in fields.items()})
