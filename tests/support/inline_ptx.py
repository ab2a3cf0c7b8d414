"""Gives Triton's interpreter the few PTX instructions that the kernels hold as text."""

from types import SimpleNamespace

import numpy as np


def _permute(a, b, selector):
    """Each of the selector's low four nibbles picks a byte of a and b; with its top bit set, that byte's sign."""
    pool, result = np.uint64(b) << np.uint64(32) | np.uint64(a), np.uint64(0)
    for place in range(4):
        nibble = np.uint64(selector) >> np.uint64(4 * place) & np.uint64(15)
        byte = pool >> (nibble % np.uint64(8) * np.uint64(8)) & np.uint64(255)
        result = result | np.where(nibble > 7, (byte >> np.uint64(7)) * np.uint64(255), byte) << np.uint64(8 * place)
    return result.astype(np.uint32)


def _logic(a, b, c, table):
    """Bit 4a + 2b + c of the table is the result."""
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8))
    return sum(term for row, term in enumerate(terms) if table >> row & 1)


INSTRUCTIONS = {
    "mov": np.copy,
    "and": np.bitwise_and,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lop3": _logic,
    "prmt": _permute,
}


def run_ptx(text, word, results):
    """The text has `results` 32-bit outputs, and then one input."""
    registers = {f"${results}": word}
    for line in text.strip("{ ;}").split(";")[1:]:  # the first declares registers
        name, target, *sources = line.replace(",", " ").split()
        operands = (registers[each] if each in registers else np.uint32(int(each, 0)) for each in sources)
        registers[target] = INSTRUCTIONS[name.removesuffix(".b32")](*operands)
    return [np.broadcast_to(registers[f"${index}"], word.shape).copy() for index in range(results)]


def run_inline_ptx(builder, text, constraints, values, types, is_pure, pack):
    from triton.runtime.interpreter import TensorHandle, _get_np_dtype

    [given] = values
    assert given.data.itemsize * pack == 4
    words = run_ptx(text, np.ascontiguousarray(given.data).view(np.uint32), constraints.count("="))
    results = [
        TensorHandle(word.view(_get_np_dtype(kind)), kind.scalar) for word, kind in zip(words, types, strict=True)
    ]
    return SimpleNamespace(get_result=results.__getitem__)
