"""An MLP and a mixture of experts side by side, each between norms of its own. The router has a third input norm."""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.models.layers.experts import ExpertsSpec, MixtureOfExperts
from tokenloom_worker.models.layers.kind import FeedForward, FeedForwardForward
from tokenloom_worker.models.layers.mlp import Mlp
from tokenloom_worker.models.parameters import LayerPaths, NormSource, Parameters, TensorSource
from tokenloom_worker.models.runtime import Runtime
from tokenloom_worker.models.spec import BlockSpec, MlpSpec
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.interface import Norm

_NORMS = ("dense_norm", "dense_post_norm", "experts_norm", "experts_post_norm")


@spelled("MlpAndExpertsSpec(mlp={mlp}, experts={experts})")
@dataclass(frozen=True)
class MlpAndExpertsSpec(BlockSpec):
    mlp: MlpSpec
    experts: ExpertsSpec


class MlpAndExperts(FeedForward[MlpAndExpertsSpec]):
    """It takes the residual stream as it is, so its layer must have no `mlp_norm`."""

    sums_over_ranks = True

    @property
    def dense(self) -> Mlp:
        return Mlp(self.spec.mlp, self.model, self.index, self.shard)

    @property
    def experts(self) -> MixtureOfExperts:
        return MixtureOfExperts(self.spec.experts, self.model, self.index, self.shard)

    def parameters(self, paths: LayerPaths) -> Parameters:
        hidden, parameters = self.model.hidden_size, self.dense.parameters(paths) | self.experts.parameters(paths)
        for name in _NORMS:
            parameters[name] = NormSource.of(paths.vector(name), hidden, self.model.norm)
        for name, size in (("router_gain", hidden), ("expert_scales", self.spec.experts.count)):
            parameters[name] = TensorSource(paths.vector(name), (size,))
        return parameters

    def divides_among(self, ranks: int) -> bool:
        return self.dense.divides_among(ranks) and self.experts.divides_among(ranks)

    def describe_sizes(self) -> str:
        return f"{self.dense.describe_sizes()}, {self.experts.describe_sizes()}"

    def activation_width(self, fused: bool) -> int:
        return 3 * self.model.hidden_size + self.dense.activation_width(fused) + self.experts.activation_width(fused)

    def weights_per_token(self) -> int:
        return self.dense.weights_per_token() + self.experts.weights_per_token()

    def extend_probe(self, probe: Probe) -> Probe:
        return replace(self.experts.extend_probe(probe), scaled_routes=True)

    def build(self, weights: Weights, runtime: Runtime) -> FeedForwardForward:
        ops, rule = runtime.ops, self.experts.routing_rule(weights)
        dense, mix = self.dense.build(weights, runtime), self.experts.build_mixing(weights, ops)
        gain = weights.tensors["router_gain"] * self.model.hidden_size**-0.5
        router_norm = Norm(gain, None, self.model.norm.eps, center=False)

        def forward(rows: Rows, x: Tensor, residual: Tensor | None) -> Tensor:
            assert residual is None
            # Norms of the same rows come together, since the CPU then runs them as one stage.
            for_mlp, for_experts = rows.norm("dense_norm", x), rows.norm("experts_norm", x)
            routes = ops.route(rows.linear("router", ops.norm(x, router_norm)), rule)
            routes = ops.scale_routes(routes, weights.tensors["expert_scales"])
            first = runtime.all_reduce(dense(rows, for_mlp, None))
            second = runtime.all_reduce(mix(rows, for_experts, routes))
            return ops.add(rows.norm("dense_post_norm", first), rows.norm("experts_post_norm", second))

        return forward
