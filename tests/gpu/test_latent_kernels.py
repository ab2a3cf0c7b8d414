"""The Triton kernels of latent attention and grouped routing, against their reference ops."""

from dataclasses import replace

import pytest
import torch

from tests.support.kernel_kit import CODINGS, E4M3, HALF, Kit
from tokenloom_worker.ops.checks import trials
from tokenloom_worker.ops.checks.probe import LatentSizes, Probe
from tokenloom_worker.ops.cuda.device import TOLERANCES
from tokenloom_worker.ops.cuda.ops import CudaOps
from tokenloom_worker.ops.cuda.queue import CudaQueue
from tokenloom_worker.ops.interface import CacheKind
from tokenloom_worker.ops.reference.ops import ReferenceOps

PROBE = Probe(HALF, 3, 1, 56, 12, 512, experts=12, top_k=3, expert_groups=(4, 2), latent=LatentSizes(44, 20, 28, 12))


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        (["route", "latent_rotary", "attention"], {}),
        (["latent_rotary", "attention"], {"narrow_cache": CacheKind(E4M3)}),
        (["latent_rotary"], {"narrow_cache": CacheKind(torch.int8)}),
        (["linear_heads"], {"codings": (CODINGS["nf4"],), "max_lora_rank": 8}),
    ],
)
def test_they_pass_the_start_up_check(place, monkeypatch, names, changes):
    monkeypatch.setattr(trials, "TRIALS", {name: trials.TRIALS[name] for name in names})
    probe = replace(PROBE, **changes)
    tuned, given = CudaOps(place, CudaQueue(place), probe, Kit(place, HALF).chip), trials.Inputs(probe, place, HALF)
    assert trials.failing_ops(tuned, ReferenceOps(place, HALF), given, TOLERANCES[HALF]) == []
