"""The Triton kernels of adapters, against a formula in float64 and against their reference ops."""

import math
from dataclasses import replace
from typing import get_args

import pytest
import torch

from tests.gpu.test_compilation import SHARED_MEMORY, kernels_of, start_compiler
from tests.support.adapter_sites import WHOLE, by_formula, effect, in_runs, mixed_effects, sum_rows_alike
from tests.support.kernel_kit import HALF, Kit
from tokenloom_worker.ops.adapters import BASE, LINE, NO_ADAPTER
from tokenloom_worker.ops.checks import trials
from tokenloom_worker.ops.checks.lone_site import Effect, lone_site
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.cuda.device import TOLERANCES
from tokenloom_worker.ops.interface import Activation
from tokenloom_worker.ops.reference.ops import ReferenceOps

# A slot comes back within 16 rows, and a run crosses a multiple of 16.
SLOTS = in_runs((0, 1), (NO_ADAPTER, 2), (0, 2), (1, 1), (2, 1), (3, 19), (4, 1))


def check_adapt(kit, effects, widths, x, slots, first=None, margin=5):
    site, slots = lone_site(effects, widths, kit.dtype, kit.place, first), slots.to(kit.place)
    room = kit.rows(len(slots) + 1, sum(widths) + margin).contiguous()
    before, y = room.clone(), room[:-1, : sum(widths)]
    expected = by_formula(y, x, slots, effects, widths, first).to(kit.place)
    expected = kit.reference.adapt(y.to(torch.float32, copy=True), x, slots, site)
    assert kit.ops().adapt(y, x, slots, site) is y
    kit.close(y, expected, ulps=4)
    kit.close(y, expected, ulps=4)
    kept = torch.ones_like(room, dtype=torch.bool)
    kept[:-1, : sum(widths)] = expected == before[:-1, : sum(widths)]
    assert torch.equal(room[kept], before[kept])


@pytest.mark.parametrize(
    ("widths", "depth", "margin"), [((272, 16, 48), 1040, 16), ((259, 0, 5), 77, 5), ((1,), 1, 0), ((0, 33), 16, 1)]
)
def test_a_batch_mixes_adapters_ranks_and_replaced_parts_and_writes_nothing_else(kit, widths, depth, margin):
    check_adapt(kit, mixed_effects(widths, depth, kit.dtype), widths, kit.rows(len(SLOTS), depth), SLOTS, None, margin)


def test_the_highest_rank_and_a_depth_that_takes_the_most_splits(kit):
    for widths, depth, ranks in [((20, 16), 24, (3, 1024)), ((16,), 8200, (2,))]:
        check_adapt(kit, [effect(widths, depth, kit.dtype, ranks)], widths, kit.rows(2, depth), in_runs((0, 2)))


@pytest.mark.parametrize(("widths", "first"), [((32, 272), 0), ((21, 3, 18), 7)])
def test_a_lookup_changes_only_rows_whose_id_the_adapter_has(kit, widths, first):
    ids = [first + 19, 0, 0, -1, first + 20, first, first, *range(first - 2, first + 21, 2), *[first] * 8]
    effects = mixed_effects(widths, 20, kit.dtype)
    check_adapt(kit, effects, widths, kit.ints(ids), SLOTS, first, margin=16)


def test_a_norm_is_scaled_and_shifted_in_a_batch_longer_than_a_list_of_tiles(kit):
    effects = [effect((70,), 0, kit.dtype, (), *wanted) for wanted in [(True, True), (False, True), (True, False)]]
    slots = in_runs((1, 3), (NO_ADAPTER, 1010), (0, 20), (3, 1000), (2, 18))
    check_adapt(kit, [*effects, Effect()], (70,), None, slots)


def test_so_is_a_matrix_adapted(kit):
    slots = in_runs((2, 3), (NO_ADAPTER, 1010), (0, 20), (1, 1000), (4, 18))
    check_adapt(kit, mixed_effects((16, 5), 32, kit.dtype), (16, 5), kit.rows(len(slots), 32), slots)


def test_a_row_gets_the_same_bits_alone_and_beside_rows_that_are_not_finite(kit, monkeypatch):
    sum_rows_alike(monkeypatch)
    widths, ops, slots = (40, 8, 16), kit.ops(), SLOTS.to(kit.place)
    site = lone_site(mixed_effects(widths, 1030, kit.dtype), widths, kit.dtype, kit.place)
    x, y = kit.rows(len(slots), 1030), kit.rows(len(slots), 64)
    x[[3, 8, 24]] = math.inf
    together = ops.adapt(y.clone(), x, slots, site)
    for row in (slice(at, at + 1) for at in (4, 6, 15, 25, 26)):
        assert torch.equal(ops.adapt(y[row].clone(), x[row], slots[row], site), together[row])


def test_an_adapter_may_lie_past_what_32_bits_count(kit):
    widths, lines, slots = (16, 16), 1 << 27, in_runs((0, 2)).to(kit.place)
    effects = [effect(widths, 16, kit.dtype, (4, WHOLE), scale=True, shift=True)]
    near = lone_site(effects, widths, kit.dtype, kit.place)
    try:  # on the host, pages that nobody touches take no memory
        far = replace(near, pool=kit.reference.allocate_words(lines * LINE + len(near.pool)))
    except RuntimeError:
        pytest.skip("needs 8 GiB of addresses")
    far.pool[lines * LINE :], far.entries[:, BASE] = near.pool, lines
    x, y = kit.rows(2, 16), kit.rows(2, 32)
    expected = by_formula(y, x, slots, effects, widths).to(kit.place)
    kit.close(kit.ops().adapt(y, x, slots, far), expected, ulps=4)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", get_args(Activation))
def test_activate_matches_its_reference(kit, activation, gated):
    y = kit.rows(2, 1030 * (1 + gated))
    kit.close(kit.ops().activate(y, activation, gated), kit.reference.activate(y.float(), activation, gated))


def test_the_start_up_check_passes_the_kernels_and_fails_wrong_ones(place, monkeypatch):
    tuned, reference = Kit(place, HALF).ops(), ReferenceOps(place, HALF)
    given = trials.Inputs(Probe(HALF, 1, 1, 16, 0, 512, max_lora_rank=8), place, HALF)
    monkeypatch.setattr(trials, "TRIALS", {name: trials.TRIALS[name] for name in ("adapt", "activate")})
    assert trials.failing_ops(tuned, reference, given, TOLERANCES[HALF]) == []
    tuned.adapt = lambda y, x, slots, site: reference.adapt(y, x, slots.clamp(min=0), site)
    tuned.activate = lambda y, activation, gated: reference.activate(y, "silu", gated)
    assert trials.failing_ops(tuned, reference, given, TOLERANCES[HALF]) == ["adapt", "activate"]
    without = replace(given, probe=replace(given.probe, max_lora_rank=0))
    assert trials.failing_ops(tuned, reference, without, TOLERANCES[HALF]) == []


def test_an_adapter_kernel_that_depends_on_the_batch_is_noticed(place, monkeypatch):
    sum_rows_alike(monkeypatch)
    tuned = Kit(place, HALF).ops(invariant=True)
    given = trials.Inputs(Probe(HALF, 1, 1, 16, 0, 512, max_lora_rank=8), place, HALF)
    assert trials.ignores_batch(tuned, replace(given))
    tuned.adapt = lambda y, *_: y * len(y)
    assert not trials.ignores_batch(tuned, replace(given))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for this GPU")
@pytest.mark.parametrize("chip", [90, pytest.param(80, marks=pytest.mark.slow)], ids="sm_{}".format)
def test_five_binaries_compile_for_the_tensor_cores_within_the_shared_memory(chip):
    kernels = kernels_of(start_compiler(chip, "adapters"))
    assert sorted(kernel["name"] for kernel in kernels) == [*["_expand"] * 4, "_shrink"]
    assert [each for each in kernels if each["shared"] > SHARED_MEMORY[chip] or not each["mma"]] == []
    assert max(kernel["stack"] for kernel in kernels) <= 16  # bytes of spilled registers
