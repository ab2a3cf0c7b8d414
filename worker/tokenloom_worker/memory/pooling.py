"""What a model that embeds or reranks needs: its weights and one step. It has no KV cache, and takes no more."""

from dataclasses import dataclass, replace

import torch

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom.sizes import format_size
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.loading.weights import WeightEstimate
from tokenloom_worker.ops.device import Traits
from tokenloom_worker.scheduling.texts import SHORT

_REQUESTS = 32 << 20  # on a host: queued texts, and vectors on their way out
_CPU_STEP_TOKENS = 768


@dataclass(frozen=True)
class PoolingNeeds:
    """In bytes, but for the two counts of tokens."""

    runtime: int
    weights: int
    requests: int
    token_bytes: int
    step_tokens: int
    context: int

    @property
    def most_tokens(self) -> int:
        """A text is computed whole, even if it is longer than a step."""
        return max(self.step_tokens, self.context)

    @property
    def short_tokens(self) -> int:
        """In a step of short requests, which may run while another is under way."""
        return max(self.step_tokens, SHORT)

    @property
    def activations(self) -> int:
        return (self.most_tokens + self.short_tokens) * self.token_bytes

    def within(self, room: int, may_shorten: bool) -> "PoolingNeeds":
        """With a context that fits `room`, which is what the loaded model leaves."""
        tokens = (room - self.requests) // self.token_bytes - self.short_tokens
        if tokens < (self.step_tokens if may_shorten else self.most_tokens):
            flag = "--max-batch-tokens" if tokens < self.step_tokens else "--max-model-len"
            raise StartupError(
                f"a step of {self.most_tokens} tokens needs {format_size(self.activations + self.requests)}, but the "
                f"loaded model leaves {format_size(max(room, 0))}; lower {flag}, or give --quantize int8"
            )
        return replace(self, context=min(self.context, tokens))


def pooling_needs(
    options: EngineOptions, model: ModelDescription, dtype: torch.dtype, estimate: WeightEstimate, traits: Traits
) -> PoolingNeeds:
    spec, on_host = model.spec, traits.on_host
    assert spec.pooling
    widest = max(sum(block.activation_width(on_host) for block in layer.blocks) for layer in model.layers)
    width = 6 * spec.hidden_size + widest + 2 * sum(spec.pooling.widths(spec.hidden_size))  # a text may be one token
    return PoolingNeeds(
        runtime=traits.runtime_bytes + model.rotation_bytes,
        weights=estimate.weight_bytes,
        requests=_REQUESTS * on_host,
        token_bytes=width * (4 if on_host else dtype.itemsize),
        step_tokens=options.max_batch_tokens or (_CPU_STEP_TOKENS if on_host else 4 * traits.batch_tokens),
        context=model.context,
    )
