"""Quantized weights as the ops take them. Every format reduces to these records, and so they share a few kernels.
from tokenloom.identity import spelled

A weight is (level of its code - zero) * scale. Scale and zero belong to one output and a group of consecutive inputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tokenloom.identity import spelled

ALIGNED = 16  # elements; cuBLAS and Triton both run slower code on rows that start elsewhere
SPAN, RUN = 32, 256  # inputs that are rounded together, unless a whole row is
# Of what activations, keys and values are rounded to. In int16, a span's sum of products must fit 32 bits.
LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0, torch.int16: 8191.0}
LONGEST_RUN, LARGEST_SPLIT = 32767.0, 127.0 * 256

_FP4 = tuple(level / 12 for level in (0, 0.0625, 8, 12, 4, 6, 2, 3))
CODEBOOKS = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": (*_FP4, *(-level for level in _FP4)),
}


@spelled("Rounding(dtype={dtype}, steps={steps}, outliers={outliers})")
@dataclass(frozen=True)
class Rounding:
    """Activations are rounded before they meet the weight, each row by itself.

    A dynamic step is the largest magnitude over `LARGEST`, or a run's length as a vector over `LONGEST_RUN`. A value
    is multiplied by the step's inverse, clamped to that range, and rounded to the nearest, ties to even.
    """

    # int8 for integer levels; float8_e4m3fn for e4m3; int16 for all but e4m3; bfloat16 for all
    dtype: torch.dtype = torch.int8
    steps: Literal["span", "run", "row", "static"] = "row"  # all but `span` need 8 bits, no zeros and no groups
    outliers: float | None = None  # with row steps, values of this magnitude or more are kept out, and stay floats


FINE = Rounding(torch.int16, "span")
RUNS = Rounding(torch.int16, "run")
SPLIT = Rounding(torch.int16, "row")  # a matrix unit takes its values as two bytes
BFLOAT16 = Rounding(torch.bfloat16)  # it needs no steps; the weights may be rounded to it as well


@spelled(
    "Coding(bits={bits}, levels={levels}, group={group}, scale_dtype={scale_dtype}, zeros={zeros}, rounding={rounding})"
)
@dataclass(frozen=True)
class Coding:
    bits: Literal[4, 8]
    levels: Literal["integer", "nf4", "fp4", "e4m3"] = "integer"  # an integer level is the code, unsigned
    group: int | None = None  # a multiple of 4, and of SPAN with rounding; None for all inputs. The last may be short.
    scale_dtype: torch.dtype = torch.float32
    zeros: bool = False  # for integer levels; without them the zero is 2 ** (bits - 1)
    rounding: Rounding | None = None

    def groups(self, depth: int) -> int:
        return -(-depth // (self.group or depth))

    @property
    def plain(self) -> bool:
        """Whether a step for more than a span will do."""
        return self.bits == 8 and not self.group and not self.zeros

    @property
    def amx_rounding(self) -> Rounding:
        """What a CPU's matrix unit needs to take these weights."""
        return SPLIT if self.plain and self.levels == "integer" else BFLOAT16

    @property
    def codebook(self) -> tuple[float, ...]:
        """The levels of 4-bit codes. To meet rounded activations they are rounded too, to multiples of 2 ** -13."""
        levels = CODEBOOKS.get(self.levels, range(16))
        return tuple(round(level * 8192) / 8192 if self.rounding else float(level) for level in levels)


@dataclass(frozen=True)
class Codes:
    """A weight on the host, in no particular layout. A gated one has the gate's rows first."""

    coding: Coding
    codes: Tensor  # [outputs, inputs] uint8, one in each byte
    scales: Tensor  # [outputs, groups] of either sign
    zeros: Tensor | None = None  # [outputs, groups] uint8
    input_step: Tensor | None = None  # [1] float32, for static rounding

    def widen(self) -> Tensor:
        """The weights, in float32. This is their definition."""
        coding, depth = self.coding, self.codes.shape[1]

        def spread(by_group: Tensor) -> Tensor:
            return by_group.float().repeat_interleave(coding.group, 1)[:, :depth] if coding.group else by_group.float()

        if coding.levels == "integer":
            levels = self.codes.float() - (2 ** (coding.bits - 1) if self.zeros is None else spread(self.zeros))
        elif coding.levels == "e4m3":
            levels = self.codes.view(torch.float8_e4m3fn).float()
        else:
            levels = torch.tensor(coding.codebook).to(self.codes.device)[self.codes.int()]
        return levels * spread(self.scales)


@dataclass(frozen=True)
class CodedMatrix:
    """`Codes` and a bias, laid out by the `Ops.pack_codes` that made it."""

    coding: Coding
    tensors: Mapping[str, Tensor]  # codes and scales; zeros, bias and input_step where there are any
    width: int  # outputs, after the gate
    depth: int
    gated: bool

    @property
    def nbytes(self) -> int:
        return sum(self.tensors[name].nbytes for name in ("codes", "scales", "zeros") if name in self.tensors)


@dataclass(frozen=True)
class Remap:
    """What some formats do to a row of activations first: (x[order] + shift) * factor."""

    order: Tensor  # [columns of the result] int32; it may repeat columns
    shift: Tensor  # [columns of the result] float32
    factor: Tensor

    @staticmethod
    def selecting(columns: Tensor) -> "Remap":
        ones = torch.ones(len(columns), device=columns.device)
        return Remap(columns.int(), torch.zeros_like(ones), ones)

    @staticmethod
    def scaling(factors: Tensor) -> "Remap":
        order = torch.arange(len(factors), dtype=torch.int32, device=factors.device)
        return Remap(order, torch.zeros_like(factors), factors)


@dataclass(frozen=True)
class Packing:
    """The multiples that a device pads a weight's sides to, so that its size is known before it is read."""

    outputs: int = 1
    gated_outputs: int = 1  # each half
    depth: int = 1
    coded_depth: int = 2

    def rows(self, outputs: int, gated: bool) -> int:
        return 2 * round_up(outputs // 2, self.gated_outputs) if gated else round_up(outputs, self.outputs)

    def nbytes(self, outputs: int, depth: int, gated: bool, form: torch.dtype | Coding) -> int:
        if isinstance(form, torch.dtype):
            return self.rows(outputs, gated) * round_up(depth, self.depth) * form.itemsize
        beside = form.groups(depth) * (form.scale_dtype.itemsize + form.zeros)
        return self.rows(outputs, gated) * (round_up(depth, self.coded_depth) * form.bits // 8 + beside)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
