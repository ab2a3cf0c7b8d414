"""Mends Triton's interpreter, teaches it bfloat16, and spares it work whose results it drops."""

from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests.support.inline_ptx import run_inline_ptx


def mend(patch, wrap_launch):
    patch_tensor, patch_language, run = (
        interpreter._patch_lang_tensor,
        interpreter._patch_lang,
        interpreter.InterpretedFunction.run,
    )
    patched, kept = set(), SimpleNamespace(restore=lambda: None)

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # its own fails on numpy 2.5

    def once_for_all(function):  # it would patch the language again for each call of a function, in milliseconds
        if (is_tritons := function.__module__.startswith("triton.language")) not in patched:
            patched.add(is_tritons)
            patch_language(function)
        return kept

    def matmul(a, b, dtype):  # on some CPUs, BLAS sums a row in an order that depends on its place
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)

    patch.setattr(interpreter, "np", SimpleNamespace(**vars(np) | {"matmul": matmul}))
    patch.setattr(interpreter, "_patch_lang_tensor", with_index)
    patch.setattr(interpreter, "_patch_lang", once_for_all)
    patch.setattr(interpreter._LangPatchScope, "set_attr", lambda _, *given: patch.setattr(*given, raising=False))
    patch.setattr(InterpreterBuilder, "create_inline_asm", run_inline_ptx)
    patch.setattr(interpreter.InterpretedFunction, "run", wrap_launch(run))
    _teach_bfloat16(patch)
    _hasten(patch)


def _wide(handle):
    if handle.dtype.scalar.name != "bf16":
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values):
    """To the nearest, and of two to the even one."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


def _teach_bfloat16(patch):
    """It holds one as an unsigned integer, which it would truncate to and compute on."""
    cast, convert, binary, dot = (
        getattr(InterpreterBuilder, name) for name in ("cast_impl", "create_fp_to_fp", "binary_op", "create_dot")
    )

    def cast_impl(builder, source, kind):
        return _narrow(_wide(source).data) if kind.scalar.name == "bf16" else cast(builder, _wide(source), kind)

    def fp_to_fp(builder, source, kind, rounding):
        if "bf16" in (source.dtype.scalar.name, kind.scalar.name):
            return cast_impl(builder, source, kind)
        return convert(builder, source, kind, rounding)

    def binary_op(builder, left, right, op):
        if left.dtype.scalar.name != "bf16":
            return binary(builder, left, right, op)
        result = op(_wide(left).data, _wide(right).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else _narrow(result)

    patch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    patch.setattr(InterpreterBuilder, "create_fp_to_fp", fp_to_fp)
    patch.setattr(InterpreterBuilder, "binary_op", binary_op)
    patch.setattr(InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, _wide(a), _wide(b), *rest))
    patch.setattr(InterpreterBuilder, "get_bf16", lambda _, value: _narrow(np.array([value])), raising=False)


def _hasten(patch):
    """Most of its time goes into results that it drops, or that it works out again for every value."""
    numpy_type, tuple_type, known = interpreter._get_np_dtype, core._type_for_tuple_values, {}
    new_block_type, new_tensor = core.block_type.__init__, core.tensor.__init__

    def once(key, function, *arguments):
        return known[key] if key in known else known.setdefault(key, function(*arguments))

    def shape_type(values, fields=None):
        sizes = tuple(each.value if type(each) is core.constexpr else each for each in values)
        if fields or any(type(size) is not int for size in sizes):
            return tuple_type(values, fields)
        return once(sizes, tuple_type, values)

    def block_type(self, element_ty, shape):
        key = element_ty.name, *(shape.values if type(shape) is core.tuple else shape)
        if key in known:
            vars(self).update(known[key])
        else:
            new_block_type(self, element_ty, shape)
            known[key] = vars(self).copy()

    def tensor(self, handle, type):
        if (key := ("tensor", type.name)) in known:
            vars(self).update(known[key], handle=handle)
        else:
            new_tensor(self, handle, type)
            known[key] = vars(self) | {"handle": None}

    patch.setattr(core.block_type, "__init__", block_type)
    patch.setattr(core.tensor, "__init__", tensor)
    # Outside debug mode, its checks for overflow are computed and never looked at.
    patch.setattr(interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))
    patch.setattr(interpreter, "_get_np_dtype", lambda kind: once(kind.scalar.name, numpy_type, kind))
    patch.setattr(core, "_type_for_tuple_values", shape_type)
    patch.setattr(TensorHandle, "__post_init__", lambda _: None)
    # Its copies to the host and back, which is where the tensors are.
    patch.setattr(interpreter.GridExecutor, "_init_args_hst", lambda _, *arguments: arguments)
    patch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
