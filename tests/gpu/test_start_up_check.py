"""The trials of quantized ops pass what rounds a tie the other way, and fail what is wrong."""

from dataclasses import replace

import pytest
import torch

from tests.support.kernel_kit import CODINGS, E4M3, HALF, Kit
from tokenloom_worker.ops.checks import trials
from tokenloom_worker.ops.checks.probe import HeadShape, Probe, Sizes
from tokenloom_worker.ops.cuda.device import TOLERANCES
from tokenloom_worker.ops.cuda.ops import CudaOps
from tokenloom_worker.ops.cuda.queue import CudaQueue
from tokenloom_worker.ops.interface import CacheKind
from tokenloom_worker.ops.reference import codes, ops

CPU = torch.device("cpu")
ROUNDED = [name for name, coding in CODINGS.items() if coding.rounding]
NARROW = codes.narrow


def nudged(x, dtype, steps=None):
    """As if its division were a few bits off."""
    return NARROW(x, dtype, (NARROW(x, dtype)[1] if steps is None else steps) * (1 + 2.0**-22))


def truncating(x, dtype, steps=None):
    rounded, steps = NARROW(x, dtype, steps)
    too_far, bits = (rounded.float() * steps).abs() > x.abs() * 1.001, rounded.view(torch.int8)
    return (bits - too_far * (1 if dtype == E4M3 else bits.sign())).to(torch.int8).view(dtype), steps


def failing(monkeypatch, narrow, trial, dtype, **probed):
    class Other(ops.ReferenceOps):
        def __getattribute__(self, name):
            def method(*arguments, **options):
                with monkeypatch.context() as patch:
                    for module in (codes, ops):
                        patch.setattr(module, "narrow", narrow)
                    return getattr(reference, name)(*arguments, **options)

            return method

    monkeypatch.setattr(trials, "TRIALS", {trial: trials.TRIALS[trial]})
    reference, given = (
        ops.ReferenceOps(CPU, dtype),
        trials.Inputs(Probe(dtype, 8, 4, 64, 64, 512, **probed), CPU, dtype),
    )
    return trials.failing_ops(Other(CPU, dtype), reference, given, TOLERANCES[dtype])


@pytest.mark.parametrize("name", ROUNDED)
def test_activations_may_round_the_other_way_but_not_wrongly(monkeypatch, name):
    for dtype in TOLERANCES:
        assert failing(monkeypatch, nudged, "coded_linear", dtype, codings=(CODINGS[name],)) == []
    assert failing(monkeypatch, truncating, "coded_linear", HALF, codings=(CODINGS[name],)) == ["coded_linear"]


@pytest.mark.parametrize(
    "kind", [CacheKind(dtype, static) for dtype in (torch.int8, E4M3) for static in (False, True)], ids=str
)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_keys_may_round_the_other_way_but_not_wrongly(monkeypatch, kind, dtype):
    assert failing(monkeypatch, nudged, "rotary", dtype, narrow_cache=kind) == []
    assert failing(monkeypatch, truncating, "rotary", dtype, narrow_cache=kind) == ["rotary"]


def test_the_kernels_pass_in_float16_and_ignore_the_batch(place, monkeypatch):
    kit = Kit(place, HALF)
    kit.narrow_cache, kit.block_size = CacheKind(E4M3), 256
    probe = Probe(HALF, 2, 1, 16, 16, 512, block_size=256, narrow_cache=kit.narrow_cache, codings=(CODINGS["nf4"],))
    tuned, given = kit.ops(2, 1, 16, invariant=True), trials.Inputs(probe, place, HALF)
    names = ("coded_embed", "coded_linear", "rotary", "attention")
    monkeypatch.setattr(trials, "TRIALS", {name: trials.TRIALS[name] for name in names})
    assert trials.failing_ops(tuned, ops.ReferenceOps(place, HALF), given, TOLERANCES[HALF]) == []
    assert trials.ignores_batch(tuned, replace(given))


def test_the_kernels_pass_with_two_head_shapes_sinks_shared_kv_and_clamped_experts(place, monkeypatch):
    kit = Kit(place, HALF)
    needs = dict.fromkeys(("sinks", "shared_kv", "scaled_routes", "clamped_swiglu"), True)
    probe = Probe(HALF, 2, 2, 16, 16, 512, Sizes(depth=48), experts=5, top_k=3, **needs)
    probe = probe.with_heads(HeadShape(2, 1, 32, 32))
    names = ("rotary", "attention", "route", "mix_experts")
    monkeypatch.setattr(trials, "TRIALS", {name: trials.TRIALS[name] for name in names})
    tuned, given = CudaOps(place, CudaQueue(place), probe, kit.chip), trials.Inputs(probe, place, HALF)
    assert trials.failing_ops(tuned, ops.ReferenceOps(place, HALF), given, TOLERANCES[HALF]) == []
