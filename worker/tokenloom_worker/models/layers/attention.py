"""Attention over a paged KV cache. Ranks divide it by heads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokenloom_worker.kv_cache.spec import CacheSpec, SharedCache
from tokenloom_worker.models.layers.kind import Mixer, MixerForward
from tokenloom_worker.models.parameters import (
    AdapterSite,
    LayerPaths,
    NormSource,
    Parameters,
    SmoothingPair,
    TensorSource,
    moved,
    scaled,
)
from tokenloom_worker.models.runtime import ForwardPass, Runtime
from tokenloom_worker.models.spec import AttentionSpec, LayerNames, RotarySpec
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.checks.probe import HeadShape, Probe
from tokenloom_worker.ops.codes import Remap
from tokenloom_worker.ops.interface import AttentionRule, Norm
from tokenloom_worker.parallel.peers import Peers


class Attention(Mixer[AttentionSpec]):
    input, output, head_norm = "qkv", "attention_out", "head_norm"

    @property
    def heads(self) -> range:
        return self.shard.part(self.spec.heads)

    @property
    def kv_heads(self) -> range:
        return self.shard.part_or_copy(self.spec.kv_heads)

    @property
    def query_width(self) -> int:
        return len(self.heads) * self.spec.head_size

    @property
    def key_width(self) -> int:
        return len(self.kv_heads) * self.spec.head_size

    @property
    def rotary(self) -> RotarySpec | None:
        return self.model.layer(self.index).rotary

    @property
    def window(self) -> int | None:
        return self.spec.windows[self.index] if self.spec.windows else None

    @property
    def shares_kv(self) -> bool:
        return self.spec.kv_from is not None

    @property
    def kv_matrices(self) -> int:
        """How many it has for keys and values."""
        return 0 if self.shares_kv else 1 if self.spec.values_from_keys else 2

    @property
    def cache(self) -> CacheSpec | SharedCache:
        if self.spec.kv_from is not None:
            return SharedCache(self.spec.kv_from)
        return CacheSpec(self.spec.kv_heads, self.spec.head_size, self.window)

    def parameters(self, paths: LayerPaths) -> Parameters:
        names, size, hidden = paths.names, self.spec.head_size, self.model.hidden_size
        queries, keys, whole = self.spec.heads * size, self.spec.kv_heads * size, range(hidden)
        own = [scaled(heads, size) for heads in self._stored_heads(names)]
        stored, widths = names.qkv, [queries * (1 + self.spec.gated), keys, keys]
        if (parts := 1 + self.kv_matrices) < 3:
            stored, widths, own = replace(stored, modules=stored.modules[:parts]), widths[:parts], own[:parts]
        qkv = paths.matrix(stored, "block_input", widths, hidden, own, whole)
        out = paths.matrix(names.attention_out, "block_output", [hidden], queries, [whole], scaled(self.heads, size))
        parameters: Parameters = {self.input: replace(qkv, order=self.rotary_order()), self.output: out}
        if self.spec.gated:
            gates = [moved(rows, size) for rows in own[: len(self.heads)]]
            parameters["attention_gate"] = replace(qkv, modules=dict([*qkv.modules.items()][:1]), outputs=gates)
        if names.head_norms:
            parameters[self.head_norm] = self._head_norms(paths, names.head_norms)
        if self.spec.sinks:
            parameters["sinks"] = TensorSource(f"{self.module(paths)}.sinks", (self.spec.heads,), [self.heads])
        return parameters

    def extra_sites(self) -> dict[str, AdapterSite]:
        return {} if self.shares_kv else {"prefix": AdapterSite((self.query_width, 2 * self.key_width), 0)}

    def divides_among(self, ranks: int) -> bool:
        heads, kv_heads = self.spec.heads, self.spec.kv_heads
        if kv_heads == 1:  # any heads go together, so the parts need not be equal
            return ranks <= heads
        return heads % ranks == 0 and 0 in (kv_heads % ranks, ranks % kv_heads)

    def describe_sizes(self) -> str:
        return f"{self.spec.heads} heads, {self.spec.kv_heads} KV heads"

    def activation_width(self, fused: bool) -> int:
        return 2 * (1 + self.spec.gated) * self.query_width + 2 * (self.query_width + 2 * self.key_width)

    def weights_per_token(self) -> int:
        return self.model.hidden_size * ((2 + self.spec.gated) * self.query_width + self.kv_matrices * self.key_width)

    def extend_probe(self, probe: Probe) -> Probe:
        rotary_size = self.rotary.size if self.rotary else 0
        probe = probe.with_heads(HeadShape(len(self.heads), len(self.kv_heads), self.spec.head_size, rotary_size))
        probe = replace(probe, gates=probe.gates or self.spec.gated)
        probe = replace(probe, slopes=probe.slopes or bool(self.spec.alibi), capped=probe.capped or bool(self.spec.cap))
        return replace(probe, sinks=probe.sinks or self.spec.sinks, shared_kv=probe.shared_kv or self.shares_kv)

    def smoothing_pairs(self) -> Sequence[SmoothingPair]:
        if self.spec.value_norm or self.kv_matrices < 2:
            return []
        values = torch.arange(self.key_width).view(len(self.kv_heads), 1, -1)
        by_query_head = values.expand(-1, len(self.heads) // len(self.kv_heads), -1)
        return [SmoothingPair(self.input, slice(-self.key_width, None), self.output, by_query_head.flatten())]

    def build(self, weights: Weights, runtime: Runtime) -> MixerForward:
        ops, gains, project = runtime.ops, self._query_gains(runtime), self._build_projection(weights, runtime)
        rule = replace(self._rule(runtime.place), sinks=weights.tensors.get("sinks"))
        rotation = self.model.rotaries.index(self.rotary) if self.rotary else None

        def scale_queries(queries: Tensor, positions: Tensor) -> Tensor:
            assert gains is not None
            return (queries * gains.index_select(0, positions)).to(queries.dtype)

        def forward(rows: Rows, x: Tensor, step: ForwardPass) -> Tensor:
            batch, cache = step.batch, step.caches[self.index]
            qkv = project(rows, x)
            if not self.shares_kv:
                qkv = rows.adapt("prefix", qkv, batch.adapters.virtual if batch.adapters else None)
            positions, table = (None, None) if rotation is None else step.rotations[rotation]
            slot_mapping, sequences = step.groups[cache.group]
            queries = ops.rotary(qkv, positions, None if self.shares_kv else slot_mapping, table, cache)
            if gains is not None:
                queries = ops.call(scale_queries, queries.shape[1], queries, batch.positions)
            mixed = ops.attention(queries, cache, sequences, rule)
            return ops.gate(mixed, rows.linear("attention_gate", x), 0, "sigmoid") if self.spec.gated else mixed

        return forward

    def module(self, paths: LayerPaths) -> str:
        """The checkpoint's, which holds its matrices."""
        return paths.module(paths.names.qkv.modules[0]).rpartition(".")[0]

    def rotary_order(self) -> Tensor | None:
        """Scores do not change when queries and keys are shuffled alike, so the ops need only one style of rotation."""
        rotary = self.rotary
        if not rotary or rotary.stored == "halves":
            return None
        rows = torch.arange(self.query_width + 2 * self.key_width)
        turning = rows.view(-1, self.spec.head_size)[: -len(self.kv_heads), : rotary.size]
        groups = (-1, 2, 1) if rotary.stored == "interleaved" else (2, 2, -1)
        turning.copy_(torch.unflatten(turning.clone(), 1, groups).transpose(1, 2).flatten(1))
        return rows

    def arrange_prefix(self, prefix: Tensor) -> Tensor:
        """From a learned prefix, [tokens, keys and values, KV heads, head size], to rows for the site of that name."""
        own = prefix[:, :, self.kv_heads.start : self.kv_heads.stop].to(torch.float32, copy=True)
        if rotary := self.rotary:  # at position 0 the rotary op only scales
            own[:, 0, :, : rotary.size] /= rotary.amplitude
        order = self.rotary_order()
        return own.flatten(1) if order is None else own.flatten(1)[:, order[self.query_width :] - self.query_width]

    def _head_norms(self, paths: LayerPaths, modules: tuple[str, str]) -> NormSource:
        spec, size = self.spec, self.spec.head_size
        width = self.query_width + (0 if self.shares_kv else 2 * self.key_width)
        norm = NormSource([], size, gain=True, bias=False, offset=self.model.norm.offset, row_width=width)
        owners = list(zip(modules, (self.heads, self.kv_heads), strict=True))[: 1 if self.shares_kv else 2]
        if not spec.norms_across_heads:
            return replace(norm, modules=[paths.module(each.format(head)) for each, heads in owners for head in heads])
        spans = [(spec.heads * size, scaled(self.heads, size)), (spec.kv_heads * size, scaled(self.kv_heads, size))]
        return replace(norm, modules=[paths.module(module) for module in modules], spans=spans)

    def _build_projection(self, weights: Weights, runtime: Runtime) -> Callable[[Rows, Tensor], Tensor]:
        """The result gives [queries | keys | values] after their norms, or only queries if the KV is shared."""
        ops, norm, copy_keys = runtime.ops, weights.norms.get(self.head_norm), None
        if self.kv_matrices == 1:
            columns = torch.arange(self.query_width + self.key_width, device=runtime.place)
            copy_keys = Remap.selecting(torch.cat([columns, columns[self.query_width :]]))
        if norm and self.spec.value_norm and not self.shares_kv:
            norm = replace(norm, weight=torch.cat([norm.weight, norm.weight.new_ones(self.key_width)]))
        normalize = self._build_norm(norm, runtime) if norm else None

        def project(rows: Rows, x: Tensor) -> Tensor:
            qkv = rows.linear(self.input, x)
            qkv = ops.remap(qkv, copy_keys) if copy_keys else qkv
            return rows.adapt(self.head_norm, normalize(qkv)) if normalize else qkv

        return project

    def _build_norm(self, norm: Norm, runtime: Runtime) -> Callable[[Tensor], Tensor]:
        ops, queries, keys = runtime.ops, self.query_width, self.key_width
        if not self.spec.norms_across_heads:
            return lambda qkv: ops.norm(qkv, norm)
        if peers := runtime.peers:
            return lambda qkv: ops.call(partial(self._norm_across_ranks, norm, peers), qkv.shape[1], qkv)
        # The op normalizes the start of a row, so the keys go there for their turn.
        of_queries, of_keys = (
            replace(norm, weight=own, head_size=len(own)) for own in norm.weight.split([queries, keys])
        )
        order = torch.arange(queries + 2 * keys, device=runtime.place).roll(-queries)
        forth, back = Remap.selecting(order), Remap.selecting(order.argsort())
        return lambda qkv: ops.remap(ops.norm(ops.remap(ops.norm(qkv, of_queries), forth), of_keys), back)

    def _norm_across_ranks(self, norm: Norm, peers: Peers, qkv: Tensor) -> Tensor:
        """Sums are taken in float64, where the order that torch picks for a batch does not show."""
        queries, keys, values = qkv.tensor_split([self.query_width, self.query_width + self.key_width], dim=1)
        squares = torch.stack([each.double().square().sum(1) for each in (queries, keys)], dim=1)
        squares = peers.sum(squares)
        key_heads = max(self.spec.kv_heads, self.shard.count)  # ranks that hold the same one all count it
        means = (squares[:, :1] / self.spec.heads, squares[:, 1:] / key_heads)
        factors = ((mean / self.spec.head_size + norm.eps).rsqrt().float() for mean in means)
        normed = torch.cat([each * factor for each, factor in zip((queries, keys), factors, strict=True)], dim=1)
        return torch.cat([(normed * norm.weight).to(qkv.dtype), values], dim=1)

    def _stored_heads(self, names: LayerNames) -> list[range]:
        """Where this rank's query heads are among the stored heads, then its keys, then its values."""
        spec = self.spec
        if spec.gated:
            queries = [range(2 * head, 2 * head + 1) for head in self.heads]
            return [*queries, *(moved(self.kv_heads, 2 * spec.heads + offset) for offset in (0, spec.kv_heads))]
        if names.qkv_layout == "stacked":
            return [self.heads, *(moved(self.kv_heads, offset) for offset in (spec.heads, spec.heads + spec.kv_heads))]
        if names.qkv_layout == "quartered":
            quarter = spec.heads // 4
            stored = [head + (2 * (head // quarter) + part) * quarter for part in (0, 2, 1) for head in self.heads]
        else:
            group = spec.heads // spec.kv_heads
            stored = [head + 2 * (head // group) for head in self.heads]
            stored += [kv_head * (group + 2) + group + part for part in (0, 1) for kv_head in self.kv_heads]
        return [range(head, head + 1) for head in stored]

    def _rule(self, place: torch.device) -> AttentionRule:
        spec, slopes = self.spec, None
        if spec.alibi:
            slopes = (torch.tensor(_alibi_slopes(spec.heads))[self.heads.start : self.heads.stop] * spec.alibi).to(
                place
            )
        scale = spec.scales[self.index] if spec.scales else spec.head_size**-0.5
        causal = self.model.images.bidirectional == "windowed layers" and not self.window
        return AttentionRule(scale, self.window, slopes, spec.cap, causal=causal)

    def _query_gains(self, runtime: Runtime) -> Tensor | None:  # [positions, 1]
        spec, positions = self.spec, torch.arange(runtime.context)
        if spec.log_scaled_past and runtime.context > spec.log_scaled_past:
            gains = ((positions + 1).double().log() / math.log(max(spec.log_scaled_past, 2))).clamp(min=1)
        elif spec.stepped_gain and runtime.context > spec.stepped_gain[1]:
            gains = 1 + spec.stepped_gain[0] * (positions // spec.stepped_gain[1]).double().log1p()
        else:
            return None
        return gains.float()[:, None].to(runtime.place)


def _alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two, and every other term of a finer one for the rest."""
    most = 1 << heads.bit_length() - 1
    finer = [2 ** (-4 * (2 * k + 1) / most) for k in range(heads - most)]
    return [2 ** (-8 * k / most) for k in range(1, most + 1)] + finer
