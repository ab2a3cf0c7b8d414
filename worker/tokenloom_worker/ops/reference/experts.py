"""Routes tokens in plain torch, and runs their experts one at a time on any device's dense ops."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_worker.ops.adapters import Site
from tokenloom_worker.ops.codes import CodedMatrix, Remap
from tokenloom_worker.ops.interface import (
    Activation,
    ExpertAdapters,
    ExpertGroup,
    Experts,
    ExpertWeight,
    GroupedScores,
    Ops,
    Routes,
    RoutingRule,
)


def group_experts(weights: Sequence[ExpertWeight]) -> ExpertGroup:
    """If some have a remap, the others get one that changes nothing."""
    forms = [_describe(weight) for weight in weights]
    for index, form in enumerate(forms):
        if form != forms[0]:
            found = f"the first is {forms[0]}, and number {index} is {form}"
            raise ValueError(f"a layer's experts must be alike, but {found}")
    if remap := next((weight.remap for weight in weights if weight.remap), None):
        order = torch.arange(len(remap.order), dtype=torch.int32, device=remap.order.device)
        same = Remap(order, torch.zeros_like(remap.shift), torch.ones_like(remap.factor))
        weights = [ExpertWeight(matrix, own or same) for matrix, own in weights]
    return ExpertGroup(tuple(weights))


def route(logits: Tensor, rule: RoutingRule) -> Routes:
    if rule.grouped:
        return _route_in_groups(logits.float().sigmoid(), rule, rule.grouped)
    chosen = _highest(logits.float(), rule.top_k)
    if rule.renormalize:
        weights = logits.float().gather(1, chosen).softmax(1)
    else:
        weights = logits.float().softmax(1).gather(1, chosen)
    return Routes(chosen.int(), weights * rule.scale)


def _route_in_groups(scores: Tensor, rule: RoutingRule, grouped: GroupedScores) -> Routes:
    ranks = torch.unflatten(scores + grouped.bias, 1, (grouped.groups, -1))
    groups = _highest(ranks.topk(2).values.sum(2), grouped.chosen_groups)
    closed = torch.ones_like(ranks[..., 0], dtype=torch.bool).scatter_(1, groups, False)
    chosen = _highest(ranks.masked_fill(closed[..., None], -torch.inf).flatten(1), rule.top_k)
    weights = scores.gather(1, chosen)
    weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if rule.renormalize else weights
    return Routes(chosen.int(), weights * rule.scale)


def _highest(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=1, descending=True, stable=True).indices[:, :count]


def mix_experts(ops: Ops, x: Tensor, routes: Routes, experts: Experts, adapters: ExpertAdapters | None) -> Tensor:
    held, width = routes.experts - experts.first, experts.mlp_out.weights[0].matrix.width
    weighted = torch.zeros((*held.shape, width), dtype=torch.float32, device=x.device)
    for expert in set(held.flatten().tolist()) & set(range(len(experts.mlp_in.weights))):
        rows, choices = (held == expert).nonzero(as_tuple=True)
        own = adapters and ExpertAdapters(adapters.slots[rows], *(site_of(site, expert) for site in adapters[1:]))
        weighted[rows, choices] = _run(ops, x[rows], experts, expert, own) * routes.weights[rows, choices, None]
    return sum(weighted.unbind(1), start=torch.zeros_like(weighted[:, 0])).to(x.dtype)


def _run(ops: Ops, x: Tensor, experts: Experts, expert: int, adapters: ExpertAdapters | None) -> Tensor:
    mlp_in, mlp_out = experts.mlp_in.weights[expert], experts.mlp_out.weights[expert]
    if mlp_in.matrix.gated:
        wide = multiply(ops, x, mlp_in, experts.activation)
    else:
        wide = multiply(ops, x, mlp_in)
        wide = ops.adapt(wide, x, adapters.slots, adapters.mlp_in) if adapters else wide
        wide = ops.activate(wide, experts.activation, experts.gated)
    y = multiply(ops, wide, mlp_out)
    return ops.adapt(y, wide, adapters.slots, adapters.mlp_out) if adapters else y


def multiply(ops: Ops, x: Tensor, weight: ExpertWeight, activation: Activation = "none") -> Tensor:
    x = ops.remap(x, weight.remap) if weight.remap else x
    if isinstance(weight.matrix, CodedMatrix):
        return ops.coded_linear(x, weight.matrix, activation)
    return ops.linear(x, weight.matrix, activation)


def site_of(site: Site, expert: int) -> Site:
    return replace(site, entries=site.entries[expert])


def _describe(weight: ExpertWeight) -> str:
    matrix = weight.matrix
    if isinstance(matrix, CodedMatrix):
        kind, biased = repr(matrix.coding), "bias" in matrix.tensors
    else:
        kind, biased = str(matrix.data.dtype), matrix.bias is not None
    return f"{matrix.width} by {matrix.depth}{', gated' * matrix.gated}{', with a bias' * biased}, in {kind}"
