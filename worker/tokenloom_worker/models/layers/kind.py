"""What a layer kind declares. A layer is two blocks: a mixer, where tokens meet, and a feed-forward."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from torch import Tensor

from tokenloom_worker.kv_cache.spec import LayerCacheSpec
from tokenloom_worker.models.parameters import AdapterSite, LayerPaths, Parameters, SmoothingPair
from tokenloom_worker.models.runtime import ForwardPass, Runtime
from tokenloom_worker.models.shard import Shard
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.checks.probe import Probe

Spec = TypeVar("Spec")
# These two are made of op calls alone, so that they can be recorded.
MixerForward = Callable[[Rows, Tensor, ForwardPass], Tensor]
FeedForwardForward = Callable[[Rows, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class Block(ABC, Generic[Spec]):
    """One rank's part of half a layer, before any weight is read."""

    spec: Spec
    model: ModelSpec
    index: int  # of its layer
    shard: Shard

    @abstractmethod
    def parameters(self, paths: LayerPaths) -> Parameters:
        """The loader, the planner, adapters, quantization and calibration know of no weights but these."""

    @abstractmethod
    def divides_among(self, ranks: int) -> bool: ...

    @abstractmethod
    def describe_sizes(self) -> str:
        """For people: what `divides_among` depends on."""

    @abstractmethod
    def activation_width(self, fused: bool) -> int:
        """How many values a token holds at once. If `fused`, a matmul applies its activation as it goes."""

    @abstractmethod
    def weights_per_token(self) -> int:
        """How many a token is multiplied by."""

    @abstractmethod
    def extend_probe(self, probe: Probe) -> Probe:
        """Adds the sizes for which a starting worker should check its kernels."""

    def smoothing_pairs(self) -> Sequence[SmoothingPair]:
        return ()

    def extra_sites(self) -> dict[str, AdapterSite]:
        """Those that belong to no parameter."""
        return {}


class Mixer(Block[Spec]):
    output: ClassVar[str]  # its last matrix. The layer applies that, and so can first drop rows that nobody needs.

    @property
    @abstractmethod
    def cache(self) -> LayerCacheSpec: ...

    @abstractmethod
    def build(self, weights: Weights, runtime: Runtime) -> MixerForward:
        """The result takes the normed input, and gives the input of `output`."""


class FeedForward(Block[Spec]):
    sums_over_ranks: ClassVar[bool] = False  # whether it gives the whole sum, and not this rank's term

    @abstractmethod
    def build(self, weights: Weights, runtime: Runtime) -> FeedForwardForward:
        """The result takes the normed input and perhaps something to add, and gives this rank's term of the sum."""
