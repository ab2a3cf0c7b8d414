"""Rounds a matrix so that its outputs, not its weights, change least: the method of GPTQ.

Inputs are rounded one by one, the loudest first, and each one's error is taken up by those that are still free.
Steps are fixed beforehand, so groups stay consecutive inputs.
"""

import torch
from torch import Tensor

from tokenloom_worker.calibration.observing import Inputs
from tokenloom_worker.calibration.schemes import OutputScheme

_BLOCK = 64  # inputs whose errors reach the later ones in one matmul
_CLIPPINGS = (1.0, 0.94, 0.88, 0.82, 0.76, 0.7)


def runs(weight: Tensor, group: int | None) -> Tensor:  # [outputs, groups, inputs of a group]
    return torch.unflatten(weight, -1, (-1, group or weight.shape[-1]))


def weight_scales(groups: Tensor, scheme: OutputScheme) -> Tensor:
    """The least that clip nothing."""
    return torch.maximum(groups.amax(-1, keepdim=True) / scheme.largest, groups.amin(-1, keepdim=True) / scheme.least)


def nearest(scaled: Tensor, scheme: OutputScheme) -> Tensor:
    clipped = scaled.clamp(scheme.least, scheme.largest)
    return clipped.to(torch.float8_e4m3fn).float() if scheme.floating else clipped.round_()


def storable(steps: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded up, so that they clip no more than before, and never 0."""
    kind = torch.finfo(dtype)
    return (steps * (1 + kind.eps / 2) + max(kind.tiny * kind.eps, 1e-30)).to(dtype)


def round_matrix(weight: Tensor, inputs: Inputs, scheme: OutputScheme, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The levels, [outputs, inputs] in float32, and their steps, [outputs, groups] in `dtype`."""
    power = inputs.moments.diagonal()
    stored = _choose_steps(runs(weight, scheme.group), runs(power, scheme.group), scheme, dtype)
    order = power.argsort(descending=True, stable=True)
    shares = _shares(damped(inputs), order)
    columns, steps = weight.T[order], stored.float().T.contiguous()  # [inputs, outputs], [groups, outputs]
    groups = (order // (scheme.group or len(order))).tolist()
    for start in range(0, len(order), _BLOCK):
        stop = start + _BLOCK
        block, near = columns[start:stop], shares[start:stop, start:stop].T.contiguous()
        errors = torch.zeros_like(block)
        for column, error, share, group in zip(block, errors, near, groups[start:stop], strict=True):
            wanted, step = torch.addmv(column, errors.T, share, alpha=-1), steps[group]
            column.copy_(nearest(wanted / step, scheme))
            torch.addcmul(wanted, column, step, value=-1, out=error)
        columns[stop:].addmm_(shares[start:stop, stop:].T, errors, alpha=-1)
    return columns[order.argsort()].T.contiguous(), stored


def _choose_steps(groups: Tensor, power: Tensor, scheme: OutputScheme, dtype: torch.dtype) -> Tensor:
    """With 16 levels it pays to clip a group's largest weight, unless its input is loud."""
    whole = weight_scales(groups, scheme)
    if scheme.bits == 8:
        return storable(whole, dtype)[..., 0]
    tried = torch.stack([storable(whole * clipping, dtype).float() for clipping in _CLIPPINGS])
    errors = [nearest(groups / steps, scheme).mul_(steps).sub_(groups).square_().mul_(power).sum(-1) for steps in tried]
    return tried[..., 0].gather(0, torch.stack(errors).argmin(0, keepdim=True))[0].to(dtype)


def damped(inputs: Inputs) -> Tensor:
    """The moments. With few tokens for their size, much of the correlation is chance, so it counts for less."""
    moments, power = inputs.moments.clone(), inputs.moments.diagonal()
    moments.diagonal().add_(power * (0.01 + 0.5 * len(power) / inputs.tokens) + 0.01 * power.median() + 1e-20)
    return moments


def _shares(moments: Tensor, order: Tensor) -> Tensor:
    """Row i says how much of the error of input order[i] each later one takes up."""
    # The upper Cholesky factor of the inverse is the inverse of the factor taken from the last input backwards.
    moments = moments[order.flip(0)[:, None], order.flip(0)]
    moments = torch.linalg.cholesky(moments).flip(0, 1)
    identity = torch.eye(len(order), device=order.device)
    shares: Tensor = torch.linalg.solve_triangular(moments / moments.diagonal(), identity, upper=True)
    return shares
