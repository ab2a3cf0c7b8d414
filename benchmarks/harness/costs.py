"""The operations and bytes that no engine can avoid, and so the least time that a workload can take."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from benchmarks.harness.interface import Traffic
from benchmarks.harness.workloads import DECODE_RATE, PROMPT_RATE, RATE, Figures
from tokenloom_worker.models.layer import plan_layers
from tokenloom_worker.models.layers.experts import ExpertsSpec
from tokenloom_worker.models.shard import shard_of
from tokenloom_worker.models.spec import AttentionSpec, ModelSpec
from tokenloom_worker.ops.checks.timing import Ceilings
from tokenloom_worker.ops.interface import CacheKind
from tokenloom_worker.parallel.split import Split

# The bits of a weight in the layers, and in the head where that is quantized too.
BITS = {"int8": (8, 8), "int4": (4.9, 8), "w8a8": (8, 8), "fp8": (8,), "nf4": (4.25,), "fp4": (4.25,), "bnb-int8": (8,)}
BITS |= {"Q8_0": (8.5, 8.5), "Q4_K_M": (4.8, 6.56)}  # the second at widths that take K-quants; others take more


@dataclass(frozen=True)
class Costs:
    """What no engine can avoid for a model."""

    spec: ModelSpec
    itemsize: int
    quantize: str | None = None
    kv_cache_dtype: str = "auto"

    @property
    def token_bytes(self) -> int:
        """In the KV cache."""
        attention = self.spec.attention
        head_bytes = 2 * attention.head_size * self.itemsize
        if self.kv_cache_dtype != "auto":
            head_bytes = CacheKind(torch.int8).head_bytes(attention.head_size)
        return self._attending * attention.kv_heads * head_bytes

    def step_bytes(self, keys: int, tokens: int = 1) -> float:
        """The weights that a step of `tokens` reads, the head, and the cache of `keys` tokens."""
        body_bits, head_bits, *_ = *BITS.get(self.quantize or "", ()), 8 * self.itemsize, 8 * self.itemsize
        weights = self._body + sum(self._further_experts(spec, tokens) for spec in self._experts)
        return (weights * body_bits + self._head * head_bits) / 8 + keys * self.token_bytes

    def best_rates(self, traffic: Traffic, ceilings: Ceilings, attending: float | None = None) -> Figures:
        """The ceiling of each figure."""
        (prompts, decoding), answered = self.least_phases(traffic, ceilings, attending), sum(traffic.lengths)
        return {
            RATE: answered / (prompts + decoding),
            PROMPT_RATE: sum(map(len, traffic.prompts)) / prompts,
            DECODE_RATE: (answered - len(traffic.lengths)) / decoding if decoding else 0,
        }

    def least_phases(self, traffic: Traffic, ceilings: Ceilings, attending: float | None = None) -> tuple[float, float]:
        """Seconds for the prompts, and for decoding. A step takes its operations or its bytes, whichever is slower.

        `attending` is attention's arithmetic rate, where the weights have a faster one.
        """
        attention = self.spec.attention
        pair = 4 * self._attending * attention.heads * attention.head_size / (attending or ceilings.arithmetic)

        def step(slices: Sequence[tuple[int, int]]) -> float:
            products = sum(2 * (queries * self._body + self._head) for queries, _ in slices)
            pairs = sum(queries * (2 * keys - queries + 1) // 2 for queries, keys in slices)
            nbytes = self.step_bytes(sum(keys for _, keys in slices), sum(queries for queries, _ in slices))
            return max(products / ceilings.arithmetic + pairs * pair, nbytes / ceilings.bandwidth)

        prompts = [len(prompt) for prompt in traffic.prompts]
        waiting = deque((keys, keys + length - 1) for keys, length in zip(prompts, traffic.lengths, strict=True))
        decoding = 0.0
        running: list[tuple[int, int]] = []  # the keys that each has, and will have
        while waiting or running:
            running += [waiting.popleft() for _ in range(min(len(waiting), traffic.in_flight - len(running)))]
            running = [(keys + 1, last) for keys, last in running if keys < last]
            decoding += step([(1, keys) for keys, _ in running]) if running else 0
            running = [(keys, last) for keys, last in running if keys < last]
        return step([(keys, keys) for keys in prompts]), decoding

    def _further_experts(self, spec: ExpertsSpec, tokens: int) -> float:
        """The weights that the tokens use beyond those of one, if each chooses its experts evenly at random."""
        used = spec.count * (1 - (1 - spec.top_k / spec.count) ** tokens)
        return (used - spec.top_k) * self.spec.hidden_size * spec.mlp.width * (2 + spec.mlp.gated)

    @cached_property
    def _attending(self) -> int:
        """Layers. What a recurrent one does with its state is not counted, which only raises the ceiling."""
        return sum(isinstance(self.spec.layer(index).mixer, AttentionSpec) for index in range(self.spec.layers))

    @cached_property
    def _experts(self) -> list[ExpertsSpec]:
        specs = (self.spec.layer(index).feed_forward for index in range(self.spec.layers))
        return [spec for spec in specs if isinstance(spec, ExpertsSpec)]

    @cached_property
    def _body(self) -> int:
        """The weights in the layers that one token is multiplied by."""
        layers = plan_layers(self.spec, shard_of(self.spec, Split()))
        return sum(block.weights_per_token() for layer in layers for block in layer.blocks)

    @property
    def _head(self) -> int:
        return self.spec.hidden_size * self.spec.vocab_size
