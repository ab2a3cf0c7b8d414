"""Gathers what the embedding, the layers and the head declare into one list of a rank's parameters."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from tokenloom_worker.models.embedding import Embedding
from tokenloom_worker.models.heads.drafter import drafter_parameters
from tokenloom_worker.models.heads.language_model import LanguageModelHead
from tokenloom_worker.models.heads.pooling import PoolingHead
from tokenloom_worker.models.layer import LayerPlan, plan_layers
from tokenloom_worker.models.parameters import AdapterSite, NormSource, Parameter, Parameters, TensorSource
from tokenloom_worker.models.shard import Shard
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.weights.linear import LinearSource

T = TypeVar("T")


@dataclass(frozen=True)
class Blueprint:
    spec: ModelSpec
    names: TensorNames
    shard: Shard
    stores_head: bool = True  # whether the checkpoint has a weight under the head's name
    has_bias: Callable[[str], bool] | None = None  # for formats that give modules a bias where the model has none
    adapted: bool = False  # adapters come between a matmul and its gate

    @cached_property
    def layers(self) -> list[LayerPlan]:
        return plan_layers(self.spec, self.shard)

    def parameters(self) -> Parameters:
        """Those of a layer have its index and a dot before their names."""
        parameters = self._outside_layers()
        for layer in self.layers:
            parameters |= _in_layer(layer.index, layer.parameters(self.names.layer))
        return {name: self._as_loaded(parameter) for name, parameter in parameters.items()}

    def sites(self) -> dict[str, AdapterSite]:
        """Named as the parameters are."""
        parameters = replace(self, adapted=True).parameters()
        sites = {name: self._site(each) for name, each in parameters.items() if not isinstance(each, TensorSource)}
        if self.shard.layers.start == 0:
            sites |= Embedding(self.spec, self.shard).extra_sites()
        for layer in self.layers:
            for block in layer.blocks:
                sites |= _in_layer(layer.index, block.extra_sites())
        return sites

    def _outside_layers(self) -> Parameters:
        if self.spec.drafter:
            return drafter_parameters(self.spec, self.spec.drafter, self.names, self.stores_head)
        parameters: Parameters = {}
        if self.shard.layers.start == 0:
            parameters |= Embedding(self.spec, self.shard).parameters(self.names)
        if self.spec.pooling:
            parameters |= PoolingHead(self.spec, self.spec.pooling).parameters(self.names, self.stores_head)
        elif self.shard.layers.stop == self.spec.layers:
            parameters |= LanguageModelHead(self.spec, self.shard).parameters(self.names, self.stores_head)
        return parameters

    def _as_loaded(self, parameter: Parameter) -> Parameter:
        if isinstance(parameter, TensorSource):
            return parameter
        if self.has_bias and all(map(self.has_bias, parameter.modules)):
            parameter = replace(parameter, bias=True)
        if self.adapted and not isinstance(parameter, NormSource):
            parameter = replace(parameter, gated=False)
        return parameter

    def _site(self, source: LinearSource | NormSource) -> AdapterSite:
        vocabulary = self.shard.vocabulary
        if isinstance(source, NormSource):
            return AdapterSite((source.row_width or source.size,), source=source)
        if source.is_table:
            return AdapterSite((source.depth,), vocabulary.start if source.role == "embedding" else 0, source)
        if source.flipped:
            return AdapterSite((source.depth,), source=source)
        if source.role == "head":  # the base's tokens, then the added ones
            known = len(vocabulary[: max(self.spec.vocab_size - vocabulary.start, 0)])
            return AdapterSite((known, source.width - known), source=source)
        return AdapterSite(tuple(member.width for member in source.apart()), source=source)


def by_layer(named: Mapping[str, T]) -> defaultdict[int | None, dict[str, T]]:
    """Takes the layers' indices out of a blueprint's names. What lies outside the layers is under None."""
    grouped: defaultdict[int | None, dict[str, T]] = defaultdict(dict)
    for name, value in named.items():
        index, dot, own = name.partition(".")
        grouped[int(index) if dot else None][own or name] = value
    return grouped


def _in_layer(index: int, named: Mapping[str, T]) -> dict[str, T]:
    return {f"{index}.{name}": value for name, value in named.items()}
