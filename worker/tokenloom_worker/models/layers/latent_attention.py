"""Multi-head latent attention (MLA). A token caches one latent and one rotary key, which all heads read.

A head's key and value are linear in the latent, and are never formed. Its query is multiplied by the transpose of the
key's matrix instead, and the value's matrix is applied to the weighted sum of latents. Prompts go the same way as
single tokens, so both get the same bits. Ranks divide the heads, and each caches the whole latent.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.kv_cache.spec import CacheSpec
from tokenloom_worker.models.layers.kind import Mixer, MixerForward
from tokenloom_worker.models.parameters import LayerPaths, NormSource, Parameters, scaled
from tokenloom_worker.models.runtime import ForwardPass, Runtime
from tokenloom_worker.models.spec import AttentionSpec, LayerNames, Projection, RotarySpec
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.adapters import stack_sites
from tokenloom_worker.ops.checks.probe import HeadShape, LatentSizes, Probe
from tokenloom_worker.ops.interface import AttentionRule, HeadMatrices, Ops

_NORM_EPS = 1e-6  # of the norms of latents, whatever the model's other norms have


@spelled(
    "LatentAttentionSpec(heads={heads}, latent={latent}, head_size={head_size}, query_rank={query_rank}, "
    "key_size={key_size}, value_size={value_size}, scale={scale})",
    omitted=AttentionSpec.__dataclass_fields__.keys() - {"heads", "head_size"},
)
@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """It has one KV head, whose `head_size` is that of the latent and the rotary key together."""

    latent: int
    query_rank: int | None  # if set, queries come from a normed latent of this size too
    key_size: int  # of the part of a head's key that does not rotate
    value_size: int
    scale: float


def with_latent_attention(names: LayerNames, bias: bool) -> LayerNames:
    """DeepSeek's names."""
    matrices = {
        "query": Projection(["self_attn.q_proj"]),
        "query_down": Projection(["self_attn.q_a_proj"], bias),
        "query_up": Projection(["self_attn.q_b_proj"]),
        "latent_down": Projection(["self_attn.kv_a_proj_with_mqa"], bias),
        "latent_up": Projection(["self_attn.kv_b_proj"]),
    }
    norms = ("self_attn.q_a_layernorm", "self_attn.kv_a_layernorm")
    return replace(names, head_norms=norms, matrices={**names.matrices, **matrices})


class LatentAttention(Mixer[LatentAttentionSpec]):
    output = "attention_out"

    @property
    def heads(self) -> range:
        return self.shard.part(self.spec.heads)

    @property
    def rotary(self) -> RotarySpec:
        rotary = self.model.layer(self.index).rotary
        assert rotary is not None
        return rotary

    @property
    def query_size(self) -> int:
        return self.spec.key_size + self.rotary.size

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(1, self.spec.head_size, latent=self.spec.latent)

    def parameters(self, paths: LayerPaths) -> Parameters:
        spec, hidden, stored = self.spec, self.model.hidden_size, paths.names.matrices
        assert paths.names.head_norms
        query_norm, latent_norm = map(paths.module, paths.names.head_norms)
        parameters: Parameters = {}
        if rank := spec.query_rank:
            down = paths.matrix(stored["query_down"], "block_input", [rank], hidden, [range(rank)], range(hidden))
            parameters |= {"query_down": down, "query_norm": NormSource.of(query_norm, rank, self.model.norm)}
        depth, own, width = rank or hidden, [scaled(self.heads, self.query_size)], spec.heads * self.query_size
        query = paths.matrix(stored["query_up" if rank else "query"], "block_input", [width], depth, own, range(depth))
        size = spec.head_size
        down = paths.matrix(stored["latent_down"], "block_input", [size], hidden, [range(size)], range(hidden))
        parameters |= {
            "query": replace(query, order=self._rotary_order(len(self.heads), self.query_size)),
            "latent_down": replace(down, order=self._rotary_order(1, size)),
            "latent_norm": replace(NormSource.of(latent_norm, spec.latent, self.model.norm), row_width=size),
        }
        both = spec.key_size + spec.value_size  # a head's rows of the one stored matrix
        up = paths.matrix(stored["latent_up"], "block_input", [spec.heads * both], spec.latent, [], range(spec.latent))
        for head in self.heads:
            rows = range(head * both, (head + 1) * both)
            parameters[f"key_up.{head}"] = replace(up, outputs=[rows[: spec.key_size]], flipped=True, role="projection")
            parameters[f"value_up.{head}"] = replace(up, outputs=[rows[spec.key_size :]])
        values, own_values = spec.heads * spec.value_size, scaled(self.heads, spec.value_size)
        out = paths.matrix(paths.names.attention_out, "block_output", [hidden], values, [range(hidden)], own_values)
        return parameters | {self.output: out}

    def divides_among(self, ranks: int) -> bool:
        return ranks <= self.spec.heads

    def describe_sizes(self) -> str:
        return f"{self.spec.heads} heads"

    def activation_width(self, fused: bool) -> int:
        spec = self.spec
        by_head = self.query_size + 3 * spec.latent + spec.head_size + spec.value_size
        return len(self.heads) * by_head + 2 * (spec.head_size + (spec.query_rank or 0))

    def weights_per_token(self) -> int:
        spec, hidden = self.spec, self.model.hidden_size
        by_head = self.query_size * (spec.query_rank or hidden) + hidden * spec.value_size
        by_head += spec.latent * (spec.key_size + spec.value_size)
        return len(self.heads) * by_head + hidden * (spec.head_size + (spec.query_rank or 0))

    def extend_probe(self, probe: Probe) -> Probe:
        spec = self.spec
        probe = probe.with_heads(HeadShape(len(self.heads), 1, spec.head_size, self.rotary.size))
        return replace(probe, latent=LatentSizes(spec.latent, spec.key_size, spec.value_size, self.rotary.size))

    def build(self, weights: Weights, runtime: Runtime) -> MixerForward:
        spec, ops, rotation = self.spec, runtime.ops, self.model.rotaries.index(self.rotary)
        absorb = self._by_head("key_up", spec.key_size, weights, ops)
        expand = self._by_head("value_up", spec.latent, weights, ops)
        norms = {name: replace(norm, eps=_NORM_EPS) for name, norm in weights.norms.items()}

        def compress(rows: Rows, kind: str, x: Tensor) -> Tensor:
            return rows.adapt(f"{kind}_norm", ops.norm(rows.linear(f"{kind}_down", x), norms[f"{kind}_norm"]))

        def forward(rows: Rows, x: Tensor, step: ForwardPass) -> Tensor:
            cache, (positions, table) = step.caches[self.index], step.rotations[rotation]
            slot_mapping, sequences = step.groups[cache.group]
            keys = compress(rows, "latent", x)
            queries = rows.linear("query", compress(rows, "query", x) if spec.query_rank else x)
            queries = ops.latent_rotary(absorb(rows, queries), queries, keys, positions, slot_mapping, table, cache)
            return expand(rows, ops.attention(queries, cache, sequences, AttentionRule(spec.scale)))

        return forward

    def _by_head(self, name: str, inputs: int, weights: Weights, ops: Ops) -> Callable[[Rows, Tensor], Tensor]:
        names = [f"{name}.{head}" for head in self.heads]
        packed = [matrix for each in names if (matrix := weights.matrices[each].packed)]
        matrices = HeadMatrices(ops.group_experts(packed), inputs)
        site = stack_sites([weights.sites[each] for each in names]) if weights.sites else None
        return lambda rows, x: ops.linear_heads(x, matrices, rows.slots, None if rows.slots is None else site)

    def _rotary_order(self, heads: int, size: int) -> Tensor | None:
        """Puts the pairs at the end of each head into the halves that the ops rotate."""
        if self.rotary.stored == "halves":
            return None
        rows = torch.arange(heads * size)
        turning = rows.view(heads, size)[:, -self.rotary.size :]
        turning.copy_(torch.cat([turning[:, 0::2], turning[:, 1::2]], dim=1))
        return rows
