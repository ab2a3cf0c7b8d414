"""`doctor` and the GPU benchmark, which a bare checkout must be able to run."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from triton.runtime.jit import KernelInterface

from benchmarks.harness.interface import Traffic
from benchmarks.suites.gpu.speed import costs_of
from tests.support.simulated_gpu import stub_launches
from tokenloom.config.worker import DoctorOptions
from tokenloom.errors import TokenloomError
from tokenloom_worker import doctor
from tokenloom_worker.ops.checks.cases import Shape
from tokenloom_worker.ops.checks.timing import Ceilings
from tokenloom_worker.ops.checks.trials import TRIALS, failing_ops
from tokenloom_worker.ops.codes import Coding
from tokenloom_worker.ops.cuda.kernels import routing
from tokenloom_worker.ops.cuda.ops import CudaOps

ROOT = Path(__file__).parents[2]
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


class Launcher:
    def __init__(self, kernel, launch):
        self.kernel, self.launch = kernel, launch

    def __getitem__(self, grid):
        return self.launch(self.kernel, grid)


@pytest.fixture
def examine(place, monkeypatch):
    """The trials and kernels have tests of their own, so under the interpreter only the trials of `checked` run."""
    open_device = doctor.open_device

    def open_small(*arguments):
        return dataclasses.replace(open_device(*arguments), batch_size=2, batch_tokens=5, free_memory=lambda: 1 << 20)

    monkeypatch.setattr(doctor, "open_device", open_small)
    monkeypatch.setattr(doctor, "LARGE", Shape("a toy", 2, 1, 16, 48, 100, context=300, uncached=1))
    monkeypatch.setattr(doctor, "NARROW_CACHES", doctor.NARROW_CACHES[:1])
    for module in ("doctor", "ops.checks.cases"):  # each coding takes the interpreter seconds
        monkeypatch.setattr(f"tokenloom_worker.{module}.common_codings", lambda _: {"int8": Coding(8)})
    monkeypatch.setattr("tokenloom_worker.ops.checks.cases._MOST_COPIES", 1)
    monkeypatch.setattr("tokenloom_worker.ops.checks.timing._SAMPLE", 1e-9)

    def examine(checked=None):
        if checked is not None and not torch.cuda.is_available():
            launch = KernelInterface.__getitem__
            stub_launches(monkeypatch)
            monkeypatch.setattr(
                routing, "_sort_pairs", Launcher(routing._sort_pairs, launch)
            )  # torch reads its results

            def check(*given):
                with monkeypatch.context() as patch:
                    patch.setattr(KernelInterface, "__getitem__", launch)
                    return failing_ops(*given[:-1], checked if given[-1] is None else given[-1])

            monkeypatch.setattr("tokenloom_worker.ops.cuda.device.failing_ops", check)
            monkeypatch.setattr(torch, "allclose", lambda *_, **__: True)  # of results that no kernel has written
        doctor.examine(DoctorOptions("cuda", "float16"))

    return examine


@pytest.mark.parametrize("checked", [["add"], pytest.param(None, marks=pytest.mark.slow)], ids=["stubbed", "whole"])
def test_doctor_checks_and_times_every_op(examine, capsys, checked):
    examine(checked)
    report = capsys.readouterr().out
    assert re.search(r"triton kernels.*\nAt best [\d,.]+ GB/s, and [\d,]+ GFLOP/s", report)
    assert set(re.findall(r"(?m)^(\w+) .* ok +[\d,.]+ ", report)) == set(TRIALS)
    assert "int8 gated MLP" in report
    assert "on 300 int8 keys" in report


def test_doctor_fails_on_a_wrong_kernel(examine, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "NARROW_CACHES", ())
    monkeypatch.setattr(CudaOps, "norm", lambda ops, x, norm: x)
    with pytest.raises(TokenloomError, match=r"failed their checks: norm$"):
        examine(["add", "norm"])
    assert set(re.findall(r"(?m)^(\w+) .* FAILED ", capsys.readouterr().out)) == {"norm"}


def test_the_ceiling_counts_the_weights_of_llama_8b_that_a_token_uses():
    def least_seconds(costs, requests, ceilings):
        return sum(costs.least_phases(Traffic([[0]] * requests, [1] * requests, requests), ceilings))

    llama = ROOT / "benchmarks/llama-3.1-8b"
    costs, used = costs_of(llama), 8_030_261_248 - 128_256 * 4096 - 65 * 4096  # less embedding and norms
    assert costs.token_bytes == 128 << 10
    assert least_seconds(costs, 1, Ceilings(1, 1e9)) == 2 * used + (128 << 10)
    assert least_seconds(costs, 3, Ceilings(1e9, 1)) == 3 * (2 * used + 4 * 32 * 4096)
    head, narrow = 128_256 * 4096, costs_of(llama, "int4", "fp8")
    assert least_seconds(narrow, 1, Ceilings(1, 1e9)) == pytest.approx(
        (used - head) * 4.9 / 8 + head + (66 << 10), rel=1e-12
    )


def test_the_ceiling_counts_the_experts_of_one_token_alone_and_all_of_them_in_a_large_batch():
    costs, expert = costs_of(ROOT / "benchmarks/qwen3-30b-a3b"), 3 * 2048 * 768
    everything = 30_532_122_624 - 151_936 * 2048 - 97 * 2048 - 96 * 128  # less embedding and norms
    assert costs.step_bytes(0, 4096) == pytest.approx(2 * everything, rel=1e-9)
    assert costs.step_bytes(0, 1) == pytest.approx(2 * (everything - 48 * 120 * expert), rel=1e-9)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Runs `scripts/gpu` in a copy of the sources, where the serving libraries and our own install cannot be seen."""
    folder = tmp_path_factory.mktemp("bare")
    for name in ("benchmarks", "router", "scripts", "shared", "tests", "worker"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    hidden = re.compile(r"tokenloom|grpc|google|protobuf|prometheus|uvloop|psutil|hypothesis|pytest_timeout")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "python"], check=True)
    [packages] = folder.glob("python/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not hidden.search(entry.name):
            (packages / entry.name).symlink_to(entry)
    environment = os.environ | {"PYTHON": str(folder / "python/bin/python"), "HF_HUB_OFFLINE": "1"}
    return lambda *arguments: subprocess.check_output([folder / "scripts/gpu", *arguments], env=environment, text=True)


@pytest.mark.slow
def test_a_bare_checkout_runs_the_benchmark_beside_transformers(bare, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "llama", "vocab_size": 99}))
    options = ("--device=cpu", "--workloads=solo", "--repeats=1", "--quantize=int8", "--kv-cache-dtype=fp8")
    report = bare("benchmark", "--model", tmp_path, "--peer=eager", *options)
    assert re.findall(r"\| solo \| (\w+) \| [\d.]+ ", report) == ["tokenloom", "transformers", "ceiling"]
    assert "reference kernels, int8, fp8 cache" in report


def test_a_bare_checkout_has_doctor_and_runs_these_tests(bare):
    assert "--batch-invariant" in bare("doctor", "--help")
    assert " passed" in bare("test", "-q", "-k", "test_sampling_at_the_edges")
