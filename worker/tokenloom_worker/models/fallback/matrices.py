"""Finds the matrices of a transformers module, and puts stand-ins where it keeps them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenloom_worker.models.fallback.module import UnsupportedError
from tokenloom_worker.weights.linear import LinearSource, LinearWeight, Role

_STACKS = ("gate_up_proj", "up_proj", "down_proj")  # of experts
_USES = {False: ("linear", "embedding"), True: ("matmul", "__matmul__")}  # by whether a weight is transposed


@dataclass(frozen=True)
class ModuleMatrix:
    """One parameter: a matrix, or a stack of experts."""

    name: str
    role: Role
    places: Sequence[tuple[nn.Module, str]]  # each block that holds it, with the attribute; a tied table has two

    @property
    def values(self) -> Tensor:
        values: Tensor = getattr(*self.places[0])
        return values

    @property
    def transposed(self) -> bool:
        return bool(getattr(self.places[0][0], "is_transposed", False))

    @property
    def stack(self) -> Tensor:  # [experts or 1, outputs, inputs]
        stack = self.values if self.values.ndim == 3 else self.values[None]
        return stack.mT if self.transposed else stack

    def source(self, index: int = 0) -> LinearSource:
        _, width, depth = self.stack.shape
        return LinearSource.whole(f"{self.name}.{index}", width, depth, self.role)

    def replace_with(self, weights: Sequence[LinearWeight], place: torch.device, activations: torch.dtype) -> None:
        """There is one of `weights` for each expert."""
        values = self.values
        stand_ins = [
            StandIn(each, values.shape[-2:], values.dtype, place, activations, self.transposed) for each in weights
        ]
        for block, attribute in self.places:
            delattr(block, attribute)
            setattr(block, attribute, stand_ins if values.ndim == 3 else stand_ins[0])


@dataclass(frozen=True)
class StandIn:
    """torch hands it every function that it is an argument of. So a block's own code runs as it is, around our ops."""

    weight: LinearWeight
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    activations: torch.dtype  # that the ops take
    transposed: bool  # whether it stands for [inputs, outputs], to the right of a matmul

    def to(self, dtype: torch.dtype) -> "StandIn":
        """A product has the dtype of its input anyway."""
        return self

    def float(self) -> "StandIn":
        return self

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Sequence[Any], kwargs: dict[str, Any] | None = None
    ) -> Tensor:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        own, x = given.get("weight"), given["input"]
        if not isinstance(own, StandIn) or function.__name__ not in _USES[own.transposed]:
            raise UnsupportedError(f"it uses {function.__name__} on a weight, which cannot then be quantized")
        if function is functional.embedding:
            return own.weight.lookup(x.flatten().int()).to(own.dtype).reshape(*x.shape, -1)
        rows, width = x.reshape(-1, x.shape[-1]).to(own.activations).contiguous(), own.shape[own.transposed]
        y = own.weight.apply(rows) if len(rows) else rows.new_empty(0, width)  # an expert may get no token
        y = y if given.get("bias") is None else y + given["bias"]
        return y.to(x.dtype).reshape(*x.shape[:-1], width)


def is_tied(module: Any) -> bool:
    return getattr(module.get_output_embeddings(), "weight", None) is module.get_input_embeddings().weight


def find_matrices(module: Any) -> list[ModuleMatrix]:
    """The embedding, the head and those of the text model's layers."""
    found: dict[int, ModuleMatrix] = {}
    for name, role, block, attribute in _places(module):
        first = found.setdefault(id(getattr(block, attribute)), ModuleMatrix(name, role, ()))
        found[id(getattr(block, attribute))] = replace(first, places=(*first.places, (block, attribute)))
    return list(found.values())


def _places(module: Any) -> Iterator[tuple[str, Role, nn.Module, str]]:
    embedding, head, decoder = module.get_input_embeddings(), module.get_output_embeddings(), module.get_decoder()
    if isinstance(embedding, nn.Embedding):
        yield "embedding", "embedding", embedding, "weight"
    if isinstance(head, nn.Linear):
        yield "head", "head", head, "weight"
    # Routers go by many names. They have an output for each expert, or one for a shared expert's gate.
    config = module.config.get_text_config().to_dict()
    routers = [1, *(value for key, value in config.items() if "experts" in key)]
    for path, block in decoder.named_modules():
        # Nothing says which matrices read a norm, so all get the finer rounding of those that do.
        if isinstance(block, nn.Linear) and block is not head:
            yield path, "router" if block.out_features in routers else "block_input", block, "weight"
        elif hasattr(block, "is_transposed"):  # transformers' common form of experts
            yield from ((f"{path}.{name}", "block_input", block, name) for name in _STACKS if hasattr(block, name))
