"""Divides a transformers module among peers, where its config's plan pairs column- with row-parallel layers."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom_worker.models.fallback.module import UnsupportedError
from tokenloom_worker.models.layers.attention import Attention
from tokenloom_worker.parallel.peers import Peers


def divide_module(decoder: Any, attention: Attention, rank: int, peers: Peers) -> None:
    """Attention must divide. Any other block that does not stays whole on every rank, as the vocabulary does."""
    plan = decoder.config.base_model_tp_plan or {}
    for path, block in decoder.named_modules():
        linears = {name: child for name, child in block.named_children() if isinstance(child, nn.Linear)}
        styles = {name: plan.get(re.sub(r"\.\d+\.", ".*.", f"{path}.{name}")) for name in linears}
        paired, attends = set(styles.values()) == {"colwise", "rowwise"}, hasattr(block, "is_causal")
        if attends and not paired:
            raise UnsupportedError("transformers has no plain tensor-parallel plan for its attention")
        for name, linear in linears.items() if paired else ():
            size = linear.out_features if styles[name] == "colwise" else linear.in_features
            own = _heads(size, attention) if attends else _part(size, rank, peers)
            _divide(linear, own, peers if styles[name] == "rowwise" else None)
        if _is_experts(block):
            width = block.down_proj.shape[2]
            own = _part(width, rank, peers)
            block.gate_up_proj = _kept(block.gate_up_proj.unflatten(1, (2, width))[:, :, own].flatten(1, 2))
            block.down_proj = _kept(block.down_proj[:, :, own])
            _sum_outputs(block, peers)


def _is_experts(block: nn.Module) -> bool:
    """Whether it is [experts, gate then up, hidden] and [experts, hidden, width], and nothing else."""
    shapes = {name: parameter.shape for name, parameter in block.named_parameters()}
    if shapes.keys() != {"gate_up_proj", "down_proj"} or len(shapes["down_proj"]) != 3:
        return False
    experts, hidden, width = shapes["down_proj"]
    return shapes["gate_up_proj"] == (experts, 2 * width, hidden) and getattr(block, "is_concatenated", True)


def _heads(size: int, attention: Attention) -> slice:
    spec = attention.spec
    heads = {spec.kv_heads: attention.kv_heads, spec.heads: attention.heads}.get(size // spec.head_size)
    if heads is None:
        raise UnsupportedError("its attention has fused projections, which cannot be divided")
    return slice(heads.start * spec.head_size, heads.stop * spec.head_size)


def _part(size: int, rank: int, peers: Peers) -> slice:
    return slice(size * rank // peers.count, size * (rank + 1) // peers.count)


def _divide(linear: Any, own: slice, summed_over: Peers | None) -> None:
    linear.weight = _kept(linear.weight[:, own] if summed_over else linear.weight[own])
    if linear.bias is not None:
        linear.bias = _kept(linear.bias * (own.start == 0) if summed_over else linear.bias[own])
    if summed_over:
        _sum_outputs(linear, summed_over)


def _sum_outputs(block: nn.Module, peers: Peers) -> None:
    block.register_forward_hook(lambda _, __, y: peers.sum(y.reshape(-1, y.shape[-1])).view(y.shape))


def _kept(part: Tensor) -> nn.Parameter:
    return nn.Parameter(part.clone(memory_format=torch.contiguous_format), requires_grad=False)
