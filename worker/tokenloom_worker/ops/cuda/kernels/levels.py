"""Turns 16-bit words of codes into their levels, exactly and in registers.

A word holds four 4-bit codes or two 8-bit ones. Of [n, words], the lowest codes of all words come first, then the next:
so levels arrive where the tensor cores want them, and none changes threads. The GPU converts integers several times
slower than it reads them, so a reader in PTX moves the bits of two words at once into those of 16-bit floats.
"""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from tokenloom_worker.ops.codes import BLOCK_CODEBOOKS, CODEBOOKS

_AND_OR = "0xEA"  # lop3's table for (a & b) | c
BOOKS = CODEBOOKS | BLOCK_CODEBOOKS
# Made now, since a reader may first be asked for while a graph is being captured.
_ROUNDED_BOOKS = {
    (name, dtype): torch.tensor(book).to(dtype).view(torch.uint8).numpy()
    for name, book in BOOKS.items()
    for dtype in (torch.float16, torch.bfloat16)
}


def nibble_offset(dtype: torch.dtype) -> float:
    """A 4-bit integer level comes with this added, which makes its code the last bits of a float."""
    return 1 / torch.finfo(dtype).eps if dtype.itemsize == 2 else 0.0


@functools.cache
def reader(bits: int, levels: str, dtype: torch.dtype) -> tuple[float, ...] | str | None:
    """PTX from two words in $4 to pairs in $0 to $3. For nibbles in float32 it is the codebook, if there is one."""
    book = BOOKS.get(levels)
    if bits < 8 and dtype == torch.float32:
        return book
    dtype = torch.float16 if dtype == torch.float32 else dtype
    if book:
        lines = _looking_up(_ROUNDED_BOOKS[levels, dtype])
    elif levels == "e4m3":
        lines = _shifting(4 if dtype == torch.bfloat16 else 1)
    else:
        fields = [(0, 15), (4, 15), (8, 15), (12, 15)] if bits < 8 else [(0, 127), (8, 127), (0, 128), (8, 128)]
        lines = _masking(fields, 0x4300 if dtype == torch.bfloat16 else 0x6400)
    return f"{{ .reg .b32 codes, low, top, small, big, other; mov.b32 codes, $4; {'; '.join(lines)}; }}"


def _masking(fields: list[tuple[int, int]], offset: int) -> list[str]:
    """Each field, a shift and a mask, is added to the float with the bits `offset`."""
    lines = []
    for result, (shift, mask) in enumerate(fields):
        lines += [f"shr.b32 low, codes, {shift}"]
        lines += [f"lop3.b32 ${result}, low, {mask * 0x10001:#x}, {offset * 0x10001:#x}, {_AND_OR}"]
    return lines


def _shifting(shift: int) -> list[str]:
    """An e4m3's exponent becomes the last bits of a wider one, which leaves it a power of two too small."""
    lines = ["shl.b32 top, codes, 8"]
    for result, source in enumerate(["top", "codes"]):
        lines += [f"shr.b32 low, {source}, {shift}", f"and.b32 low, low, {0x7F007F00 >> shift:#x}"]
        lines += [f"lop3.b32 ${result}, {source}, 0x80008000, low, {_AND_OR}", f"mov.b32 ${result + 2}, 0"]
    return lines


def _looking_up(book: NDArray[np.uint8]) -> list[str]:
    """prmt picks four of eight bytes by the nibbles of its last operand.

    Each byte of a level is picked from the first eight levels and from the last eight. The code's top bit then decides.
    """
    planes = book.reshape(16, 2).T.copy().view(np.uint32).tolist()
    lines = ["prmt.b32 codes, codes, 0, 0x3120", "and.b32 low, codes, 0x77777777", "shr.b32 top, codes, 1"]
    lines += [f"lop3.b32 top, top, 0x44444444, 0x32103210, {_AND_OR}"]
    for result in (0, 2):
        for name, table in zip(("small", "big"), planes, strict=True):
            lines += [
                f"prmt.b32 {name}, {table[0]:#x}, {table[1]:#x}, low",
                f"prmt.b32 other, {table[2]:#x}, {table[3]:#x}, low",
                f"prmt.b32 {name}, {name}, other, top",
            ]
        lines += [f"prmt.b32 ${result}, small, big, 0x6240", f"prmt.b32 ${result + 1}, small, big, 0x7351"]
        lines += [] if result else ["shr.b32 low, low, 16", "shr.b32 top, top, 16"]
    return lines


@triton.jit
def _run(words: tl.tensor, dtype: tl.constexpr, READER: tl.constexpr) -> tl.tuple:
    a, b, c, d = tl.inline_asm_elementwise(
        READER, "=r,=r,=r,=r,r", [words], (tl.int16, tl.int16, tl.int16, tl.int16), is_pure=True, pack=2
    )
    return a.to(dtype, None, True), b.to(dtype, None, True), c.to(dtype, None, True), d.to(dtype, None, True)


@triton.jit
def nibble_level(nibble: tl.tensor, BOOK: tl.constexpr) -> tl.tensor:
    """In float32."""
    level = nibble.to(tl.float32)
    if BOOK is not None:
        for code in tl.static_range(16):
            level = tl.where(nibble == code, BOOK[code], level)
    return level


@triton.jit
def nibble_levels(words: tl.tensor, dtype: tl.constexpr, READER: tl.constexpr) -> tl.tensor:
    if dtype == tl.float32:
        a, b = nibble_level(words & 15, READER), nibble_level(words >> 4 & 15, READER)
        c, d = nibble_level(words >> 8 & 15, READER), nibble_level(words >> 12 & 15, READER)
    else:
        a, b, c, d = _run(words, dtype, READER)
    runs = tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), (0, 2, 3, 1))
    return tl.reshape(runs, (words.shape[0], 4 * words.shape[1]))


@triton.jit
def byte_levels(words: tl.tensor, dtype: tl.constexpr, READER: tl.constexpr, E4M3: tl.constexpr) -> tl.tensor:
    """Of int8 or e4m3."""
    a, b, sign_a, sign_b = _run(words, tl.float16 if dtype == tl.float32 else dtype, READER)
    if E4M3:
        lost = tl.full((), 2.0**120 if dtype == tl.bfloat16 else 2.0**8, a.dtype)
        a, b = a * lost, b * lost
    else:
        a, b = a - sign_a, b - sign_b
    return tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (words.shape[0], 2 * words.shape[1])).to(dtype)


@triton.jit
def interleave(x: tl.tensor) -> tl.tensor:
    """From the order of `byte_levels` to that of the bytes."""
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)), x.shape)


@triton.jit
def deinterleave(x: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), (0, 2, 1)), x.shape)
