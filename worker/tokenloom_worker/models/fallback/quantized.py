"""Quantizes a transformers module's matrices as those of a family are, for the same kernels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenloom.identity import spell
from tokenloom_worker.models.fallback.matrices import ModuleMatrix, find_matrices, is_tied
from tokenloom_worker.ops.codes import Coding
from tokenloom_worker.ops.device import Device
from tokenloom_worker.weights.checkpoint import Region, Shapes, TensorInfo
from tokenloom_worker.weights.formats.coded import CodedFormat
from tokenloom_worker.weights.formats.dense import DenseFormat
from tokenloom_worker.weights.linear import LinearWeight
from tokenloom_worker.weights.quantization import Quantization


@dataclass(frozen=True)
class _InMemory:
    """A `Checkpoint` of tensors that transformers has read."""

    tensors: Mapping[str, Tensor]
    dtype: torch.dtype
    paths: Sequence[Path] = ()
    checksums: Mapping[str, int] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def info(self, name: str) -> TensorInfo | None:
        tensor = self.tensors.get(name)
        return None if tensor is None else TensorInfo(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))

    def expect(self, shapes: Shapes) -> None:
        """transformers has checked them."""

    def read(self, name: str, regions: Sequence[Region] = ((),)) -> list[Tensor]:
        return [self.tensors[name][region] for region in regions]


@dataclass(frozen=True)
class ModuleQuantization:
    """Of one rank's part of a module, which may be an outline."""

    module: Any
    quantization: Quantization
    dtype: torch.dtype

    def matrices(self) -> list[ModuleMatrix]:
        """Those that the options quantize."""
        return [matrix for matrix in find_matrices(self.module) if self._format().storages(matrix.source())]

    def nbytes(self) -> int:
        """Of the whole module, once it is quantized."""
        matrices = self.matrices()
        floats = sum(each.numel() for each in self.module.parameters()) - sum(each.values.numel() for each in matrices)
        codes = sum(len(each.stack) * self._format().nbytes(each.source()) for each in matrices)
        return floats * self.dtype.itemsize + codes

    def copied_bytes(self) -> int:
        """Of floats that transformers first puts in host memory: it maps the files, unless it casts or stacks."""
        cast = self.dtype != self.quantization.checkpoint.dtype
        own = sum(each.numel() for each in self.module.parameters() if cast or each.ndim == 3)
        return own * self.dtype.itemsize * self.quantization.shards

    def codings(self) -> tuple[Coding, ...]:
        return tuple(dict.fromkeys(self._format().codings(each.source())[0] for each in self.matrices()))

    def forms(self) -> dict[str, str]:
        """How each matrix is held."""
        return {each.name: spell(self._format().storages(each.source())[0][1]) for each in self.matrices()}

    def apply(self, device: Device) -> list[LinearWeight]:
        """Each matrix goes to the device as codes, and its floats are let go before the next is read."""
        quantized = []
        for matrix in self.matrices():
            weights = []
            for index, values in enumerate(matrix.stack):
                source = matrix.source(index)
                format = self._format({f"{name}.weight": values for name in source.modules})
                weights.append(format.build(source, format.convert(source, format.checkpoint, device.ops), device.ops))
            matrix.replace_with(weights, device.place, device.activation_dtype)
            quantized += weights
        if quantized:
            self.module.set_experts_implementation("eager")  # the one that takes an expert at a time from its stack
        return quantized

    def _format(self, tensors: Mapping[str, Tensor] | None = None) -> CodedFormat:
        dense = DenseFormat(self.quantization.traits.packing, self.dtype)
        return CodedFormat(dense, _InMemory(tensors or {}, self.dtype), "", self._quantization.storage)

    @cached_property
    def _quantization(self) -> Quantization:
        return replace(self.quantization, tied=is_tied(self.module))
