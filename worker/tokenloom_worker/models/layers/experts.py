"""A mixture of experts: a router picks a few of many small MLPs for each token, and a shared one may serve them all.

Ranks divide the routed experts, and the width of the shared one.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.layers.kind import FeedForward, FeedForwardForward
from tokenloom_worker.models.layers.mlp import mlp_matrices, mlp_smoothing
from tokenloom_worker.models.parameters import LayerPaths, Parameters, SmoothingPair, TensorSource
from tokenloom_worker.models.runtime import Runtime
from tokenloom_worker.models.spec import BlockSpec, LayerNames, MlpSpec, Projection
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.adapters import stack_sites
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.interface import ExpertAdapters, Experts, GroupedScores, Ops, Routes, RoutingRule

log = logging.getLogger(__name__)

_MOST_EXPERTS = 2048
_SHARED = ("shared_in", "shared_out")


@spelled("ExpertGroups(count={count}, chosen={chosen})")
@dataclass(frozen=True)
class ExpertGroups:
    """Routing by `GroupedScores`, whose bias is stored beside the router."""

    count: int
    chosen: int


@spelled(
    "ExpertsSpec(count={count}, top_k={top_k}, mlp={mlp}, renormalize={renormalize})",
    optional={"shared": "shared", "shared_gate": "shared_gate", "groups": "groups", "scale": "scale"},
)
@dataclass(frozen=True)
class ExpertsSpec(BlockSpec):
    count: int
    top_k: int
    mlp: MlpSpec  # each expert
    renormalize: bool = True  # whether the weights of the chosen experts sum to 1, or those of all
    shared: MlpSpec | None = None  # every token takes it too
    shared_gate: bool = False  # whether its result is multiplied by the sigmoid of one more logit
    groups: ExpertGroups | None = None  # None routes by softmax
    scale: float = 1.0  # multiplies the weights of the routed experts


def read_experts(config: Config, mlp: MlpSpec, count: int, top_k: int, renormalize: bool = True) -> ExpertsSpec:
    """`count` and `top_k` are the family's defaults."""
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    if (count := config.count(key, count)) > _MOST_EXPERTS:
        raise config.error(key, f"at most {_MOST_EXPERTS}")
    if (top_k := config.count("num_experts_per_tok", top_k)) > count:
        raise config.error("num_experts_per_tok", f"at most the number of experts, {count}")
    return ExpertsSpec(count, top_k, mlp, renormalize)


def with_experts(names: LayerNames, router: str, first: Sequence[str], second: str, stacked: str) -> LayerNames:
    """An expert's modules have {} for its number. `stacked` is the module in which transformers holds them all."""
    matrices = {"router": Projection([router]), "expert_in": Projection(first), "expert_out": Projection([second])}
    aliases = {f"{stacked}.gate_up_proj": first, f"{stacked}.down_proj": [second]}
    return replace(names, matrices={**names.matrices, **matrices}, aliases={**names.aliases, **aliases})


def with_shared_expert(names: LayerNames, first: Sequence[str], second: str, gate: str | None = None) -> LayerNames:
    matrices = {"shared_in": Projection(first), "shared_out": Projection([second])}
    matrices |= {"shared_gate": Projection([gate])} if gate else {}
    return replace(names, matrices={**names.matrices, **matrices})


class MixtureOfExperts(FeedForward[ExpertsSpec]):
    @property
    def held(self) -> range:
        return self.shard.part(self.spec.count)

    @property
    def shared_channels(self) -> range:
        return self.shard.part(self.spec.shared.width if self.spec.shared else 0)

    def parameters(self, paths: LayerPaths) -> Parameters:
        spec, hidden, stored = self.spec, self.model.hidden_size, paths.names.matrices
        router = paths.matrix(stored["router"], "router", [spec.count], hidden, [range(spec.count)], range(hidden))
        parameters: Parameters = {"router": router}
        if spec.groups:
            [module] = router.modules
            parameters["router_bias"] = TensorSource(f"{module}.e_score_correction_bias", (spec.count,))
        for expert in self.held:
            own = (_of_expert(stored[name], expert) for name in ("expert_in", "expert_out"))
            matrices = mlp_matrices(spec.mlp, hidden, range(spec.mlp.width), paths, *own)
            parameters |= zip(_names(expert), matrices, strict=True)
        if spec.shared:
            own = (stored[name] for name in _SHARED)
            parameters |= zip(
                _SHARED, mlp_matrices(spec.shared, hidden, self.shared_channels, paths, *own), strict=True
            )
        if spec.shared_gate:
            parameters["shared_gate"] = paths.matrix(
                stored["shared_gate"], "router", [1], hidden, [range(1)], range(hidden)
            )
        return parameters

    def divides_among(self, ranks: int) -> bool:
        return ranks <= self.spec.count and (not self.spec.shared or ranks <= self.spec.shared.width)

    def describe_sizes(self) -> str:
        return f"{self.spec.count} experts"

    def activation_width(self, fused: bool) -> int:
        routed = self.spec.top_k * (2 * self.model.hidden_size + 3 * self.spec.mlp.width)
        return self.spec.count + routed + 3 * len(self.shared_channels)

    def weights_per_token(self) -> int:
        spec = self.spec
        held_channels = spec.mlp.width * spec.top_k * len(self.held) // spec.count  # on average
        shared = len(self.shared_channels) * (2 + spec.shared.gated) if spec.shared else 0
        return self.model.hidden_size * (spec.count + held_channels * (2 + spec.mlp.gated) + shared)

    def extend_probe(self, probe: Probe) -> Probe:
        sizes = replace(probe.sizes, mlp=self.spec.mlp.width)
        probe = replace(probe, clamped_swiglu=self.spec.mlp.activation == "clamped_swiglu")
        if groups := self.spec.groups:
            probe = replace(probe, expert_groups=(groups.count, groups.chosen))
        probe = replace(probe, gates=probe.gates or self.spec.shared_gate)
        return replace(probe, sizes=sizes, experts=self.spec.count, top_k=self.spec.top_k)

    def smoothing_pairs(self) -> Sequence[SmoothingPair]:
        shared = mlp_smoothing(self.spec.shared, *_SHARED) if self.spec.shared else []
        return [pair for expert in self.held for pair in mlp_smoothing(self.spec.mlp, *_names(expert))] + shared

    def build(self, weights: Weights, runtime: Runtime) -> FeedForwardForward:
        ops, rule = runtime.ops, self.routing_rule(weights)
        mix = self.build_mixing(weights, ops)

        def forward(rows: Rows, x: Tensor, residual: Tensor | None) -> Tensor:
            mixed = mix(rows, x, ops.route(rows.linear("router", x), rule))
            mixed = self._add_shared(rows, x, mixed)
            return mixed if residual is None else ops.add(mixed, residual)

        return forward

    def routing_rule(self, weights: Weights) -> RoutingRule:
        spec, groups = self.spec, self.spec.groups
        grouped = GroupedScores(weights.tensors["router_bias"], groups.count, groups.chosen) if groups else None
        return RoutingRule(spec.top_k, spec.renormalize, spec.scale, grouped)

    def build_mixing(self, weights: Weights, ops: Ops) -> Callable[[Rows, Tensor, Routes], Tensor]:
        """The result gives this rank's term of the routed experts' sum."""
        by_matrix = list(zip(*map(_names, self.held), strict=True))
        experts = self._group(weights, by_matrix, ops)
        sites = [stack_sites([weights.sites[name] for name in names]) for names in by_matrix if weights.sites]

        def mix(rows: Rows, x: Tensor, routes: Routes) -> Tensor:
            if not experts:
                return self._mix_densely(rows, x, routes)
            adapters = None if rows.slots is None else ExpertAdapters(rows.slots, *sites)
            return ops.mix_experts(x, routes, experts, adapters)

        return mix

    def _add_shared(self, rows: Rows, x: Tensor, mixed: Tensor) -> Tensor:
        if not (shared := self.spec.shared):
            return mixed
        wide = rows.linear("shared_in", x, shared.activation, shared.gated)
        if not self.spec.shared_gate:
            return rows.linear("shared_out", wide, residual=mixed)
        y = rows.linear("shared_out", wide)
        return rows.ops.add(rows.ops.gate(y, rows.linear("shared_gate", x), 0, "sigmoid"), mixed)

    def _group(self, weights: Weights, by_matrix: Sequence[Sequence[str]], ops: Ops) -> Experts | None:
        """None if the grouped matmul cannot take them: a checkpoint mixes formats, or calibration is watching."""
        groups = []
        for names in by_matrix:
            packed = [each for name in names if (each := weights.matrices[name].packed)]
            if len(packed) < len(names):
                return None
            try:
                groups.append(ops.group_experts(packed))
            except ValueError as error:
                log.warning("layer %d runs all its experts for every token, which is slow: %s", self.index, error)
                return None
        first, second = groups
        return Experts(first, second, self.spec.mlp.activation, self.spec.mlp.gated, self.held.start)

    def _mix_densely(self, rows: Rows, x: Tensor, routes: Routes) -> Tensor:
        """Every expert runs on every row, and counts where it was chosen."""
        total = None
        for expert in self.held:
            first, second = _names(expert)
            y = rows.linear(second, rows.linear(first, x, self.spec.mlp.activation, self.spec.mlp.gated))
            y = rows.ops.call(partial(_weigh, expert), y.shape[1], y, *routes)
            total = y if total is None else rows.ops.add(total, y)
        assert total is not None
        return total


def _names(expert: int) -> tuple[str, str]:
    return f"expert_in.{expert}", f"expert_out.{expert}"


def _of_expert(stored: Projection, expert: int) -> Projection:
    return replace(stored, modules=[module.format(expert) for module in stored.modules])


def _weigh(expert: int, y: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    weight = torch.where(chosen == expert, weights, 0).sum(1, keepdim=True)
    return torch.where(weight == 0, 0, y * weight).to(y.dtype)
