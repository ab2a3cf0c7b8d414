"""Notes the calls that a model's first steps make, so that exactly those can be held to the reference ops.

A GPU compiles a kernel anew for each width, stride and absent argument. The trials cannot know all that a model has.
"""

import inspect
import logging
from collections.abc import Callable, Collection, Hashable
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloom_worker.ops.checks.trials import compare
from tokenloom_worker.ops.interface import Ops

log = logging.getLogger(__name__)

# Their methods, and the op that each belongs to. Given the same rows again, they give the same result.
_WATCHED = {name: name for name in ("norm", "activate", "gate", "scale", "remap", "rotary", "latent_rotary")}
_WATCHED["add_norm"] = "norm"


class _Rows(NamedTuple):
    """Stands in for activations, which would take much memory to keep."""

    shape: tuple[int, ...]
    stride: int
    offset: int

    def draw(self, dtype: torch.dtype, place: torch.device) -> Tensor:
        rows, width = self.shape
        values = torch.randn(self.offset + rows * self.stride + width, device=place).to(dtype)
        return values.as_strided(self.shape, (self.stride, 1), self.offset)


class Witness:
    def __init__(self, ops: Ops, dtype: torch.dtype, place: torch.device, skipped: Collection[str]) -> None:
        self._ops, self._dtype, self._place = ops, dtype, place
        self._methods = [method for method, op in _WATCHED.items() if op not in skipped]
        self._calls: dict[Hashable, tuple[str, list[Any]]] = {}
        for method in self._methods:
            setattr(ops, method, self._noting(method, getattr(ops, method)))

    def failing_ops(self, reference: Ops, tolerance: float) -> set[str]:
        """Stops watching, and makes each kind of call again, on random rows."""
        while self._methods:
            delattr(self._ops, self._methods.pop())
        failing = set()
        while self._calls:
            method, noted = self._calls.popitem()[1]
            arguments = [each.draw(self._dtype, self._place) if isinstance(each, _Rows) else each for each in noted]
            results = [getattr(ops, method)(*arguments) for ops in (self._ops, reference)]
            try:
                for got, wanted in zip(*(each if isinstance(each, tuple) else [each] for each in results), strict=True):
                    compare(got, wanted, tolerance)
            except ValueError as error:
                log.error("the tuned %s op failed its check, so a slower one runs instead: %s", method, error)
                failing.add(_WATCHED[method])
        return failing

    def _noting(self, method: str, call: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(call)

        def noted(*given: Any, **named: Any) -> Any:
            arguments = signature.bind(*given, **named).args if named else given
            kept = [self._outline(each) for each in arguments]
            if self._methods and len(arguments[0]):
                self._calls.setdefault((method, *map(_kind, kept)), (method, kept))
            return call(*arguments)

        return noted

    def _outline(self, argument: Any) -> Any:
        if isinstance(argument, Tensor) and argument.ndim == 2 and argument.dtype == self._dtype:
            return _Rows(tuple(argument.shape), argument.stride(0), int(argument.storage_offset()) % 16)
        return argument


def _kind(argument: Any) -> Hashable:
    """All that a compiler could tell it from others by, which the number of rows is not."""
    if isinstance(argument, _Rows):
        return argument._replace(shape=argument.shape[1:])
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[1:] if argument.ndim > 1 or not argument.is_floating_point() else len(
            argument
        )
    if is_dataclass(argument):
        return tuple(_kind(getattr(argument, field.name)) for field in fields(argument))
    return float if isinstance(argument, float) else argument
