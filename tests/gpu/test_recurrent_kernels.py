"""The Triton kernels of recurrent layers."""

import pytest
import torch

from tests.support.kernel_kit import HALF, Kit
from tests.support.recurrences import SHAPES, Recurrence, assert_same_bits_in_any_chunks
from tokenloom_worker.ops.checks import trials
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.cuda.device import TOLERANCES
from tokenloom_worker.ops.recurrent import ScanShape
from tokenloom_worker.ops.reference.ops import ReferenceOps


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_sequence_matches_its_formula_and_has_the_same_bits_in_any_chunks(place, shape):
    recurrence = Recurrence(Kit(place, torch.float32).ops(), shape, 10, place)
    torch.testing.assert_close(recurrence.whole(), recurrence.expected(), rtol=1e-4, atol=1e-4)
    assert_same_bits_in_any_chunks(recurrence)


def test_the_start_up_check_passes_for_a_head_that_takes_several_programs(place, monkeypatch):
    convolution, scan = SHAPES["gated convolution"], ScanShape(2, 1, 128, 40, delta=True)
    probe = Probe(HALF, 1, 1, 16, 0, 512, convolution=convolution, scan=scan, gates=True)
    monkeypatch.setattr(trials, "TRIALS", {name: trials.TRIALS[name] for name in ("convolve", "scan", "gate")})
    ops, given = Kit(place, HALF).ops(), trials.Inputs(probe, place, HALF)
    assert trials.failing_ops(ops, ReferenceOps(place, HALF), given, TOLERANCES[HALF]) == []
