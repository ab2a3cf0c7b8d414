"""What the mixers that keep a state in place of keys and values have in common."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from tokenloom_worker.kv_cache.spec import StateSpec
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.layers.kind import Mixer
from tokenloom_worker.models.parameters import Parameters, TensorSource
from tokenloom_worker.models.spec import BlockSpec, LayerSpec, ModelSpec
from tokenloom_worker.models.weights import Weights
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.recurrent import LARGEST_HEAD, MOST_TAPS, Convolution, ConvolutionShape, ScanShape

Spec = TypeVar("Spec")


def with_recurrent_layers(
    spec: ModelSpec, config: Config, mixer: BlockSpec, called: Collection[str], attends: Callable[[int], bool]
) -> ModelSpec:
    """Gives `mixer` to the layers that `layer_types` calls so. Without that key, `attends` says which do not get it."""
    recurrent = [not attends(index) for index in range(spec.layers)]
    if (listed := config.values.get("layer_types")) is not None:
        known = ("full_attention", "attention", *called)
        if not isinstance(listed, list) or len(listed) != spec.layers or any(kind not in known for kind in listed):
            raise config.error("layer_types", f"one of {', '.join(known)} for each layer")
        recurrent = [kind in called for kind in listed]
    layers = {index: LayerSpec(mixer, spec.layer(index).feed_forward) for index, on in enumerate(recurrent) if on}
    return replace(spec, other_layers={**(spec.other_layers or {}), **layers})


def read_taps(config: Config, key: str, default: int) -> int:
    if not 2 <= (taps := config.count(key, default)) <= MOST_TAPS:
        raise config.error(key, f"from 2 to {MOST_TAPS}")
    return taps


def read_head_size(config: Config, key: str, default: int) -> int:
    if (size := config.count(key, default)) > LARGEST_HEAD:
        raise config.error(key, f"at most {LARGEST_HEAD}")
    return size


def convolution_parameters(module: str, channels: int, taps: int, bias: bool, own: Sequence[range]) -> Parameters:
    """`own` are this rank's channels, in the order in which it convolves them."""
    parameters: Parameters = {"taps": TensorSource(f"{module}.weight", (channels, 1, taps), own)}
    return parameters | ({"taps_bias": TensorSource(f"{module}.bias", (channels,), own)} if bias else {})


def loaded_convolution(weights: Weights, shape: ConvolutionShape, silu: bool) -> Convolution:
    return Convolution(shape, weights.tensors["taps"][:, 0].T.contiguous(), weights.tensors.get("taps_bias"), silu)


class ScanningMixer(Mixer[Spec]):
    """It convolves its queries, keys and values, and then scans them. Ranks divide its heads."""

    @property
    @abstractmethod
    def whole(self) -> ScanShape:
        """Of the layer, on all ranks together."""

    @property
    @abstractmethod
    def taps(self) -> int: ...

    @property
    def heads(self) -> range:
        return self.shard.part(self.whole.heads)

    @property
    def key_heads(self) -> range:
        return self.shard.part_or_copy(self.whole.key_heads)

    @property
    def scanned(self) -> ScanShape:
        return self.whole._replace(heads=len(self.heads), key_heads=len(self.key_heads))

    @property
    def convolved(self) -> ConvolutionShape:
        return ConvolutionShape(self.scanned.input_width, self.taps)

    @property
    def cache(self) -> StateSpec:
        return StateSpec((self.convolved.state, self.scanned.state))

    def divides_among(self, ranks: int) -> bool:
        heads, key_heads = self.whole.heads, self.whole.key_heads
        return heads % ranks == 0 and 0 in (key_heads % ranks, ranks % key_heads)

    def describe_sizes(self) -> str:
        return f"{self.whole.heads} recurrent heads with {self.whole.key_heads} keys"

    def activation_width(self, fused: bool) -> int:
        return 2 * self.scanned.input_width + 4 * self.scanned.value_width + self.scanned.control_width

    def weights_per_token(self) -> int:
        own = self.scanned
        return self.model.hidden_size * (own.input_width + own.control_width + 2 * own.value_width)

    def extend_probe(self, probe: Probe) -> Probe:
        return replace(probe, convolution=self.convolved, scan=self.scanned, gates=True)

    def by_head(self, name: str) -> TensorSource:
        return TensorSource(name, (self.whole.heads,), [self.heads])
