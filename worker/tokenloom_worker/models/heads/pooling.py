"""From hidden states to one vector or score for each text: pooling, and then dense layers and norms."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_worker.models.layer import norm_after
from tokenloom_worker.models.parameters import NormSource, Parameters
from tokenloom_worker.models.pooling_spec import Dense, LayerNorm, Normalize, PoolingSpec, Stage, TokenLogits
from tokenloom_worker.models.runtime import Runtime
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.interface import Norm
from tokenloom_worker.ops.pooling import PooledRows
from tokenloom_worker.weights.linear import LinearSource

_SHORTEST = 1e-12  # a vector is divided by no less


@dataclass(frozen=True)
class PoolingHead:
    spec: ModelSpec
    pooling: PoolingSpec

    def parameters(self, names: TensorNames, stores_head: bool) -> Parameters:
        """`stores_head` says whether the checkpoint has a weight under the name of the language model's head."""
        spec, head, parameters = self.spec, names.head, Parameters()
        if norm := norm_after(names.layer, spec.layers - 1) if names.layer.post_norm else names.final_norm:
            parameters["final_norm"] = NormSource.of(norm, spec.hidden_size, spec.norm)
        for name, stage, width in self._stages():
            if isinstance(stage, Dense):
                whole = LinearSource.whole(stage.module, stage.width, width, "projection")
                parameters[name] = replace(whole, bias=stage.bias)
                if stage.residual and stage.width != width:
                    module = f"{stage.module.rpartition('.')[0]}.residual"
                    parameters[f"{name}_residual"] = LinearSource.whole(module, stage.width, width, "projection")
            elif isinstance(stage, LayerNorm):
                parameters[name] = NormSource([stage.module], width, gain=True, bias=stage.bias)
            elif isinstance(stage, TokenLogits):
                module = head.module if stores_head or not head.tied else names.embedding
                rows = [range(token, token + 1) for token in stage.tokens]
                parameters[name] = LinearSource(
                    {module: spec.vocab_size}, width, rows, range(width), head.bias, unit_rows=head.unit_rows
                )
        return parameters

    def build(self, weights: Weights, runtime: Runtime) -> Callable[[Tensor, PooledRows], Tensor]:
        """The result is made of op calls alone."""
        rows = Rows(runtime.ops, weights, None)
        stages = [self._build_stage(*each, rows, runtime.place) for each in self._stages()]

        def forward(hidden: Tensor, pooled: PooledRows) -> Tensor:
            x = runtime.ops.pool(rows.norm("final_norm", hidden), pooled, self.pooling.modes)
            for stage in stages:
                x = stage(x)
            return x

        return forward

    def _stages(self) -> list[tuple[str, Stage, int]]:
        """Each with its name among the weights, and the width of its input."""
        pairs = zip(self.pooling.stages, self.pooling.widths(self.spec.hidden_size), strict=False)
        return [(f"stage_{index}", stage, width) for index, (stage, width) in enumerate(pairs)]

    def _build_stage(
        self, name: str, stage: Stage, width: int, rows: Rows, place: torch.device
    ) -> Callable[[Tensor], Tensor]:
        ops, spec = rows.ops, self.spec
        if isinstance(stage, Normalize):  # an RMS norm, but for a factor
            unit = Norm(torch.full((width,), width**-0.5, device=place), None, _SHORTEST**2 / width, center=False)
            return lambda x: ops.norm(x, unit)
        if isinstance(stage, LayerNorm):
            norm = replace(rows.weights.norms[name], eps=stage.eps, center=True)
            return lambda x: ops.norm(x, norm)
        if isinstance(stage, TokenLogits):
            return lambda x: ops.scale(rows.linear(name, x), spec.logit_scale, spec.logit_cap)

        def dense(x: Tensor) -> Tensor:
            if stage.activation == "tanh":
                y = ops.scale(rows.linear(name, x), 1.0, cap=1.0)
            else:
                y = rows.linear(name, x, stage.activation)
            if not stage.residual:
                return y
            return ops.add(y, x) if stage.width == width else rows.linear(f"{name}_residual", x, residual=y)

        return dense
