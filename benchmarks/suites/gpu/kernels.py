"""Every kernel against its reference op. Each is compiled in a process of its own, all into one Triton cache."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch

from benchmarks.suites.gpu.carried import ROOT
from benchmarks.suites.gpu.isolation import run_parallel
from benchmarks.suites.gpu.run import LLAMA, Run
from tokenloom.config.worker import DoctorOptions
from tokenloom_worker import doctor
from tokenloom_worker.ops import registry
from tokenloom_worker.ops.checks import trials
from tokenloom_worker.ops.checks.cases import Shape, common_codings
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.checks.trials import TRIALS
from tokenloom_worker.ops.codes import Coding
from tokenloom_worker.ops.cuda import device as cuda
from tokenloom_worker.ops.device import Claim, Device
from tokenloom_worker.ops.interface import CacheKind

CODINGS = tuple(common_codings(registry.traits_of(Claim("cpu"))))  # their names; asking a GPU would rule out forks


def llama_shape(run: Run) -> Shape:
    config = run.config(LLAMA)
    heads, context = config["num_attention_heads"], config["max_position_embeddings"]
    sizes = config["num_key_value_heads"], config["hidden_size"] // heads, config["intermediate_size"]
    return Shape(LLAMA, heads, *sizes, config["vocab_size"], context, run.sized(Shape.uncached, 1))


def coding_of(run: Run, name: str) -> Coding:
    return common_codings(registry.traits_of(Claim(run.device)))[name]


def open_checking(run: Run, probe: Probe, ops: Collection[str] = ()) -> Device:
    """The start-up check, which compiles what it checks, covers only `ops`."""
    torch.set_num_threads(1)
    only, ignores_batch = (
        {op: TRIALS[op] for op in ops},
        trials.ignores_batch if "attention" in ops else lambda *_: True,
    )
    with mock.patch.dict(TRIALS, only, clear=True), mock.patch.object(cuda, "ignores_batch", ignores_batch):
        device = registry.open_device(Claim(run.device, 1), probe)
    if device.kernels == "reference" and not run.rehearsal:
        raise SystemExit("this GPU runs on the reference ops, so no kernel was checked")
    return device


@dataclass(frozen=True)
class _Variant:
    ops: tuple[str, ...]
    coding: str = ""
    cache: CacheKind | None = None
    block_size: int = 16

    def __str__(self) -> str:
        cache = f"{'static ' * self.cache.static}{self.cache.dtype} cache".replace("torch.", "") if self.cache else ""
        blocks = f"blocks of {self.block_size}" * (self.block_size != 16)
        return ", ".join(filter(None, ["+".join(self.ops), self.coding, cache, blocks]))

    def check(self, run: Run) -> None:
        probe = llama_shape(run).probe(torch.bfloat16, self.block_size)
        probe = replace(probe, narrow_cache=self.cache, codings=(coding_of(run, self.coding),) if self.coding else ())
        probe = probe if {"route", "mix_experts"} & {*self.ops} else replace(probe, experts=0)
        device = open_checking(run, probe, self.ops)
        varies = device.kernels != "reference" and not device.fallbacks and not device.reproducible
        problems = [*device.fallbacks, *["batch invariance"] * varies]
        run.record(str(self), status=f"failed: {', '.join(problems)}" if problems else "ok")
        if problems:
            raise SystemExit(f"{self} failed")


def _dense() -> Iterator[_Variant]:
    return (_Variant((op,)) for op in TRIALS if not op.startswith("coded_") and op != "mix_experts")


def _others() -> Iterator[_Variant]:
    yield from (_Variant(("coded_linear", "coded_embed"), coding) for coding in CODINGS)
    yield from (_Variant(("mix_experts",), coding) for coding in ("", *CODINGS))
    yield from (_Variant(("rotary", "attention"), cache=kind) for kind in doctor.NARROW_CACHES)
    yield _Variant(("attention",), block_size=64)


def _check(run: Run, variants: list[_Variant]) -> None:
    failed = run_parallel({str(each): partial(each.check, run) for each in variants})
    run.record("in all", checked=len(variants), failed=failed)
    if failed:
        raise SystemExit(f"{len(failed)} of {len(variants)} failed")


def check_dense(run: Run) -> None:
    """All that Llama needs in 16 bits, so that its start finds them compiled."""
    _check(run, [*_dense()][:: run.sized(1, 5)])


def check_quantized(run: Run) -> None:
    """What stage 3 serves with, in case it has no cache from stage 1."""
    coded = [_Variant(("coded_linear", "coded_embed"), coding) for coding in ("fp8", "int4", "int8")]
    _check(run, [*coded, _Variant(("mix_experts",)), *_dense()][:: run.sized(1, 9)])


def check_all(run: Run) -> None:
    _check(run, [*_others(), *_dense()][:: run.sized(1, 3)])


def run_doctor(run: Run) -> None:
    """Its table of times goes to the log."""
    doctor.examine(DoctorOptions(run.device, threads=run.sized(None, 1)))


def run_tests(run: Run) -> None:
    import pytest

    os.environ["OMP_NUM_THREADS"] = "1"
    own = f"--ignore={ROOT}/tests/gpu/test_tools.py"
    everything = [f"{ROOT}/tests/gpu", own, "--numprocesses=auto", "--maxprocesses=12"]
    chosen = run.sized(everything, [f"{ROOT}/tests/gpu/test_kernels.py", "-k", "test_sampling_at_the_edges"])
    if status := pytest.main([*chosen, "--quiet", "--tb=short", "-p", "no:cacheprovider"]):
        raise SystemExit(int(status))
