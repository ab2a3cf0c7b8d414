"""The stages of `scripts/gpu`: that each part runs, and that no failure costs more than its own part."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from benchmarks.suites.gpu.isolation import GRACE
from benchmarks.suites.gpu.races import count_unequal
from benchmarks.suites.gpu.stages import STAGE_SECONDS, STAGES

ROOT = Path(__file__).parents[2]


def results(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def endings(folder):
    return [(each["part"], each["status"]) for each in results(folder) if each["what"] == "ended"]


def gpu(*arguments):
    command, variables = [ROOT / "scripts/gpu", *arguments], os.environ | {"PYTHON": sys.executable}
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def python(folder, code, **variables):
    (folder / "program.py").write_text(textwrap.dedent(code))
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.check_output([sys.executable, "program.py"], cwd=folder, env=variables, text=True)


def test_the_parts_of_each_stage_fit_in_eight_minutes():
    assert max(sum(part.seconds for part in parts) for parts in STAGES.values()) + GRACE <= STAGE_SECONDS == 8 * 60


def test_a_rehearsal_passes_every_part_and_leaves_its_figures_in_a_few_files(tmp_path):
    done = gpu("--rehearse", "--out", tmp_path)
    assert endings(tmp_path) == [(part.name, "ok") for parts in STAGES.values() for part in parts], done.stdout
    assert done.returncode == 0
    assert {each.name for each in tmp_path.iterdir()} == {
        "results.jsonl",
        "log.txt",
        "profile.txt",
        "tiles.json",
        "triton-cache.tar.xz",
    }
    found = {(each["part"], each["what"]): each for each in results(tmp_path)}
    for part in ("llama", "defaults", "no-invariance", "serve", "fp8", "int4", "experts"):
        assert all(found[part, workload]["tokens_per_second"] > 0 for workload in ("solo", "batch", "prefill"))
    assert found["defaults", "answers"]["unequal"] == {"cached": 0, "beside 3": 0, "resumed": 0}
    assert found["serve", "arrivals at 85%"]["first token p99"] > 0
    assert found["kinds", "delta-net, answers"]["unequal"] == found["defaults", "answers"]["unequal"]
    assert ("no-invariance", "cost of invariance in solo") in found
    assert found["no-invariance", "the same without graphs for prompts"]["host_ms"] > 0
    assert json.loads((tmp_path / "tiles.json").read_text()).keys() == {"sm_90"}
    assert (found["tiles", "in all"]["timed"], found["tiles", "in all"]["unusable"]) == (2, [])


def test_a_part_that_hangs_crashes_or_fails_keeps_its_results_and_stops_no_other(tmp_path):
    printed = python(
        tmp_path,
        """
        import os, signal, subprocess, time
        from pathlib import Path
        from benchmarks.suites.gpu import isolation, stages
        from benchmarks.suites.gpu.run import Run

        def hangs(run):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            run.record("child", pid=subprocess.Popen(["sleep", "600"]).pid)
            time.sleep(600)

        def crashes(run):
            os.kill(os.getpid(), signal.SIGKILL)

        def fails(run):
            tasks = {"good": lambda: run.record("good"), "bad": lambda: crashes(run), "wrong": lambda: 1 / 0}
            run.record("tasks", failed=isolation.run_parallel(tasks))
            raise ValueError("the reason")

        def passes(run):
            run.record("figure", value=1 / 3)

        isolation.GRACE = stages.GRACE = 0.2
        seconds = {"hangs": 3, "crashes": 60, "fails": 60, "passes": 60}
        parts = [stages.Part(name, each, f"__main__:{name}") for name, each in seconds.items()]
        print(stages.run_stage(Run(Path(), Path(), True, 1), parts, time.monotonic() + sum(seconds.values())))
        """,
    )
    assert [status for _, status in endings(tmp_path)] == ["timed out", "crashed with SIGKILL", "failed", "ok"]
    found = {each["what"]: each for each in results(tmp_path)}
    assert found["tasks"]["failed"] == {"bad": "crashed with SIGKILL", "wrong": "failed"}
    assert ("good" in found, found["figure"]["value"]) == (True, 0.33333)
    assert "ValueError: the reason" in printed
    assert printed.endswith("False\n")
    living = (each.pid for each in psutil.process_iter(["status"]) if each.info["status"] != psutil.STATUS_ZOMBIE)
    assert found["child"]["pid"] not in living


def test_missing_wheels_and_a_damaged_cache_fail_the_stage_but_stop_no_part(tmp_path):
    (tmp_path / "cache").write_text("no archive")
    carried = ("--wheels", tmp_path / "none", "--triton-cache", tmp_path / "cache")
    done = gpu("2", "--rehearse", "--only", "races", "--out", tmp_path, *carried)
    assert (done.returncode, endings(tmp_path)) == (1, [("races", "ok")])
    assert f"--wheels cannot be used: {tmp_path / 'none'} holds no wheels" in done.stdout
    assert "--triton-cache cannot be used" in done.stdout


def test_a_part_of_another_stage_is_refused_by_name():
    assert "there is no part races; choose from compile, llama" in gpu("1", "--only", "races").stderr


def test_a_kernel_from_the_packed_triton_cache_is_not_compiled_again(tmp_path):
    printed = python(
        tmp_path,
        """
        import shutil
        from pathlib import Path
        import triton
        import triton.language as tl
        from triton.backends.compiler import GPUTarget
        from benchmarks.suites.gpu import carried
        from benchmarks.suites.gpu.run import Run

        @triton.jit
        def kernel(out):
            tl.store(out, 1.0)

        def compile():
            source = triton.compiler.ASTSource(kernel, {"out": "*fp32"})
            return triton.compile(source, GPUTarget("cuda", 90, 32)).kernel

        triton.knobs.compilation.listener = lambda cache_hit, **_: print(cache_hit)
        first = compile()
        Path("out").mkdir()
        carried.pack_triton_cache(Run(Path("out"), Path(), False, 1))
        shutil.rmtree("cache")
        carried.unpack_triton_cache(Path("out", carried.TRITON_ARCHIVE))
        assert compile() == first
        """,
        TRITON_CACHE_DIR=str(tmp_path / "cache"),
        TRITON_INTERPRET="0",
    )
    assert printed.split() == ["False", "True"]


@pytest.mark.parametrize(("wrong", "unequal"), [((), 0), ((7,), 1), ((0,), 9)])
def test_one_bit_in_one_repeat_counts_as_a_race(wrong, unequal):
    products = torch.ones(10, 3, 4, dtype=torch.bfloat16)
    products.view(torch.int16)[list(wrong), 2, 3] ^= 1
    device = SimpleNamespace(place="cpu", queue=SimpleNamespace(aside=lambda work: work()))
    assert count_unequal(device, iter(products).__next__, 10, torch.zeros(2, 1)) == unequal
