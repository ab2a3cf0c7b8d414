"""A worker keeps to its budget under far more demand than its cache holds."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.suites.memory import answers, demand
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.plans import plan_for
from tests.support.servers import Server
from tests.support.vision import save_vision
from tokenloom_worker.ops.cpu.limits import total_memory

FLAGS = {"max_model_len": 320, "max_image_pixels": 1 << 20, "swap_space": 16 << 20, "limit_images_per_request": 1}


def test_ten_times_the_cache_finishes_within_the_budget_and_with_the_answers_of_an_idle_worker(tmp_path):
    # A token takes 64 KiB of cache, so that a thousand or so fill what the budget leaves.
    save_vision(tmp_path, "idefics3", text={"head_dim": 256, "num_attention_heads": 16, "num_key_value_heads": 16})
    plan = plan_for(tmp_path, kv_cache_memory=96 << 20, **FLAGS)
    budget, flags = plan.peak(plan.ranks[0]), [f"--{name.replace('_', '-')}={value}" for name, value in FLAGS.items()]

    def served(server):
        return SimpleNamespace(address=server.ready().address, model=server.client.list_models()[0])

    with Server("serve", tmp_path, "--device=cpu", f"--memory-fraction={budget / total_memory()}", *flags) as server:
        requests = demand(served(server), int(server.metric("tokenloom_worker_kv_cache_capacity_tokens")))
        loaded = answers(served(server), requests, len(requests))
        status = Path(f"/proc/{server.child('worker').pid}/status").read_text()
        assert 0.8 * budget < int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10 <= budget
        assert server.metric("tokenloom_worker_swapped_out_tokens_total") > 0
        unseen = [each | {"cache_salt": "idle"} for each in requests[::4]]
        assert answers(served(server), unseen, 1) == loaded[::4]


def test_each_stage_of_a_pipeline_swaps_its_own_layers(tiny):
    cases = [(random_tokens(40 + 9 * seed, seed), {"seed": seed, "logprobs": 0}) for seed in range(6)]
    expected = run(engine_for(tiny), *(request(prompt, 60, **settings) for prompt, settings in cases))
    flags = ["--pipeline-parallel-size=2", "--device=cpu", "--kv-cache-memory=48KiB", "--swap-space=1MiB"]

    def answer(case):
        [choice] = server.client.generate(prompt_token_ids=case[0], max_tokens=60, ignore_eos=True, **case[1]).choices
        return [score.logprob for score in choice.logprobs]

    with Server("serve", tiny, *flags) as server, ThreadPoolExecutor(len(cases)) as pool:
        server.ready()
        for _ in range(2):
            for scores, single in zip(pool.map(answer, cases), expected, strict=True):
                assert scores == pytest.approx([score.logprob for score in single.logprobs], abs=1e-4)
        assert server.metric("tokenloom_worker_swapped_in_tokens_total") > 0
