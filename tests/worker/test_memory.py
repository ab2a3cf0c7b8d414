"""The planner, and how a starting worker sizes its cache."""

import json
import re

import pytest
import torch

from tests.support.checkpoints import save_tiny
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.plans import assert_as_planned, plan_for
from tests.support.servers import error_line, run_command
from tests.support.simulated_gpu import report_memory, simulate_gpu
from tests.support.vision import save_vision
from tokenloom.errors import StartupError
from tokenloom_worker.memory import profiler
from tokenloom_worker.ops.cpu import device
from tokenloom_worker.ops.cpu.peak import peak_memory
from tokenloom_worker.runner.stage import Stage

GIB, MIB, BLOCK_BYTES = 1 << 30, 1 << 20, 2 * 2 * 2 * 16 * 16 * 4
LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16"}
LLAMA_70B |= {"max_position_embeddings": 131072}
MATRIX_BYTES = 2 * (70_553_706_496 - 161 * 8192)  # its published parameter count, less the norms


@pytest.fixture
def large(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path


def test_a_70b_model_is_planned_from_its_config_alone(large):
    plan = plan_for(large, "cuda", 80 * GIB, tensor_parallel_size=4, pipeline_parallel_size=2)
    assert sum(needs.weights for needs in plan.ranks) == MATRIX_BYTES
    assert {needs.block_bytes for needs in plan.ranks} == {16 * 40 * 2 * 2 * 128 * 2}
    assert [needs.logits > 0 for needs in plan.ranks] == [False] * 4 + [True] * 4
    assert 0 <= 72 * GIB - max(map(plan.peak, plan.ranks)) < plan.ranks[0].block_bytes
    assert (plan.context, plan.requests_at_once(131072), plan.requests_at_once(512)) == (
        131072,
        plan.blocks // 8192,
        256,
    )


def test_each_reserve_comes_out_of_the_cache(large):
    def cache(**settings):
        plan = plan_for(large, "cuda", 80 * GIB, tensor_parallel_size=4, **settings)
        return plan.blocks * plan.ranks[0].block_bytes

    assert cache() - cache(adapter_memory=5 * GIB, adapter_dir=str(large)) == pytest.approx(5 * GIB, rel=0.1)
    assert cache() - cache(memory_fraction=0.65) == 20 * GIB
    assert cache(max_batch_tokens=16384) < cache() < cache(cuda_graphs=False)
    assert cache(swap_space=GIB) < cache()


def test_swap_is_off_unless_it_is_asked_for(large, tiny):
    assert plan_for(large, "cuda", 400 * GIB, swap_space=4 * GIB).host_blocks == 4 * GIB // (5 * MIB)
    assert plan_for(large, "cuda", 400 * GIB).host_blocks == plan_for(large, "cpu", 400 * GIB).host_blocks == 0
    assert plan_for(tiny, swap_space=9 * BLOCK_BYTES).host_blocks == 9
    with pytest.raises(StartupError, match="--swap-space is 65 GiB, but each rank has 64 GiB"):
        plan_for(tiny, swap_space=65 * GIB)


def test_the_command_names_options_that_do_fit(large):
    result = run_command("plan", large, "--device-memory=80GiB", "--json")
    assert "does not fit: the loaded model takes 132.5 GiB of 72 GiB" in error_line(result)
    plan = json.loads(result.stdout)
    assert (plan["fits"], plan["ranks"][0]["weights"]) == (False, MATRIX_BYTES)
    changes = [remedy["options"] for remedy in plan["remedies"]]
    assert {"tensor_parallel_size": 4} in changes
    assert {"kv_cache_dtype": "int8", "quantize": "int4"} in changes
    assert [plan_for(large, "cuda", 80 * GIB, **each).context for each in changes] == [131072] * len(changes)


def test_the_command_draws_the_plan_and_says_when_the_context_is_cut(large):
    result = run_command("plan", large, "--device-memory=80GiB", "--quantize=int4")
    assert result.returncode == 0
    [bar] = re.findall(r"\[(\w+)\]", result.stdout)
    weights = float(re.search(r"W weights +([\d.]+) GiB", result.stdout)[1])
    assert (len(bar), bar.count("W")) == (64, pytest.approx(64 * weights / 72, abs=1))
    assert "The context is cut: a context of 131072 tokens needs 40 GiB" in result.stdout
    assert "  --kv-cache-dtype int8: a context of 131,072" in result.stdout


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16", "block_size": 64},
        {"quantize": "int4", "kv_cache_dtype": "int8"},
        {"quantize": "nf4", "kv_cache_dtype": "fp8", "dtype": "float16"},
    ],
    ids=str,
)
def test_planned_bytes_are_the_loaded_ones(tiny, settings):
    assert_as_planned(engine_for(tiny, **settings), tiny, **settings)


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_a_vision_tower_and_its_cache_are_planned(tmp_path, family):
    save_vision(tmp_path, family)
    assert_as_planned(engine_for(tmp_path, max_image_pixels=9999), tmp_path, max_image_pixels=9999)


@pytest.mark.parametrize("size", [32, 256])
def test_the_block_size_changes_no_answer(tiny, size):
    requests = [request(random_tokens(length), logprobs=2) for length in (3, 300, 290)]
    assert run(engine_for(tiny, block_size=size), *requests) == run(engine_for(tiny), *requests)


def free_memory(monkeypatch, size):
    monkeypatch.setattr(device, "free_memory", lambda colocated, fraction=1, **_: int(size * fraction))


def test_on_a_cpu_the_default_cache_is_modest_and_a_fraction_is_filled(tiny, monkeypatch):
    def cache(**settings):
        return engine_for(tiny, kv_cache_memory=None, **settings).scheduler.limits.blocks * BLOCK_BYTES

    free_memory(monkeypatch, 4 * GIB)
    assert cache() == GIB
    assert 2 * GIB - 100 * MIB < cache(memory_fraction=0.5) < 2 * GIB - 64 * MIB
    free_memory(monkeypatch, 300 * MIB)
    assert 170 * MIB < cache() < 206 * MIB


def test_the_cache_is_resident_only_once_it_is_used(tiny):
    assert peak_memory(lambda: run(engine_for(tiny, kv_cache_memory=2 * GIB), request([5, 6]))) < 200 * MIB


@needs_kernels
def test_measuring_a_step_leaves_out_repeated_matmuls_and_serving_does_not(tmp_path):
    stage = engine_for(save_tiny(tmp_path, "llama", num_hidden_layers=30)).runner.stage

    def matmuls(run_step):
        stage.device.ops.machine.time_stages(True)
        run_step(lambda: profiler.run_largest_step(stage))
        return [name for name, *_ in stage.device.ops.machine.time_stages(False) if name.startswith("matmul")]

    measured, served = matmuls(stage.device.peak_memory), matmuls(lambda step: step())
    assert set(measured) == set(served)
    assert len(measured) < 30 < 30 * 4 < len(served)


def test_memory_that_the_estimate_missed_is_measured_once_and_remembered(tmp_path, monkeypatch):
    def hungry(*given):
        torch.ones(200 * MIB // 4).cumsum(0)
        return finish(*given)

    def blocks(**settings):
        return engine_for(folder, kv_cache_memory=None, **settings).scheduler.limits.blocks

    folder, finish = save_tiny(tmp_path / "model", "llama", intermediate_size=72), Stage.finish
    free_memory(monkeypatch, GIB)
    plain = blocks(weight_cache=False)
    monkeypatch.setattr(Stage, "finish", hungry)
    measured = blocks(weight_cache_dir=str(tmp_path / "cache"))
    assert 200 * MIB < (plain - measured) * BLOCK_BYTES < 450 * MIB

    monkeypatch.setattr(profiler, "run_largest_step", lambda _: pytest.fail("it ran again"))
    assert blocks(weight_cache_dir=str(tmp_path / "cache")) == measured
    with pytest.raises(pytest.fail.Exception):
        blocks(weight_cache_dir=str(tmp_path / "cache"), max_batch_tokens=500)


@pytest.mark.parametrize(("context", "sequences"), [(512, [94] + [1] * 6), (40, [40, 40, 16, 1, 1, 1, 1])])
def test_the_largest_step_fills_every_limit_and_scores_every_token(tiny, monkeypatch, context, sequences):
    steps, finish = [], Stage.finish
    monkeypatch.setattr(Stage, "finish", lambda stage, *given: steps.append(given) or finish(stage, *given))
    engine_for(tiny, max_model_len=context, max_batch_tokens=100, max_batch_size=7, weight_cache=False)
    step, _, _, sampling = steps[0]
    assert (step.indices[300:307].tolist(), step.wanted) == (sequences, (0, 7, 100, 20))
    assert (sampling.edit_starts[-1], sampling.settings[:, :5].min() > 0) == (7 * 300, True)


def test_a_cache_that_leaves_no_room_for_the_largest_step_is_refused(tiny, monkeypatch):
    free_memory(monkeypatch, 1000 * MIB)
    with pytest.raises(StartupError, match=r"is 990 MiB, but only 9\d\d.* the largest step takes .* reserves 64 MiB"):
        engine_for(tiny, kv_cache_memory=990 * MIB)


def test_two_workers_on_a_gpu_get_the_same_cache_whichever_starts_first(tiny, monkeypatch):
    def cache(free):
        report_memory(monkeypatch, free, 80 * GIB, reserved=10 * GIB, peak=3 * GIB)
        settings = {"device": "cuda", "kv_cache_memory": None, "memory_fraction": 0.4, "block_size": 256}
        return engine_for(tiny, dtype="float32", **settings).scheduler.limits.blocks * 16 * BLOCK_BYTES

    simulate_gpu(monkeypatch, "meta")
    monkeypatch.setenv("TOKENLOOM_CUDA_KERNELS", "reference")
    monkeypatch.setattr("tokenloom_worker.loading.weights.Weights._cache", lambda *_, **__: None)
    monkeypatch.setattr("tokenloom_worker.runner.runner.Runner.warm_up", lambda _: None)
    assert cache(69 * GIB) == cache(37 * GIB) == pytest.approx((32 - 10 - 1 - 3) * GIB, rel=0.02)
    assert cache(10 * GIB) == pytest.approx((9.5 - 3) * GIB, rel=0.05)  # another process holds the rest
