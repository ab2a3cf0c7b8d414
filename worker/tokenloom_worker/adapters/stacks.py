"""Gives each expert its own tensors, where peft has adapted the tensor in which transformers stacks them all."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from tokenloom_worker.adapters.modules import Modules
from tokenloom_worker.models.views import find_pieces

_WRAPPERS = re.compile(r"^base_model\.(model\.)?|\.base_layer(?=\.)")
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


class Unstacked(NamedTuple):
    tensors: dict[str, Tensor]
    targets: dict[str, str]  # for each module that was given a LoRA here, the name by which peft's patterns know it


def unstack(tensors: Mapping[str, Tensor], modules: Modules) -> Unstacked:
    """Tensors that fit none of the family's aliases stay as they are."""
    result = Unstacked(dict(tensors), {})
    for name, tensor in tensors.items():
        plain = _WRAPPERS.sub("", name)
        for piece in find_pieces(plain, tensor.shape, modules.names):  # a whole copy, from modules_to_save
            result.tensors[piece.name] = piece.cut(tensor)
            result.tensors.pop(name, None)
        if name.endswith(_DOWN) and (up := tensors.get(partner := name.removesuffix(_DOWN) + _UP)) is not None:
            for target, module, own_down, own_up in _split(plain.removesuffix(_DOWN), tensor, up, modules):
                result.tensors.update({module + _DOWN: own_down, module + _UP: own_up})
                result.targets[module] = target
                result.tensors.pop(name, None)
                result.tensors.pop(partner, None)
    return result


def _split(parent: str, down: Tensor, up: Tensor, modules: Modules) -> Iterator[tuple[str, str, Tensor, Tensor]]:
    """peft names the module and not its parameter, so only the shapes say which one a LoRA is for.

    Of a stack, `down` is [experts * rank, inputs] and `up` [outputs, rank * experts].
    """
    if down.ndim != 2 or up.ndim != 2 or len(down) != up.shape[1]:
        return
    sides = (down.shape[1], len(up)) if modules.names.layer.interleaved_stacks else (len(up), down.shape[1])
    for alias, named in modules.names.layer.aliases.items():
        target = f"{parent}.{alias.rpartition('.')[2]}"
        stack = [1] if "{}" in named[0] else []
        pieces = find_pieces(target, (*stack, *sides), modules.names)
        if not target.endswith(f".{alias}") or not pieces or not (first := modules.find(pieces[0].module)):
            continue
        if (modules.shapes[first].rows, modules.shapes[first].depth) != (len(pieces[0].rows), down.shape[1]):
            continue
        count = _count_experts(target.removesuffix(alias) + named[0], modules) if stack else 1
        if len(down) % count == 0:
            downs, ups = down.view(count, -1, down.shape[1]), up.view(len(up), -1, count)
            for piece in find_pieces(target, (*[count] * len(stack), *sides), modules.names):
                expert = piece.expert or 0
                yield target, piece.module, downs[expert], ups[piece.row_slice, :, expert]
        return


def _count_experts(pattern: str, modules: Modules) -> int:
    count = 0
    while modules.find(pattern.format(count)):
        count += 1
    return count
