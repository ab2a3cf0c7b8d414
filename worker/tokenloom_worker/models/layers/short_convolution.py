"""A gated convolution over the last few tokens, in place of attention. Ranks divide its channels."""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.kv_cache.spec import StateSpec
from tokenloom_worker.models.layers.kind import Mixer, MixerForward
from tokenloom_worker.models.layers.recurrent import convolution_parameters, loaded_convolution
from tokenloom_worker.models.parameters import LayerPaths, Parameters, moved
from tokenloom_worker.models.runtime import ForwardPass, Runtime
from tokenloom_worker.models.spec import BlockSpec
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.recurrent import ConvolutionShape


@spelled("ShortConvolutionSpec(taps={taps}, bias={bias})")
@dataclass(frozen=True)
class ShortConvolutionSpec(BlockSpec):
    taps: int
    bias: bool = False


class ShortConvolution(Mixer[ShortConvolutionSpec]):
    output = "convolution_out"

    @property
    def channels(self) -> range:
        return self.shard.part(self.model.hidden_size)

    @property
    def convolved(self) -> ConvolutionShape:
        return ConvolutionShape(len(self.channels), self.spec.taps, gated=True)

    @property
    def cache(self) -> StateSpec:
        return StateSpec((self.convolved.state,))

    def parameters(self, paths: LayerPaths) -> Parameters:
        spec, hidden = self.spec, self.model.hidden_size
        first, last = (paths.names.matrices[name] for name in ("convolution_in", self.output))
        module, whole = paths.module(last.modules[0]).rpartition(".")[0], range(hidden)
        own = [moved(self.channels, part * hidden) for part in range(3)]
        return {
            "convolution_in": paths.matrix(first, "block_input", [hidden] * 3, hidden, own, whole),
            self.output: paths.matrix(last, "block_output", [hidden], hidden, [whole], self.channels),
        } | convolution_parameters(f"{module}.conv", hidden, spec.taps, spec.bias, [self.channels])

    def divides_among(self, ranks: int) -> bool:
        return ranks <= self.model.hidden_size

    def describe_sizes(self) -> str:
        return f"a convolution of {self.model.hidden_size} channels"

    def activation_width(self, fused: bool) -> int:
        return 4 * len(self.channels)

    def weights_per_token(self) -> int:
        return 4 * self.model.hidden_size * len(self.channels)

    def extend_probe(self, probe: Probe) -> Probe:
        return replace(probe, convolution=self.convolved)

    def build(self, weights: Weights, runtime: Runtime) -> MixerForward:
        convolution = loaded_convolution(weights, self.convolved, silu=False)

        def forward(rows: Rows, x: Tensor, step: ForwardPass) -> Tensor:
            [windows], indices = step.states[self.index], step.batch.states
            assert indices is not None
            return runtime.ops.convolve(rows.linear("convolution_in", x), convolution, windows, indices)

        return forward
