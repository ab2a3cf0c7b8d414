"""A gated delta net: linear attention whose state fades, and corrects what it holds for each new key."""

import itertools
from dataclasses import dataclass

from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.models.layers.kind import MixerForward
from tokenloom_worker.models.layers.recurrent import ScanningMixer, convolution_parameters, loaded_convolution
from tokenloom_worker.models.parameters import LayerPaths, NormSource, Parameters, moved, scaled
from tokenloom_worker.models.runtime import ForwardPass, Runtime
from tokenloom_worker.models.spec import BlockSpec
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.recurrent import Scan, ScanShape


@spelled(
    "DeltaNetSpec(heads={heads}, key_heads={key_heads}, key_size={key_size}, value_size={value_size}, taps={taps})"
)
@dataclass(frozen=True)
class DeltaNetSpec(BlockSpec):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int


class DeltaNet(ScanningMixer[DeltaNetSpec]):
    """`delta_in` gives queries, keys, values and gates, and `delta_controls` each head's b and a.

    A checkpoint with one module for either keeps those parts together for each key head. One with two stacks them.
    """

    output = "delta_out"

    @property
    def whole(self) -> ScanShape:
        spec = self.spec
        return ScanShape(spec.heads, spec.key_heads, spec.key_size, spec.value_size, delta=True)

    @property
    def taps(self) -> int:
        return self.spec.taps

    def parameters(self, paths: LayerPaths) -> Parameters:
        whole, hidden, stored = self.whole, self.model.hidden_size, paths.names.matrices
        first, controls, last = stored["delta_in"], stored["delta_controls"], stored[self.output]
        module, inputs = paths.module(last.modules[0]).rpartition(".")[0], range(hidden)
        keys, values = (whole.key_size, True), (whole.value_size, False)
        own = self._stored_rows([keys, keys, values, values], grouped=len(first.modules) == 1)
        own_controls = self._stored_rows([(1, False)] * 2, grouped=len(controls.modules) == 1)
        convolved, channels = (
            self._stored_rows([keys, keys, values], grouped=False),
            scaled(self.heads, whole.value_size),
        )
        norms = [f"{module}.norm"] * len(self.heads)
        parameters: Parameters = {
            "delta_in": paths.matrix(first, "block_input", [whole.input_width, whole.value_width], hidden, own, inputs),
            # Like a router, it is small and stays in floats: an error in a rate of decay lasts for many tokens.
            "delta_controls": paths.matrix(controls, "router", [whole.heads] * 2, hidden, own_controls, inputs),
            self.output: paths.matrix(last, "block_output", [hidden], whole.value_width, [inputs], channels),
            "delta_norm": NormSource(norms, whole.value_size, gain=True, bias=False, row_width=len(channels)),
            "log_rates": self.by_head(f"{module}.A_log"),
            "step_bias": self.by_head(f"{module}.dt_bias"),
        }
        return parameters | convolution_parameters(f"{module}.conv1d", whole.input_width, self.taps, False, convolved)

    def build(self, weights: Weights, runtime: Runtime) -> MixerForward:
        ops, convolution = runtime.ops, loaded_convolution(weights, self.convolved, silu=True)
        rule = Scan.of(self.scanned, weights.tensors["log_rates"], weights.tensors["step_bias"])

        def forward(rows: Rows, x: Tensor, step: ForwardPass) -> Tensor:
            (windows, states), indices = step.states[self.index], step.batch.states
            assert indices is not None
            projected, controls = rows.linear("delta_in", x), rows.linear("delta_controls", x)
            mixed = ops.scan(ops.convolve(projected, convolution, windows, indices), controls, rule, states, indices)
            return ops.gate(rows.norm("delta_norm", mixed), projected, rule.shape.input_width, "silu")

        return forward

    def _stored_rows(self, parts: list[tuple[int, bool]], grouped: bool) -> list[range]:
        """This rank's rows of each part. A part is its size, and whether it has that for each key head or each head."""
        spec, group = self.spec, self.spec.heads // self.spec.key_heads
        widths = [size * (1 if by_key else group) for size, by_key in parts]  # for one key head
        rows = []
        for (size, by_key), start in zip(parts, itertools.accumulate(widths, initial=0), strict=False):
            if not grouped:
                rows.append(moved(scaled(self.key_heads if by_key else self.heads, size), start * spec.key_heads))
                continue
            places = [(head, 0) for head in self.key_heads] if by_key else [divmod(head, group) for head in self.heads]
            rows += [moved(range(size), key_head * sum(widths) + start + within * size) for key_head, within in places]
        return rows
