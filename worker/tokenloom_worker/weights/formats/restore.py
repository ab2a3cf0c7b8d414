"""A module's weights as floats on the host, with the values that its format gives them."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_worker.ops.registry import host_ops
from tokenloom_worker.weights.formats.coded import CodedFormat, CodedWeight
from tokenloom_worker.weights.linear import LinearSource


def restore_rows(format: CodedFormat, source: LinearSource, rows: range) -> Tensor:  # [rows, inputs] float32
    """`source` is one whole module."""
    ops, source = host_ops(), replace(source, outputs=[rows], bias=False, unit_rows=False)
    weight = format.build(source, format.convert(source, format.checkpoint, ops), ops)
    values = weight.lookup(torch.arange(len(rows)))
    if not isinstance(weight, CodedWeight) or not weight.remap:
        return values
    return values.new_zeros(len(rows), source.depth).index_add_(1, weight.remap.order, values * weight.remap.factor)


def input_factor(format: CodedFormat, source: LinearSource) -> Tensor | None:
    """What the model multiplies a module's inputs by, and we its weights: AWQ's scales on an activation."""
    packed = [(module, storage) for module, storage in format.storages(source) if module.info("qweight")]
    return packed[0][1].open(packed[0][0]).inputs.factor if packed and source.role == "block_output" else None
