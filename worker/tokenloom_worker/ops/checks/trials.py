"""Holds tuned ops to their reference ops at start-up, on the real device and in the model's head shape."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import wraps
from typing import get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tokenloom_worker.ops.adapters import NO_ADAPTER, Change, Site
from tokenloom_worker.ops.batch import SamplingBatch
from tokenloom_worker.ops.checks import pooling, recurrent
from tokenloom_worker.ops.checks.inputs import LONGEST, Inputs
from tokenloom_worker.ops.checks.lone_site import Effect, expert_site
from tokenloom_worker.ops.codes import ALIGNED, LARGEST, CodedMatrix, Remap
from tokenloom_worker.ops.interface import (
    Activation,
    AttentionRule,
    ExpertAdapters,
    ExpertGroup,
    Experts,
    ExpertWeight,
    GroupedScores,
    HeadMatrices,
    Matrix,
    Norm,
    Ops,
    PlainActivation,
    RoutingRule,
)

log = logging.getLogger(__name__)

_HELD, _INNER = 3, 96  # of a trial's experts: how many a rank holds, and their width


Trial = Callable[[Ops, Inputs], list[Tensor]]


def failing_ops(
    tuned: Ops, reference: Ops, inputs: Inputs, tolerance: float, only: Collection[str] | None = None
) -> list[str]:
    """`tolerance` is a share of a result's largest value."""
    failing = []
    for name, trial in TRIALS.items():
        if only is not None and name not in only:
            continue
        with sdpa_kernel(SDPBackend.MATH):  # the plainest, so that a difference is the tuned op's
            expected = trial(reference, replace(inputs))
        try:
            for got, wanted in zip(trial(tuned, replace(inputs)), expected, strict=True):
                compare(got, wanted, tolerance)
        except Exception as error:
            log.error("the tuned %s op failed its check, so a slower one runs instead: %s", name, error)
            failing.append(name)
    return failing


def compare(got: Tensor, wanted: Tensor, tolerance: float) -> None:
    if got.shape != wanted.shape:
        raise ValueError(f"its shape is {list(got.shape)}, not {list(wanted.shape)}")
    if wanted.dtype in LARGEST:  # a few values may round the other way, to the next code
        differing = got.float() != wanted.float()
        codes = torch.int8 if wanted.itemsize == 1 else torch.int16
        gaps = (got.view(codes).int() - wanted.view(codes).int())[differing].abs()
        if len(gaps) > 2 + wanted.numel() // 16 or bool((gaps > 1).any()):
            raise ValueError(f"{len(gaps)} of {wanted.numel()} codes differ, by up to {int(gaps.max())}")
        return
    # A value stored in 16 bits may round the other way too.
    allowed = max(tolerance, torch.finfo(wanted.dtype).eps) if wanted.is_floating_point() else 0
    off = float((got.float() - wanted.float()).abs().max())
    if not off <= allowed * float(wanted.float().abs().max()):
        raise ValueError(f"it is off by {off:.3g}")


def ignores_batch(ops: Ops, given: Inputs) -> bool:
    """Whether a row gets the same bits alone as among others, from the ops that sum across tiles.

    The matmuls are not among them, since a GPU checks those on the model's own weights.
    """
    pairs = [pair for each in given.probe.by_head_shape() for pair in _attention_apart(ops, replace(given, probe=each))]
    probe = given.probe
    if probe.max_lora_rank:
        site = given.site((80,), *(Effect([given.lora(80, 1632, rank)]) for rank in (40, 8)))
        x, y, slots = given.rows(29, 1632), given.rows(29, 80), given.indices(1, NO_ADAPTER, *[0] * 27)
        pairs.append((ops.adapt(y[21:22].clone(), x[21:22], slots[21:22], site), ops.adapt(y, x, slots, site)[21:22]))
    return all(torch.equal(*pair) for pair in pairs)


def _attention_apart(ops: Ops, given: Inputs) -> list[tuple[Tensor, Tensor]]:
    """The end of a prompt and the start of its answer, which crosses a split: in one step, and in other steps."""
    probe, cache, pairs = given.probe, given.cache(ops), []
    queries, pieces = given.rows(70, probe.heads * probe.head_size), ((2, 190), (1, 191), (63, 254), (1, 255), (3, 258))
    for rule in _attention_rules(given):
        whole = ops.attention(queries, cache, given.sequences(ops, (70, 258), decoded=[4]), rule)
        pairs.append(
            (whole, ops.attention(queries, cache, given.sequences(ops, *pieces, decoded=[0, 0, 0, 1, 3]), rule))
        )
        alone = given.sequences(ops, (1, 256), decoded=[])
        pairs.append((whole[67:68], ops.attention(queries[67:68].clone(), cache, alone, rule)))
    return pairs


def _embed(ops: Ops, given: Inputs) -> list[Tensor]:
    depth = given.probe.sizes.depth
    return [ops.embed(given.indices(0, 36, 17), ops.pack(given.weight(37, depth)), given.rows(3, depth) / 16)]


def _add(ops: Ops, given: Inputs) -> list[Tensor]:
    return [ops.add(given.rows(19, 70), given.rows(19, 70))]


def _scale(ops: Ops, given: Inputs) -> list[Tensor]:
    return [ops.scale(given.as_logits(given.normal(3, 1070)), 9.0, cap) for cap in (None, 30.0)]


def _norm(ops: Ops, given: Inputs) -> list[Tensor]:
    probe, width, results = given.probe, given.probe.sizes.hidden, []
    x, update = given.rows(11, width) + 1, given.rows(11, width)
    qkv = given.rows(2, (probe.heads + 2 * probe.kv_heads) * probe.head_size) + 1
    for center in (False, True):
        norm = Norm(given.floats(width), given.floats(width) if center else None, 1e-5, center)
        by_head = Norm(
            given.floats((probe.heads + probe.kv_heads) * probe.head_size), None, 1e-5, center, probe.head_size
        )
        results += [ops.norm(x, norm), *ops.add_norm(x, update, norm), ops.norm(qkv, by_head)]
    return results


def _linear(ops: Ops, given: Inputs) -> list[Tensor]:
    sizes = given.probe.sizes
    width, depth = sizes.mlp, sizes.depth
    plain = ops.pack(given.weight(width, depth), given.normal(width))
    gated = ops.pack(given.weight(2 * width, depth), gated=True)
    narrow = ops.pack(given.weight(sizes.hidden, depth))
    results = [ops.linear(given.rows(7, depth), narrow, residual=given.rows(7, sizes.hidden))]
    results += [
        ops.linear(given.rows(rows, depth), matrix, activation)
        for rows, activation in zip((1, 2, 5, 23, 101), get_args(PlainActivation), strict=True)
        for matrix in (plain, gated)
    ]
    for outputs in (ALIGNED, 21):  # a GPU has a kernel for aligned rows, and one for others
        results.append(ops.linear(given.rows(2, depth), ops.pack(given.weight(2 * outputs, depth), gated=True), "silu"))
    return results


def _coded_embed(ops: Ops, given: Inputs) -> list[Tensor]:
    tables = [ops.pack_codes(given.codes(coding, 37, 200)) for coding in given.probe.codings]
    residuals = (None, given.rows(3, 200) / 16)
    return [ops.coded_embed(given.indices(0, 36, 17), table, each) for table in tables for each in residuals]


def _coded_linear(ops: Ops, given: Inputs) -> list[Tensor]:
    """No kernel is compiled for a weight's sides. A GPU splits the sums of the deep one, and not those of the other."""
    width, results = 70, []
    for coding in given.probe.codings:
        deep, shallow = given.codes(coding, width, given.probe.sizes.depth), given.codes(coding, 2 * width, 200)
        plain, gated = ops.pack_codes(deep, given.normal(width)), ops.pack_codes(shallow, gated=True)
        for rows, activation in zip((1, 5, 23, 50, 101), reversed(get_args(PlainActivation)), strict=True):
            results += [
                ops.coded_linear(given.rows_for(deep, rows), plain, residual=given.rows(rows, width)),
                ops.coded_linear(given.rows_for(shallow, rows), gated, activation),
            ]
    return results


def _remap(ops: Ops, given: Inputs) -> list[Tensor]:
    return [ops.remap(given.rows(9, 21), Remap(given.indices(20, 0, 3, 3, 7), given.floats(5), given.floats(5)))]


def _adapt(ops: Ops, given: Inputs) -> list[Tensor]:
    """A matrix, a lookup and a norm. A GPU has a kernel for aligned parts and one for others, and splits the depth."""
    if not given.probe.max_lora_rank:
        return []
    slots, results = given.indices(1, NO_ADAPTER, 2, *[0] * 15, 1), []
    ids = given.indices(5, 5, 5, *range(-1, 44, 3), 41)
    for widths, depth in (((272, 16, 32), 2 * given.probe.sizes.depth), ((37, 0, 21), 70)):
        vectors = (given.normal(sum(widths)), given.normal(sum(widths)))
        for x, inputs, first in ((given.rows(len(slots), depth), depth, None), (ids, 37, 5)):
            low = Effect([given.lora(widths[0], inputs, 5), None, given.lora(widths[2], inputs, 40)], *vectors)
            whole = Effect([given.lora(widths[0], inputs, 1), None, Change(given.weight(widths[2], inputs))])
            site = given.site(widths, low, whole, Effect(), first=first)
            results += ops.adapt(given.rows(len(slots), sum(widths)) / 8, x, slots, site).split([3, 15, 1])
        site = given.site((sum(widths),), Effect((), *vectors), Effect(shift=vectors[0]), Effect())
        results.append(ops.adapt(given.rows(len(slots), sum(widths)), None, slots, site))
    return results


def _activate(ops: Ops, given: Inputs) -> list[Tensor]:
    if not given.probe.max_lora_rank:
        return []
    return [
        ops.activate(given.as_logits(given.normal(3, given.probe.sizes.mlp * (1 + gated))), activation, gated)
        for activation in get_args(Activation if given.probe.clamped_swiglu else PlainActivation)
        for gated in (False, True)
    ]


def _route(ops: Ops, given: Inputs) -> list[Tensor]:
    if not given.probe.experts:
        return []
    logits = given.as_logits((given.normal(9, given.probe.experts) * 2).round())  # with ties
    rules = (RoutingRule(given.probe.top_k, True), RoutingRule(given.probe.top_k, False, 2.5))
    routes = [ops.route(logits, rule) for rule in rules]
    if groups := given.probe.expert_groups:
        grouped = GroupedScores(given.floats(given.probe.experts) / 4, *groups)
        routes += [ops.route(logits, replace(rule, grouped=grouped)) for rule in rules]
    if given.probe.scaled_routes:
        routes.append(ops.scale_routes(routes[0], given.floats(given.probe.experts)))
    return [part for each in routes for part in each]


def _group(ops: Ops, make: Callable[[], Matrix | CodedMatrix], remap: Remap | None = None) -> ExpertGroup:
    return ops.group_experts([ExpertWeight(make(), remap) for _ in range(_HELD)])


def _dense_experts(ops: Ops, given: Inputs, depth: int, adapted: bool = False) -> Experts:
    mlp_in = _group(ops, lambda: ops.pack(given.weight(2 * _INNER, depth), gated=not adapted))
    mlp_out = _group(ops, lambda: ops.pack(given.weight(80, _INNER), given.normal(80)))
    return Experts(mlp_in, mlp_out, "silu", True, first=1)


def _mix_experts(ops: Ops, given: Inputs) -> list[Tensor]:
    """The router also chooses experts before and after those that are held. A GPU has a tile for each row count.

    A coded matrix never follows an inexact one, since two right kernels could then round its inputs differently.
    """
    if not given.probe.experts:
        return []
    depth, counts = given.probe.sizes.depth, (2, 23, 67)
    dense = _dense_experts(ops, given, depth)

    def mix(x: Tensor, experts: Experts, adapters: ExpertAdapters | None = None) -> Tensor:
        return ops.mix_experts(x, given.routes(len(x), _HELD + 2, 3), experts, adapters)

    results = [mix(given.rows(rows, depth), dense) for rows in counts]
    if given.probe.clamped_swiglu:  # with inputs that reach its limit
        results += [mix(given.rows(rows, depth) * 4, replace(dense, activation="clamped_swiglu")) for rows in counts]
    identity = _group(ops, lambda: ops.pack(torch.eye(_INNER, dtype=given.activation_dtype)))
    for coding in given.probe.codings:
        first, second = ([given.codes(coding, 2 * _INNER, each) for _ in range(_HELD)] for each in (200, _INNER))
        mlp_in = ops.group_experts([ExpertWeight(ops.pack_codes(codes, gated=True)) for codes in first])
        mlp_out = ops.group_experts([ExpertWeight(ops.pack_codes(codes)) for codes in second])
        results += [mix(given.rows_for(first[0], rows), replace(dense, mlp_in=mlp_in)) for rows in counts]
        results.append(mix(given.rows_for(second[0], 23), Experts(identity, mlp_out, "none", False, first=1)))
    remapped = _group(ops, lambda: ops.pack(given.weight(80, _INNER)), given.remap(_INNER))
    results.append(mix(given.rows(5, depth), replace(dense, mlp_out=remapped)))
    if given.probe.max_lora_rank:

        def site(widths: tuple[int, ...], inputs: int) -> Site:
            loras = [[Effect([given.lora(each, inputs, 8) for each in widths]), Effect()] for _ in range(_HELD)]
            return expert_site(loras, widths, given.probe.dtype, given.place)

        slots = given.indices(0, 0, NO_ADAPTER, 1, 0, 0)
        adapters = ExpertAdapters(slots, site((_INNER, _INNER), depth), site((80,), _INNER))
        results.append(mix(given.rows(len(slots), depth), _dense_experts(ops, given, depth, adapted=True), adapters))
    return results


def _for_each_head_shape(trial: Trial) -> Trial:
    @wraps(trial)
    def run(ops: Ops, given: Inputs) -> list[Tensor]:
        return [result for probe in given.probe.by_head_shape() for result in trial(ops, replace(given, probe=probe))]

    return run


@_for_each_head_shape
def _rotary(ops: Ops, given: Inputs) -> list[Tensor]:
    if given.probe.cached_latent:
        return []
    probe, cache = given.probe, given.cache(ops)
    # Its products with 16-bit values are exact, so that fusing them with the sum changes no key.
    table = given.floats(9, probe.rotary_size).bfloat16().float() if probe.rotary_size else None
    qkv = given.rows(3, (probe.heads + 2 * probe.kv_heads) * probe.head_size)
    by_position = ops.rotary(qkv, given.indices(8, 0, 3), given.indices(17, 191, 0), table, cache)
    by_row = ops.rotary(qkv, None, given.indices(1, 2, 3), table if table is None else table[:3], cache)
    alone = qkv[:, : probe.heads * probe.head_size].contiguous()
    uncached = [ops.rotary(alone, given.indices(8, 0, 3), None, table, cache)] if probe.shared_kv else []
    written = [stored[0, :, :4] for stored in (cache.keys, cache.values)]  # apart, or the rest would outweigh them
    return [by_position, by_row, *uncached, *written, *cache.by_block]


def _attention_rules(given: Inputs) -> list[AttentionRule]:
    """A plain one, and one with a window. A GPU compiles a kernel for each choice of slopes, a cap and sinks."""
    probe, scale = given.probe, given.probe.head_size**-0.5
    sinks = given.floats(probe.heads) * 2 + 5 if probe.sinks else None  # about as heavy as all the keys
    slopes = given.floats(probe.heads).abs() / 16 if probe.slopes else None
    return [AttentionRule(scale, sinks=sinks), AttentionRule(scale, 50, slopes, 5.0 if probe.capped else None, sinks)]


@_for_each_head_shape
def _attention(ops: Ops, given: Inputs) -> list[Tensor]:
    probe, cache = given.probe, given.cache(ops)
    opened, causal = (
        given.sequences(ops, (1, 83), (41, LONGEST - 9), (1, LONGEST), bidirectional_count=count) for count in (340, 0)
    )
    queries, rules = given.rows(43, probe.heads * probe.head_size) * 2, _attention_rules(given)
    cases = [(opened if rule.slopes is None else causal, rule) for rule in rules]
    return [part for case in cases for part in ops.attention(queries, cache, *case).split([1, 41, 1])]


def _linear_heads(ops: Ops, given: Inputs) -> list[Tensor]:
    if not (sizes := given.probe.latent):
        return []
    keys = HeadMatrices(_group(ops, lambda: ops.pack(given.weight(sizes.latent, sizes.key))), sizes.key)
    width = _HELD * (sizes.key + sizes.rotary)
    results = [ops.linear_heads(given.rows(rows, width), keys) for rows in (1, 23, 67)]
    remapped = _group(ops, lambda: ops.pack(given.weight(80, _INNER)), given.remap(_INNER))
    results.append(ops.linear_heads(given.rows(5, _HELD * _INNER), HeadMatrices(remapped, _INNER)))
    for coding in given.probe.codings:
        codes = [given.codes(coding, sizes.value, sizes.latent) for _ in range(_HELD)]
        values = HeadMatrices(ops.group_experts([ExpertWeight(ops.pack_codes(each)) for each in codes]), sizes.latent)
        for rows in (1, 23):
            results.append(ops.linear_heads(torch.cat([given.rows_for(each, rows) for each in codes], dim=1), values))
    if given.probe.max_lora_rank:
        loras = [[Effect([given.lora(sizes.latent, sizes.key, 8)]), Effect()] for _ in range(_HELD)]
        site = expert_site(loras, (sizes.latent,), given.probe.dtype, given.place)
        results.append(ops.linear_heads(given.rows(6, width), keys, given.indices(0, 0, NO_ADAPTER, 1, 0, 0), site))
    return results


def _latent_rotary(ops: Ops, given: Inputs) -> list[Tensor]:
    if not (sizes := given.probe.latent):
        return []
    probe, cache = given.probe, given.latent_cache(ops)
    table = given.floats(9, sizes.rotary).bfloat16().float()  # as for the other rotary op
    widths = (probe.heads * sizes.latent, probe.heads * (sizes.key + sizes.rotary), sizes.latent + sizes.rotary)
    rows = (given.rows(3, widths[0]), given.rows(3, widths[1]), given.rows(3, widths[2]))
    by_position = ops.latent_rotary(*rows, given.indices(8, 0, 3), given.indices(17, 191, 0), table, cache)
    by_row = ops.latent_rotary(*rows, None, given.indices(1, 2, 3), table[:3], cache)
    return [by_position, by_row, cache.keys[0, :, :4], *cache.by_block]


def _gather(ops: Ops, given: Inputs) -> list[Tensor]:
    return [ops.gather(given.rows(9, 21), given.indices(8, 0, 3))]


def _sample(ops: Ops, given: Inputs) -> list[Tensor]:
    settings = [(0, 0, 1, 0, 1.5, 0), (0.7, 9, 1, 0, 1, 0.8), (1, 0, 0.6, 0, 1, 0.4), (1.2, 0, 1, 0.05, 1, 0.6)]
    logits = given.normal(4, max(given.probe.sizes.vocabulary, 5)) * 3
    edited = logits[0].topk(2).indices.int().numpy()
    edits = (np.array([0, 2, 2, 2, 2], np.int32), edited, np.array([0, -4], np.float32), np.array([True, False]))
    batch, logits = SamplingBatch(np.array(settings), *edits), given.as_logits(logits)
    return [ops.sample(logits, batch), ops.sample(logits[:3], batch.rows(1, 3))]


def _score(ops: Ops, given: Inputs) -> list[Tensor]:
    last = max(given.probe.sizes.vocabulary, 5) - 1
    logits = given.normal(3, last + 1)
    # Far apart, since reference ops may break a tie either way.
    logits[:, [last * index // 4 for index in range(5)]] = torch.tensor([8.0, 10, 7, 9, 11])
    return list(ops.score(given.as_logits(logits), given.indices(0, last, last // 3), 5))


TRIALS: dict[str, Trial] = {
    trial.__name__.lstrip("_"): trial
    for trial in (
        *(_embed, _add, _scale, _norm, _linear, _coded_embed, _coded_linear, _remap, _adapt, _activate),
        *(_route, _mix_experts, _rotary, _attention, _linear_heads, _latent_rotary, _gather, _sample, _score),
        *(recurrent.convolve, recurrent.scan, recurrent.gate, pooling.packed_attention, pooling.pool),
    )
}
