"""Runs a starting worker's check of a module without its weights, so that `plan` refuses what a worker would."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom_worker.models.fallback.architecture import Architecture
from tokenloom_worker.models.fallback.loader import in_one_line, outline_of
from tokenloom_worker.models.fallback.matrices import find_matrices
from tokenloom_worker.models.fallback.module import ModuleNetwork
from tokenloom_worker.models.fallback.trial import check_module
from tokenloom_worker.models.shard import shard_of
from tokenloom_worker.ops.interface import Activation
from tokenloom_worker.ops.registry import host_ops
from tokenloom_worker.parallel.split import Split

_DEVIATION = 0.1


@dataclass(frozen=True)
class _Diagonal:
    """A `LinearWeight` with one input for each output, which costs next to nothing at any size."""

    gains: Tensor  # [outputs] random
    depth: int
    nbytes: int = 0
    packed: None = None

    def apply(self, x: Tensor, activation: Activation = "none", residual: Tensor | None = None) -> Tensor:
        return x.repeat(1, -(-len(self.gains) // self.depth))[:, : len(self.gains)] * self.gains

    def lookup(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.gains[(ids[:, None] * 7919 + torch.arange(self.depth)) % len(self.gains)]


def rehearse(architecture: Architecture) -> None:
    place, module = torch.device("cpu"), outline_of(architecture).float().eval().requires_grad_(False)
    with in_one_line(architecture), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        matrices = find_matrices(module)
        _fill(module, skipped={id(matrix.values) for matrix in matrices})
        for matrix in matrices:
            if matrix.values.ndim == 3:  # experts take tokens one by one, and would be most of the work
                matrix.places[0][0].forward = lambda x, *_, **__: x
            else:
                width, depth = matrix.values.shape
                matrix.replace_with([_Diagonal(torch.randn(width), depth)], place, torch.float32)
        spec, ops = architecture.spec, host_ops()
        check_module(ModuleNetwork(spec, shard_of(spec, Split()), ops, place, torch.float32, module))


def _fill(module: Any, skipped: set[int]) -> None:
    """Gives values to the buffers, and to the parameters that will have no stand-in."""
    for block in module.modules():
        for name, buffer in block.named_buffers(recurse=False):
            setattr(block, name, torch.zeros_like(buffer, device="cpu"))
            block._is_hf_initialized = False
    module.initialize_weights()  # of those blocks, while their parameters still take no memory
    for block in module.modules():
        for name, parameter in block.named_parameters(recurse=False):
            if id(parameter) not in skipped:  # its rows overlap, so that a large one takes no memory either
                values = torch.randn(sum(parameter.shape) + 1) * _DEVIATION + (parameter.ndim < 2 and name != "bias")
                setattr(block, name, nn.Parameter(values.as_strided(parameter.shape, [1] * parameter.ndim), False))
