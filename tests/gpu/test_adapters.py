"""A whole engine with adapters on the CUDA back end."""

import numpy as np
import pytest
import torch

from tests.gpu.test_meta_step import Crossings, on_meta  # noqa: F401
from tests.support.adapter_sites import sum_rows_alike
from tests.support.checkpoints import save_tiny
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.simulated_gpu import Graph, failing
from tokenloom_worker.ops.cuda.matmuls import Method

peft_made = pytest.importorskip("tests.support.adapters", exc_type=ImportError)  # needs peft

NAMES = [None, "lora", "dora", "saved", "prompt", "prefix"]
SMALL = {"dtype": "float32", "max_batch_tokens": 48, "kv_cache_memory": 1 << 20, "adapter_memory": 8 << 20}


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    base, folder = save_tiny(tmp_path_factory.mktemp("base"), "llama"), tmp_path_factory.mktemp("adapters")
    configs = {
        "lora": peft_made.lora(["q_proj", "v_proj", "embed_tokens"], r=3),
        "dora": peft_made.lora(["k_proj", "up_proj", "down_proj"], r=20, use_dora=True),
        "saved": peft_made.lora(["o_proj"], modules_to_save=["lm_head", "input_layernorm"]),
        "prompt": peft_made.prompt_tuning(5),
        "prefix": peft_made.prefix_tuning(7),
    }
    for seed, (name, config) in enumerate(configs.items()):
        peft_made.save_adapter(folder / name, base, config, seed)
    return lambda **options: engine_for(base, adapter_dir=str(folder), **SMALL | options)


def ask(engine, names, new_tokens=3):
    greedy = request(random_tokens(4), new_tokens, temperature=0, logprobs=0)
    return run(engine, *(peft_made.using(engine, name, greedy) for name in names))


def assert_as_on_the_cpu(answers, expected):
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    got, wanted = ([[score.logprob for score in answer.logprobs] for answer in each] for each in (answers, expected))
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3)
    assert np.diff(np.sort(np.sum(wanted, 1))).min() > 0.01  # no two adapters could be taken for each other


def test_a_mixed_batch_in_a_graph_answers_as_on_the_cpu(serving, place, unchecked):
    engine = serving(device="cuda", max_batch_size=8)
    replays, stage = [], engine.runner.stage
    assert (stage.device.kernels, engine.fallbacks) == ("triton", ())
    for size, graph in stage.graphs.items():
        stage.graphs[size] = lambda size=size, graph=graph: (replays.append(size), graph())[1]
    assert_as_on_the_cpu(ask(engine, NAMES, 4), ask(serving(), NAMES, 4))
    assert max(replays) > 4


@pytest.mark.slow
def test_with_batch_invariance_other_adapters_change_no_bit(serving, place, unchecked, monkeypatch):
    sum_rows_alike(monkeypatch)
    monkeypatch.setattr("tokenloom_worker.ops.cuda.matmuls.Matmuls.choose", lambda *given: (Method.TILES, given[3]))
    engine = serving(device="cuda", max_batch_size=3, prefix_cache=False, cuda_graphs=False)
    assert engine.card.reproducible
    assert ask(engine, ["lora", None, "dora"], 2)[2:] == ask(engine, ["dora"], 2)


def test_if_the_kernel_fails_its_check_the_reference_answers_without_graphs(serving, place, unchecked, monkeypatch):
    monkeypatch.setattr("tokenloom_worker.ops.cuda.device.failing_ops", failing("adapt"))
    monkeypatch.delattr("tokenloom_worker.ops.cuda.kernels.adapters.adapt")
    engine = serving(device="cuda", max_batch_size=2)
    assert (engine.fallbacks, engine.runner.stage.graphs) == (("adapt",), {})
    assert_as_on_the_cpu(ask(engine, NAMES[1:3]), ask(serving(), NAMES[1:3]))


def test_loading_and_serving_adapters_reads_no_value_and_no_upload_waits(serving, on_meta):  # noqa: F811
    engine, replays = serving(device="cuda", max_batch_size=8), Graph.replays
    for replay in engine.runner.stage.graphs.values():
        assert {tensor.device.type for tensor in replay.graph.tensors} == {"meta"}
    with Crossings() as crossings:
        assert [(len(answer.tokens), answer.error) for answer in ask(engine, NAMES)] == [(3, None)] * len(NAMES)
    assert Graph.replays > replays
    assert set(crossings.seen) == {(torch.ops.aten.copy_.default, "meta", (True,))}  # True is non_blocking
