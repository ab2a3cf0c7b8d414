"""What, beside rotation, makes attention depend on position: windows, ALiBi, and scaling by length."""

import math

import torch
from torch import Tensor

from tokenloom_worker.models.spec import AttentionSpec
from tokenloom_worker.ops.interface import AttentionRule, Ops


class Biases:
    def __init__(self, spec: AttentionSpec, heads: range, context: int, place: torch.device) -> None:
        self._spec = spec
        self._slopes = self._gains = None
        if spec.alibi:
            self._slopes = (torch.tensor(_slopes(spec.heads)[heads.start : heads.stop]) * spec.alibi).to(place)
        if spec.log_scaled_past and context > spec.log_scaled_past:
            gains = torch.arange(1, context + 1).double().log() / math.log(max(spec.log_scaled_past, 2))
            self._gains = gains.clamp(min=1).float()[:, None].to(place)

    def rule(self, layer: int) -> AttentionRule:
        spec = self._spec
        scale = spec.scales[layer] if spec.scales else spec.head_size**-0.5
        return AttentionRule(scale, spec.windows[layer] if spec.windows else None, self._slopes)

    def scale_queries(self, ops: Ops, queries: Tensor, positions: Tensor) -> Tensor:
        if (gains := self._gains) is None:
            return queries
        return ops.call(lambda x, at: (x * gains.index_select(0, at)).to(x.dtype), queries.shape[1], queries, positions)


def _slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two, and every other term of a finer one for the rest."""
    most = 1 << heads.bit_length() - 1
    return [2 ** (-8 * k / most) for k in range(1, most + 1)] + [
        2 ** (-4 * (2 * k + 1) / most) for k in range(heads - most)
    ]
