"""Rescales channels of a layer without changing what it computes.

A fold divides a matrix's inputs where they are made, and multiplies the weights that read them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_worker.models.parts import Blueprint, NormSource
from tokenloom_worker.weights.checkpoint import Checkpoint
from tokenloom_worker.weights.linear import LinearSource


@dataclass(frozen=True)
class Fold:
    readers: Sequence[str]  # matrices, which all have the same inputs
    channels: Tensor  # [inputs] which factor each takes
    divide: Callable[[Tensor], Tensor]  # divides the source by about these factors, and returns what it took


class StoredLayer:
    """A layer's tensors in float32, as its checkpoint lays them out. A matrix's modules are stacked."""

    def __init__(self, blueprint: Blueprint, index: int, checkpoint: Checkpoint, place: torch.device) -> None:
        self._spec, self._checkpoint, self._place, self._dtype = blueprint.spec, checkpoint, place, checkpoint.dtype
        parts = replace(blueprint, share=replace(blueprint.share, layers=range(index, index + 1))).parts()
        self._parts = {name.partition(".")[2]: part for name, part in parts.items() if "." in name}
        self.sources = {name: part for name, part in self._parts.items() if isinstance(part, LinearSource)}
        self.weights = {name: self._read(list(each.modules), "weight") for name, each in self.sources.items()}
        self._biases = {
            name: self._read(list(each.modules), "bias") for name, each in self.sources.items() if each.bias
        }
        self._norms: dict[str, Tensor] = {}  # those that a fold has changed

    def vectors(self) -> dict[str, Tensor]:
        """Biases and norms by their names in the checkpoint. Folds leave them exact in its dtype."""
        vectors = dict(self._norms)
        for name, bias in self._biases.items():
            modules = self.sources[name].modules
            vectors |= zip((f"{module}.bias" for module in modules), bias.split(list(modules.values())), strict=True)
        return {name: vector.to(self._dtype) for name, vector in vectors.items()}

    def folds(self) -> Iterator[Fold]:
        """Those that are exact for this kind of block."""
        spec, attention, width = self._spec, self._spec.attention, self._spec.mlp.width
        shared = ["mlp_in"] if spec.parallel_residual and "mlp_norm" not in self._parts else []
        for name, readers in (("attention_norm", ["qkv", *shared]), ("mlp_norm", ["mlp_in"])):
            norm = self._parts.get(name)
            if isinstance(norm, NormSource) and norm.gain and not spec.normed_residual:  # which reads the norm too
                yield Fold(readers, self._count(norm.size), self._norm_divider(norm))
        values = self._count(attention.kv_heads * attention.head_size)
        by_query_head = values.view(attention.kv_heads, 1, -1).expand(-1, attention.heads // attention.kv_heads, -1)
        yield Fold(["attention_out"], by_query_head.flatten(), self._row_divider("qkv", slice(-len(values), None)))
        if spec.mlp.gated or spec.mlp.activation == "relu":  # no other activation lets a factor through
            yield Fold(["mlp_out"], self._count(width), self._row_divider("mlp_in", slice(-width, None)))

    def apply(self, fold: Fold, factors: Tensor) -> Tensor:
        """Returns what each input is now divided by."""
        taken = fold.divide(factors)[fold.channels]
        for name in fold.readers:
            self.weights[name] *= taken
        return taken

    def divide_keys(self, factors: Tensor) -> Tensor:
        """And multiplies queries. Factors are [KV heads, head size], equal within a rotating pair; so is the result."""
        attention = self._spec.attention
        if "head_norm" in self._parts:
            return torch.ones_like(factors)
        queries = attention.heads * attention.head_size
        taken = self._row_divider("qkv", slice(queries, queries + factors.numel()))(factors.flatten()).view_as(factors)
        by_query_head = taken.repeat_interleave(attention.heads // attention.kv_heads, 0)
        self._row_divider("qkv", slice(queries))(1 / by_query_head.flatten())
        return taken

    def _row_divider(self, name: str, outputs: slice) -> Callable[[Tensor], Tensor]:
        """`outputs` are in the decoder's order."""
        source = self.sources[name]
        stored = torch.tensor([row for run in source.outputs for row in run])
        rows = (stored if source.order is None else stored[source.order])[outputs].to(self._place)

        def divide(factors: Tensor) -> Tensor:
            if source.bias:
                factors = _powers_of_two(factors)
                self._biases[name][rows] /= factors
            self.weights[name][rows] /= factors[:, None]
            return factors

        return divide

    def _norm_divider(self, norm: NormSource) -> Callable[[Tensor], Tensor]:
        def divide(factors: Tensor) -> Tensor:
            [module], gain = norm.modules, self._read(norm.modules, "weight")
            if norm.bias:
                factors = _powers_of_two(factors)
                self._norms[f"{module}.bias"] = self._read(norm.modules, "bias") / factors
            self._norms[f"{module}.weight"] = stored = (gain / factors).to(self._dtype).float()
            return torch.where(stored == 0, factors, gain / stored)

        return divide

    def _read(self, modules: Sequence[str], kind: str) -> Tensor:
        stored = (self._checkpoint.read(f"{module}.{kind}")[0] for module in modules)
        return torch.cat([each.to(self._place, torch.float32) for each in stored])

    def _count(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self._place)


def _powers_of_two(factors: Tensor) -> Tensor:
    """A 16-bit bias can be divided by no others without being rounded again."""
    return factors.log2().round().exp2()
