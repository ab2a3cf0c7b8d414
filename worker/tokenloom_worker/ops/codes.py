"""Quantized weights as the ops take them. Every format reduces to these records, and so they share a few kernels.

    weight = (level of its code - zero) * (scale * super scale) - min * super min

Scale, zero and min belong to one output and a group of consecutive inputs. The super scale and the super min belong to
a longer run of them, a super group. Most formats have only some of these terms.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.identity import spelled

CHUNK = 128  # inputs of a quantized weight that lie together on a GPU
ALIGNED = 16  # elements; cuBLAS and Triton both run slower code on rows that start elsewhere
SPAN, RUN = 32, 256  # inputs that are rounded together, unless a whole row is
# Of what activations, keys and values are rounded to. In int16, a span's sum of products must fit 32 bits.
LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0, torch.int16: 8191.0}
LONGEST_RUN, LARGEST_IN_RUN, LARGEST_SPLIT = 32767.0, 16383.0, 127.0 * 256
# In an int16 cache: a key's length as a vector, a value's largest magnitude, and the least step of a value.
LONGEST_KEY, LARGEST_VALUE, LEAST_VALUE_STEP = 32000.0, 4095.0, 2.0**-60

_FP4 = tuple(level / 12 for level in (0, 0.0625, 8, 12, 4, 6, 2, 3))
CODEBOOKS = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": (*_FP4, *(-level for level in _FP4)),
}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The levels of block formats. Twice each is a whole number, so they meet rounded activations as they are.
BLOCK_CODEBOOKS = {
    "e2m1": (*_E2M1, *(-level for level in _E2M1)),
    "iq4": tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))),
}
# A code is stored as one or two fields whose widths divide a byte, the low bits first.
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
SIDES = ("scales", "zeros", "mins", "super_scales", "super_mins")


@spelled("Rounding(dtype={dtype}, steps={steps}, outliers={outliers})")
@dataclass(frozen=True)
class Rounding:
    """Activations are rounded before they meet the weight, each row by itself.

    A dynamic step is the largest magnitude over `LARGEST`, or the least that keeps a run within `LARGEST_IN_RUN` and,
    as a vector, within `LONGEST_RUN`. A value is multiplied by the step's inverse, clamped to that range, and rounded
    to the nearest, ties to even.
    """

    # int8 for integer levels; float8_e4m3fn for e4m3; int16 for all but e4m3; bfloat16 for all
    dtype: torch.dtype = torch.int8
    steps: Literal["span", "run", "row", "static", "bounded"] = "row"  # all but `span` need plain 8-bit codes
    outliers: float | None = None  # with row steps, values of this magnitude or more are kept out, and stay floats


FINE = Rounding(torch.int16, "span")
RUNS = Rounding(torch.int16, "run")
# A step for each span, the least at which the magnitudes of each pair of neighbours add up to `LARGEST_PAIR`, and those
# of every other pair to `LARGEST_HALF`. Sums then fit 16 bits, which is faster on x86 without VNNI.
BOUNDED = Rounding(steps="bounded")
LARGEST_PAIR, LARGEST_HALF = 127.0, 247.0
SPLIT = Rounding(torch.int16, "row")  # a matrix unit takes its values as two bytes
BFLOAT16 = Rounding(torch.bfloat16)  # it needs no steps; the weights may be rounded to it as well


class Side(NamedTuple):
    """A tensor beside the codes."""

    dtype: torch.dtype
    inputs: int | None  # that share one of its values; None for all

    def count(self, depth: int) -> int:
        return -(-depth // (self.inputs or depth))


@spelled(
    "Coding(bits={bits}, levels={levels}, group={group}, scale_dtype={scale_dtype}, zeros={zeros}, "
    "rounding={rounding})",
    optional={"mins": "mins", "super_dtype": "super_dtype", "super_group": "super_group"},
)
@dataclass(frozen=True)
class Coding:
    bits: Literal[2, 3, 4, 5, 6, 8]
    levels: Literal["integer", "nf4", "fp4", "e4m3", "e2m1", "iq4"] = "integer"  # an integer is the code, unsigned
    group: int | None = None  # a multiple of 4, and of SPAN with rounding; None for all inputs. The last may be short.
    # A float of 8 to 32 bits, or int8. In uint8, a byte's low half is the scale and its high half the min.
    scale_dtype: torch.dtype = torch.float32
    zeros: bool = False  # for integer levels; without them the zero is 2 ** (bits - 1), or 0 if there are mins
    rounding: Rounding | None = None
    mins: bool = False  # for integer levels; they have the scales' type
    super_dtype: torch.dtype | None = None  # float16 or float32; None if there are no super scales
    super_group: int | None = None  # a multiple of SPAN; None for all inputs. The last may be short.

    @property
    def blocked(self) -> bool:
        """Whether it takes the kernels for block formats. It then has groups of 16 or 32, and no zeros."""
        simple = self.bits in (4, 8) and self.levels not in BLOCK_CODEBOOKS and self.scale_dtype.itemsize > 1
        return not simple or self.mins or self.super_dtype is not None

    @property
    def sides(self) -> dict[str, Side]:
        """By their names in `Codes`."""
        sides = {"scales": Side(self.scale_dtype, self.group)}
        if self.zeros:
            sides["zeros"] = Side(torch.uint8, self.group)
        if self.mins and self.scale_dtype != torch.uint8:
            sides["mins"] = sides["scales"]
        if self.super_dtype is not None:
            sides["super_scales"] = Side(self.super_dtype, self.super_group)
            if self.mins:
                sides["super_mins"] = sides["super_scales"]
        return sides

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
        levels = (CODEBOOKS | BLOCK_CODEBOOKS).get(self.levels, range(16))
        return tuple(round(level * 8192) / 8192 if self.rounding else float(level) for level in levels)


MXFP4 = Coding(4, "e2m1", 32, torch.float8_e8m0fnu)
NVFP4 = Coding(4, "e2m1", 16, torch.float8_e4m3fn, super_dtype=torch.float32)


@dataclass(frozen=True)
class Codes:
    """A weight on the host, in no particular layout. A gated one has the gate's rows first."""

    coding: Coding
    codes: Tensor  # [outputs, inputs] uint8, one in each byte
    scales: Tensor  # [outputs, groups] of either sign
    zeros: Tensor | None = None  # [outputs, groups] uint8
    input_step: Tensor | None = None  # [1] float32, for static rounding
    mins: Tensor | None = None  # [outputs, groups]
    super_scales: Tensor | None = None  # [outputs, super groups]
    super_mins: Tensor | None = None

    @property
    def sides(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.coding.sides}

    def factors(self) -> tuple[Tensor, Tensor | None]:
        """Each group's scale and min in float32, times their super scale and super min."""
        coding, scales, mins = self.coding, self.scales, self.mins
        if coding.scale_dtype == torch.uint8:
            scales, mins = scales & 15, scales >> 4

        def product(own: Tensor, shared: Tensor | None) -> Tensor:
            if shared is not None and coding.group and coding.super_group:
                shared = shared.repeat_interleave(coding.super_group // coding.group, 1)[:, : own.shape[1]]
            return own.float() if shared is None else own.float() * shared.float()

        return product(scales, self.super_scales), None if mins is None else product(mins, self.super_mins)

    def widen(self) -> Tensor:
        """The weights, in float32. This is their definition."""
        coding, depth = self.coding, self.codes.shape[1]

        def spread(by_group: Tensor) -> Tensor:
            return by_group.float().repeat_interleave(coding.group, 1)[:, :depth] if coding.group else by_group.float()

        scales, mins = self.factors()
        if mins is not None:
            return self.codes.float() * spread(scales) - spread(mins)
        if coding.levels == "integer":
            levels = self.codes.float() - (2 ** (coding.bits - 1) if self.zeros is None else spread(self.zeros))
        elif coding.levels == "e4m3":
            levels = self.codes.view(torch.float8_e4m3fn).float()
        else:
            levels = torch.tensor(coding.codebook).to(self.codes.device)[self.codes.int()]
        return levels * spread(scales)


@dataclass(frozen=True)
class CodedMatrix:
    """`Codes` and a bias, laid out by the `Ops.pack_codes` that made it."""

    coding: Coding
    tensors: Mapping[str, Tensor]  # the codes, their sides, and any bias and input_step
    width: int  # outputs, after the gate
    depth: int
    gated: bool

    @property
    def nbytes(self) -> int:
        return sum(self.tensors[name].nbytes for name in ("codes", *SIDES) if name in self.tensors)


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
        depth = round_up(depth, SPAN) if form.blocked else depth
        beside = sum(side.count(depth) * side.dtype.itemsize for side in form.sides.values())
        return self.rows(outputs, gated) * (round_up(depth, self.coded_depth) * form.bits // 8 + beside)


def sides_near(coding: Coding, scales: Tensor) -> dict[str, Tensor]:
    """For made-up weights: sides that make about these scales, [outputs, groups], and centre the levels on 0."""
    sides, middle = {}, 2 ** (coding.bits - 1)
    if coding.super_dtype is not None:
        size = coding.super_group // coding.group if coding.super_group and coding.group else scales.shape[1]
        peaks = functional.pad(scales.abs(), (0, -scales.shape[1] % size)).view(len(scales), -1, size).amax(2)
        sides = {"super_scales": peaks / 15, "super_mins": peaks / 15 * middle}
        scales, middle = scales / sides["super_scales"].repeat_interleave(size, 1)[:, : scales.shape[1]], 1
    if coding.scale_dtype == torch.uint8:
        scales = scales.abs().round() * 0x11
    elif coding.scale_dtype.is_floating_point and coding.scale_dtype.itemsize == 1:
        scales = scales.abs()
    sides |= {"scales": scales, "mins": scales * middle, "zeros": torch.full_like(scales, middle)}
    return {name: sides[name].to(side.dtype) for name, side in coding.sides.items()}


def indexable(tensor: Tensor) -> Tensor:
    """The same memory. torch cannot index or pad every 8-bit float, so those are seen as bytes."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def whole_spans(codes: Codes) -> Codes:
    """Pads the inputs to a multiple of SPAN, as every device does for a block format."""
    if (depth := round_up(codes.codes.shape[1], SPAN)) == codes.codes.shape[1]:
        return codes

    def padded(tensor: Tensor, count: int) -> Tensor:
        return functional.pad(indexable(tensor), (0, count - tensor.shape[1])).view(tensor.dtype)

    sides = {name: padded(codes.sides[name], side.count(depth)) for name, side in codes.coding.sides.items()}
    return Codes(codes.coding, padded(codes.codes, depth), **sides)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
