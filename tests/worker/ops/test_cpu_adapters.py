"""The C++ kernels of adapters on every instruction set, against a formula in float64."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from tests.support.adapter_sites import WHOLE, by_formula, effect, in_runs, mixed_effects
from tests.support.cpu_ops import REFERENCE, close, ints, open_ops
from tests.support.instruction_sets import needs_kernels
from tokenloom_worker.ops.adapters import BASE, DOWN, INNER, INPUTS, LINE, NO_ADAPTER, PARTS, SCALE, SHIFT
from tokenloom_worker.ops.checks import trials
from tokenloom_worker.ops.checks.lone_site import Effect, lone_site
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.device import Claim
from tokenloom_worker.ops.interface import Activation

CPU = torch.device("cpu")
# Runs of every height of a register tile, and one of several tiles.
SLOTS = in_runs((0, 1), (NO_ADAPTER, 2), (0, 2), (1, 1), (2, 1), (3, 3), (4, 4), (2, 5), (3, 1), (4, 1), (0, 101))

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def check_adapt(ops, dtype, effects, widths, x, slots, first=None):
    site, room = lone_site(effects, widths, dtype, CPU, first), torch.randn(len(slots) + 1, sum(widths) + 5)
    before, y = room.clone(), room[:-1, : sum(widths)]
    expected = by_formula(y, x, slots, effects, widths, first)
    close(REFERENCE.adapt(y.clone(), x, slots, site), expected.float())
    assert ops.adapt(y, x, slots, site) is y
    close(y, expected.float())
    kept = torch.ones_like(room, dtype=torch.bool)
    kept[:-1, : sum(widths)] = expected == before[:-1, : sum(widths)]
    assert torch.equal(room[kept], before[kept])


@every_dtype
@pytest.mark.parametrize(
    ("widths", "depth"), [((96, 32, 48), 64), ((131, 0, 5), 77), ((1,), 1), ((0, 33), 601), ((100, 7, 49), 2801)]
)
def test_a_batch_mixes_adapters_ranks_and_replaced_parts_and_writes_nothing_else(ops, dtype, widths, depth):
    x = torch.randn(len(SLOTS), depth + 3)[:, :depth]
    check_adapt(ops, dtype, mixed_effects(widths, depth, dtype), widths, x, SLOTS)


@every_dtype
def test_a_site_wider_than_a_tile(ops, dtype):
    widths, slots = (16384 + 21, 3, 16384), in_runs((2, 1), (3, 2), (NO_ADAPTER, 1), (4, 1))
    check_adapt(ops, dtype, mixed_effects(widths, 9, dtype), widths, torch.randn(len(slots), 9), slots)


def test_the_highest_rank_in_every_part_of_the_tallest_tile(path):
    widths, slots = (5, 16, 17), in_runs((0, 200))
    effects = [effect(widths, 7, torch.bfloat16, (1024, 1024, 1024))]
    check_adapt(open_ops(path, 1), torch.bfloat16, effects, widths, torch.randn(200, 7), slots)


@every_dtype
@pytest.mark.parametrize(("widths", "first"), [((32, 16400), 0), ((21, 3, 18), 7)])
def test_a_lookup_changes_only_rows_whose_id_the_adapter_has(ops, dtype, widths, first):
    ids = torch.tensor([-1, 20, *range(20), -2, 21]).int().roll(3) + first
    check_adapt(ops, dtype, mixed_effects(widths, 20, dtype), widths, ids, SLOTS[:24], first)


def test_a_norm_is_scaled_and_shifted(ops):
    effects = [effect((70,), 0, torch.float16, (), scale, shift) for scale in (1, 0) for shift in (1, 0)]
    check_adapt(ops, torch.float16, [*effects, Effect()], (70,), None, SLOTS)


@every_dtype
def test_a_row_gets_the_same_bits_alone_and_in_any_batch_on_any_threads(ops, path, dtype):
    widths, alone = (131, 16, 40), open_ops(path, 1)
    site = lone_site(mixed_effects(widths, 203, dtype), widths, dtype, CPU)
    x, y = torch.randn(len(SLOTS), 203), torch.randn(len(SLOTS), sum(widths))
    together = ops.adapt(y.clone(), x, SLOTS, site)
    for rows in [slice(None), *(slice(row, row + 1) for row in range(24)), *(slice(-n, None) for n in range(1, 14))]:
        assert torch.equal(alone.adapt(y[rows].clone(), x[rows], SLOTS[rows], site), together[rows])


def test_a_recording_follows_the_slots_and_the_entries_of_each_replay(ops):
    widths = (40, 9)
    site = lone_site(mixed_effects(widths, 33, torch.bfloat16), widths, torch.bfloat16, CPU)
    matrix = ops.pack(torch.randn(49, 33))

    def step(inputs):
        x, slots = inputs
        return ops.activate(ops.adapt(ops.linear(x, matrix), x, slots, site), "gelu", False)

    replay = ops.record(step, (torch.zeros(len(SLOTS), 33), SLOTS))
    for slots in (SLOTS, SLOTS[:9].flip(0), SLOTS[1:3], SLOTS[:0], SLOTS):
        inputs = (torch.randn(len(slots), 33), slots)
        assert torch.equal(replay(inputs), step(inputs))
        site.entries.copy_(site.entries.roll(1, 0))


@every_dtype
@pytest.mark.parametrize("gated", [False, True])
def test_linear_and_then_activate_give_the_bits_of_the_fused_linear(ops, dtype, gated):
    x, weight, bias = torch.randn(13, 50), torch.randn(74, 50).to(dtype) / 4, torch.randn(74)
    y = ops.linear(x, ops.pack(weight, bias))
    for activation in get_args(Activation):
        fused = ops.linear(x, ops.pack(weight, bias, gated), activation)
        assert torch.equal(ops.activate(y, activation, gated), fused)


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [
        *((field, 1 << 20, "offset") for field in (BASE, DOWN, SCALE, SHIFT, PARTS, PARTS + 3)),
        (BASE, -100, "offset"),
        (BASE, 1, "offset"),  # only the last tensor's end is outside
        (INNER, 0, "ranks"),
        (INNER, 1 << 20, "ranks"),
        (INPUTS, 25, "inputs"),
        (DOWN, 0, "rank"),
        (PARTS + 1, 13, "rank"),
        (PARTS + 2, 0, "rank"),
        (PARTS + 2, 17, "rank"),
        (PARTS + 6, 1, "rank"),  # of a part that the site lacks
    ],
)
def test_an_entry_that_points_outside_its_adapter_raises(ops, field, value, complaint):
    widths, y = (20, 16), torch.zeros(1, 36)
    site = lone_site([effect(widths, 24, torch.float16, (4, WHOLE), True, True)], widths, torch.float16, CPU)
    site.entries[0, field] = value
    with pytest.raises((IndexError, ValueError), match=f"an adapter's {complaint}"):
        ops.adapt(y, torch.ones(1, 24), ints(0), site)
    assert not y.any()


def test_bad_slots_and_shapes_raise(ops):
    site = lone_site([effect((20,), 24, torch.float16, (4,))], (20,), torch.float16, CPU)
    x, y = torch.ones(2, 24), torch.zeros(2, 20)
    for arguments, complaint in [
        ((y, x, ints(0, 1), site), "slot is 1"),
        ((y, x, ints(-2, 0), site), "slot is -2"),
        ((y, x, ints(0), site), "each row needs a slot"),
        ((y, x[:1], ints(0, 0), site), "x must have 2"),
        ((y, None, ints(0, 0), site), "inputs differ"),
        ((y, ints(0), ints(0, 0), replace(site, first=0)), "each row needs"),
        ((y, x, ints(0, 0), replace(site, widths=(10, 9))), "must cover y"),
        ((y, x, ints(0, 0), replace(site, widths=(5, 5, 5, 5))), "not laid out"),
        ((y, x, ints(0, 0), replace(site, pool=site.pool[:-LINE])), "offset"),
    ]:
        with pytest.raises((IndexError, ValueError), match=complaint):
            ops.adapt(*arguments)
    assert not y.any()


@every_dtype
def test_the_start_up_check_passes(ops, dtype, monkeypatch):
    monkeypatch.setattr(trials, "TRIALS", {name: trials.TRIALS[name] for name in ("adapt", "activate")})
    given = trials.Inputs(Probe(dtype, 1, 1, 16, 0, 512, max_lora_rank=128), CPU, torch.float32)
    assert trials.failing_ops(ops, REFERENCE, given, 1e-4) == []


@needs_kernels
def test_wrong_kernels_are_caught_at_start_up_and_their_references_answer_in_a_recording(monkeypatch):
    from tokenloom_worker.ops.cpu.device import open_cpu
    from tokenloom_worker.ops.cpu.ops import CpuOps

    with monkeypatch.context() as patch:
        for method in ("adapt", "activate"):
            patch.setattr(CpuOps, method, lambda ops, y, *_: y)
        device = open_cpu(Claim(threads=torch.get_num_threads()), Probe(torch.float32, 1, 1, 16, 0, 9, max_lora_rank=8))
    assert (sorted(device.fallbacks), device.reproducible) == (["activate", "adapt"], False)
    ops, effects, x = device.ops, mixed_effects((33,), 33, torch.float32), torch.randn(len(SLOTS), 33)
    site = lone_site(effects, (33,), torch.float32, CPU)

    def step(inputs):
        x, slots = inputs
        return ops.activate(ops.adapt(ops.add(x, x), x, slots, site), "relu", False)

    close(ops.record(step, (x, SLOTS))((x, SLOTS)), by_formula(2 * x, x, SLOTS, effects, (33,)).relu().float())
