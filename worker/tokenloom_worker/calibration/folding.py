"""Rescales channels of a layer without changing what it computes.

A fold divides a matrix's inputs where they are made, and multiplies the weights that read them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_worker.models.layer import LayerPlan
from tokenloom_worker.models.layers.attention import Attention
from tokenloom_worker.models.parameters import LayerPaths, NormSource
from tokenloom_worker.models.spec import LayerNames
from tokenloom_worker.weights.checkpoint import Checkpoint
from tokenloom_worker.weights.linear import LAYER_ROLES, LinearSource


@dataclass(frozen=True)
class Fold:
    readers: Sequence[str]  # matrices, which all have the same inputs
    channels: Tensor  # [inputs] which factor each takes
    divide: Callable[[Tensor], Tensor]  # divides the source by about these factors, and returns what it took


class StoredLayer:
    """A layer's tensors in float32, as its checkpoint lays them out. A matrix's modules are stacked."""

    def __init__(self, plan: LayerPlan, names: LayerNames, checkpoint: Checkpoint, place: torch.device) -> None:
        assert isinstance(plan.mixer, Attention)
        self.attention, self.attention_module = plan.mixer, plan.mixer.module(LayerPaths(names, plan.index))
        self._plan, self._names = plan, names
        self._checkpoint, self._place, self._dtype = checkpoint, place, checkpoint.dtype
        self._parts = plan.parameters(names)
        self._matrices = {name: part for name, part in self._parts.items() if isinstance(part, LinearSource)}
        self.sources = {name: part for name, part in self._matrices.items() if part.role in LAYER_ROLES}  # to quantize
        self.weights = {name: self._read(list(each.modules), "weight") for name, each in self._matrices.items()}
        self._biases = {
            name: self._read(list(each.modules), "bias") for name, each in self._matrices.items() if each.bias
        }
        self._norms: dict[str, Tensor] = {}  # those that a fold has changed

    def unquantized(self) -> dict[str, Tensor]:
        """Biases, norms and routers by their names in the checkpoint. Folds leave them exact in its dtype."""
        tensors = dict(self._norms)
        kept = {name: self.weights[name] for name in self._matrices if name not in self.sources}
        for kind, stacked in (("bias", self._biases), ("weight", kept)):
            for name, tensor in stacked.items():
                modules = self._matrices[name].modules
                tensors |= zip(
                    (f"{each}.{kind}" for each in modules), tensor.split(list(modules.values())), strict=True
                )
        return {name: tensor.to(self._dtype) for name, tensor in tensors.items()}

    def folds(self) -> Iterator[Fold]:
        """Those that are exact for this kind of layer."""
        for name, readers in self._plan.norm_readers(self._names).items():
            if isinstance(norm := self._parts[name], NormSource) and norm.gain:
                kept = [reader for reader in readers if reader not in self.sources]
                quantized = [reader for reader in readers if reader in self.sources]
                yield Fold(quantized, torch.arange(norm.size, device=self._place), self._norm_divider(norm, kept))
        for block in self._plan.blocks:
            for pair in block.smoothing_pairs():
                yield Fold([pair.reader], pair.channels.to(self._place), self._row_divider(pair.writer, pair.outputs))

    def apply(self, fold: Fold, factors: Tensor) -> Tensor:
        """Returns what each input is now divided by."""
        taken = fold.divide(factors)[fold.channels]
        for name in fold.readers:
            self.weights[name] *= taken
        return taken

    def divide_keys(self, factors: Tensor) -> Tensor:
        """And multiplies queries. Factors are [KV heads, head size], equal within a rotating pair; so is the result."""
        attention, queries = self.attention, self.attention.query_width
        if attention.head_norm in self._parts:
            return torch.ones_like(factors)
        keys = self._row_divider(attention.input, slice(queries, queries + attention.key_width))
        taken = keys(factors.flatten()).view_as(factors)
        by_query_head = taken.repeat_interleave(len(attention.heads) // len(attention.kv_heads), 0)
        self._row_divider(attention.input, slice(queries))(1 / by_query_head.flatten())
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

    def _norm_divider(self, norm: NormSource, kept: Sequence[str]) -> Callable[[Tensor], Tensor]:
        """`kept` are the matrices that read it and stay in floats."""

        def divide(factors: Tensor) -> Tensor:
            [module], before = norm.modules, self._read(norm.modules, "weight")
            factors, gain = _powers_of_two(factors) if norm.bias or kept else factors, before + norm.offset
            if norm.bias:
                self._norms[f"{module}.bias"] = self._read(norm.modules, "bias") / factors
            stored = (gain / factors - norm.offset).to(self._dtype).float()
            stored = torch.where(stored + norm.offset == 0, before, stored)  # a gain that would round to nothing
            self._norms[f"{module}.weight"] = stored
            taken = torch.where(gain == 0, factors, gain / (stored + norm.offset))
            for name in kept:
                self.weights[name] *= taken
            return taken

        return divide

    def _read(self, modules: Sequence[str], kind: str) -> Tensor:
        stored = (self._checkpoint.read(f"{module}.{kind}")[0] for module in modules)
        return torch.cat([each.to(self._place, torch.float32) for each in stored])


def _powers_of_two(factors: Tensor) -> Tensor:
    """A 16-bit bias or router can be divided by no others without being rounded again."""
    return factors.log2().round().exp2()
