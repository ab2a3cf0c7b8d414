"""Turns edits of weights into changes of results, which is all that the device can apply for one row."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.errors import StartupError
from tokenloom_worker.adapters.base import Base
from tokenloom_worker.adapters.folding import Folding, pieces
from tokenloom_worker.adapters.tuning import Edit, Tuning

_STEEPEST = 1e3  # ratio of a norm's new gain to its old; its bias is taken out of a rounded sum first


@dataclass(frozen=True)
class Effect:
    """On a module's result y: y * scale + x (left @ right) + shift, or x weight + shift."""

    left: Tensor | None = None  # these three as in `Edit`
    right: Tensor | None = None
    weight: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    added: Tensor | None = None  # [tokens past the base's, depth]


def find_effects(tuning: Tuning, vocab_size: int, base: Base, dtype: torch.dtype) -> dict[str, Effect]:
    modules, edits = base.modules, dict(tuning.edits)
    if vocab_size != modules.spec.vocab_size:
        edits = dict.fromkeys(modules.by_token, Edit()) | edits
    effects = {}
    for module, edit in edits.items():
        if modules.shapes[module].kind == "norm":
            effects[module] = _of_norm(module, edit, base)
        else:
            rows = vocab_size if module in modules.by_token else modules.shapes[module].rows
            effects[module] = _of_weight(module, _with_factor(module, edit, base), rows, base, dtype)
    return effects


def _with_factor(module: str, edit: Edit, base: Base) -> Edit:
    if (factor := base.factor(module)) is None:
        return edit
    if edit.magnitude is not None:
        raise StartupError(f"it has use_dora, but {module} is AWQ's, with scaled inputs")
    weight, right = (None if each is None else each * factor for each in (edit.weight, edit.right))
    return replace(edit, weight=weight, right=right)


def _of_norm(module: str, edit: Edit, base: Base) -> Effect:
    old, bias, has_bias = base.gain(module), base.bias(module), base.modules.shapes[module].bias
    new = None if edit.weight is None else base.gain(module, edit.weight)
    scale = None if new is None else torch.where(new == old, 1, new / old)
    if scale is not None and not scale.abs().max() < (_STEEPEST if has_bias else torch.inf):
        raise StartupError(
            f"it gives {module} a gain where the base's is zero or nearly; --merge-adapter can serve that"
        )
    shift = (bias if edit.bias is None else edit.bias) - (bias if scale is None else scale * bias)
    return Effect(scale=scale, shift=shift if has_bias else None)


def _of_weight(module: str, edit: Edit, rows: int, base: Base, dtype: torch.dtype) -> Effect:
    shape = base.modules.shapes[module]
    folding, known = Folding(edit, shape, partial(base.rows, module)), min(rows, shape.rows)
    unit_rows = bool(shape.source and shape.source.unit_rows)

    def merged(wanted: range) -> Tensor:
        parts = map(folding.merged, pieces(wanted, shape.depth))
        return torch.cat([(functional.normalize(part) if unit_rows else part).to(dtype) for part in parts])

    # peft saves whole tables beside their LoRA, and after adding a token. What equals the base is not held again.
    if (edit.weight is not None and not base.begins_with(module, edit.weight)) or (unit_rows and edit.left is not None):
        effect = Effect(weight=merged(range(known)))
    elif edit.left is not None and edit.right is not None:
        effect = _low_rank(edit.left[:known], edit.right, edit.scale, folding)
    else:
        effect = Effect()
    if rows > known:
        effect = replace(effect, added=merged(range(known, rows)))
    if shape.kind == "table":
        return effect

    gained = effect.scale is not None and shape.bias
    replaced = (effect.weight is not None or rows > known) and shape.bias
    if not (gained or replaced or rows < shape.rows or edit.bias is not None or edit.extra_bias is not None):
        return effect
    bias, shift = base.bias(module), torch.zeros(max(rows, shape.rows))
    wanted = bias if edit.bias is None else edit.bias
    shift[: len(wanted)] = wanted
    shift[len(wanted) :] = wanted.double().mean()
    if effect.weight is None:
        shift[:known] -= bias[:known] if effect.scale is None else bias[:known] * effect.scale
    if edit.extra_bias is not None:
        shift[: len(edit.extra_bias)] += edit.scale * edit.extra_bias
    shift[rows:] = -torch.inf  # tokens that the adapter's smaller vocabulary lacks
    return replace(effect, shift=shift)


def _low_rank(left: Tensor, right: Tensor, factor: float, folding: Folding) -> Effect:
    gains = None if folding.edit.magnitude is None else folding.gains
    if folding.shape.kind == "table":
        return Effect(left, right.float() * (factor if gains is None else factor * gains), scale=gains)
    gains = None if gains is None else gains[: len(left)]
    return Effect(left.float() * (factor if gains is None else factor * gains[:, None]), right, scale=gains)
