"""Steps on tensors that have no values: whatever would wait for the GPU, or leave a tensor on the host, raises."""

import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.architectures import ARCHITECTURES, FAMILIES
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.plans import plan_for
from tests.support.simulated_gpu import Graph, simulate_gpu, stub_launches
from tokenloom_worker.loading.weights import Weights
from tokenloom_worker.memory.profiler import run_largest_step
from tokenloom_worker.models.fallback.module import ATTENTION
from tokenloom_worker.ops.batch import Sequences
from tokenloom_worker.ops.cuda.ops import CudaOps
from tokenloom_worker.ops.cuda.queue import CudaQueue
from tokenloom_worker.ops.interface import AttentionRule
from tokenloom_worker.ops.reference.ops import ReferenceOps

OPEN_CACHE = Weights._cache  # which `on_meta` takes away, since its tensors have nothing to write


class Crossings(TorchDispatchMode):
    """Notes each op that has tensors on both sides."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if len({tensor.device for tensor in tensors if tensor.ndim}) > 1:
            self.seen.append((function, tensors[0].device.type, args[2:]))
        return result


@pytest.fixture
def on_meta(monkeypatch):
    def launch(*arguments, **options):
        assert all(leaf.is_meta for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))

    def download(queue, tensor):
        downloads.append(tensor)
        return lambda: np.zeros(len(tensor), np.int32)

    downloads = []
    simulate_gpu(monkeypatch, "meta")
    stub_launches(monkeypatch, launch)
    monkeypatch.setattr("tokenloom_worker.loading.weights.Weights._cache", lambda *_, **__: None)
    monkeypatch.setattr(CudaQueue, "download", download)
    return downloads


KINDS = ("llama", "gpt2", "bloom", "chatglm1", "qwen", "gemma4 with shared KV", "gpt_oss", "deepseek_v3", "qwen2_moe")
KINDS += ("qwen3_next", "granitemoehybrid", "lfm2")


@pytest.mark.parametrize("family", [pytest.param(it, marks=[pytest.mark.slow] * (it not in KINDS)) for it in FAMILIES])
def test_a_captured_step_has_no_host_tensor_and_reads_no_value(tmp_path, on_meta, family):
    FAMILIES[family](tmp_path)
    short = {"max_batch_size": 1, "max_model_len": 24, "max_batch_tokens": 25}
    stage = engine_for(tmp_path, device="cuda", **short).runner.stage
    assert (list(stage.graphs), bool(stage.prompt_graphs)) == ([1], True)
    for replay in (*stage.graphs.values(), *stage.prompt_graphs.values()):
        assert {tensor.device.type for tensor in replay.graph.tensors} == {"meta"}


@pytest.mark.parametrize("quantize", ["int8", "int4", "w8a8", "fp8", "nf4", "bnb-int8"])
def test_nor_has_a_quantized_one(tiny, on_meta, quantize):
    engine = engine_for(
        tiny, device="cuda", max_batch_size=1, max_batch_tokens=4, quantize=quantize, kv_cache_dtype="fp8"
    )
    assert {tensor.device.type for tensor in engine.runner.stage.graphs[1].graph.tensors} == {"meta"}


@pytest.mark.parametrize("read", [lambda rows: rows.tolist(), lambda rows: bool(rows.any()), lambda rows: rows.cpu()])
def test_reading_a_value_would_show(tiny, on_meta, monkeypatch, read):
    monkeypatch.setattr(CudaOps, "gather", lambda ops, x, rows: (Graph.capturing and read(rows), x[: len(rows)])[1])
    assert engine_for(tiny, device="cuda", max_batch_size=1, max_batch_tokens=4).fallbacks == ("graph",)


def test_a_whole_step_has_one_download_and_no_upload_that_waits(tiny, on_meta):
    engine, steps, replays = engine_for(tiny, device="cuda", max_batch_tokens=300), 0, Graph.replays
    styles = [{"top_p": 0.5, "logprobs": 2}, {"presence_penalty": 1}, {"prompt_logprobs": 1}]
    for key in range(290):
        engine.add(key, request(random_tokens(3, key), 3, **styles[key % 3]))
    on_meta.clear()
    with Crossings() as crossings:
        while (events := engine.step()) is not None:
            assert not any(event.error for event in events)
            steps += 1
    assert (len(on_meta), Graph.replays > replays) == (steps, True)
    assert set(crossings.seen) == {(torch.ops.aten.copy_.default, "meta", (True,))}  # True is non_blocking


class Peak(TorchDispatchMode):
    """Counts the bytes of the device's tensors that are made meanwhile, for as long as each lives."""

    held = most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_meta and id(storage := leaf.untyped_storage()) not in given:
                self.count(storage.nbytes())
                weakref.finalize(storage, self.count, -storage.nbytes())
        return result

    def count(self, nbytes):
        self.held += nbytes
        self.most = max(self.most, self.held)


def test_the_largest_step_of_llama_8b_takes_no_more_than_is_planned(tmp_path, on_meta):
    config = json.loads((Path(__file__).parents[2] / "benchmarks/llama-3.1-8b/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    options = {"load_format": "dummy", "kv_cache_memory": 8 << 30, "cuda_graphs": False}
    stage = engine_for(tmp_path, device="cuda", **options).runner.stage
    with Peak() as peak:
        run_largest_step(stage)
    planned = plan_for(tmp_path, "cuda", **options).ranks[0].step
    assert (stage.limits.max_model_len, stage.limits.max_batch_tokens) == (1 << 17, 4096)
    assert 4096 * 3 * 14336 * 2 < peak.most <= planned  # at least the gate, its operand and their product


def test_the_reference_attention_holds_little_of_a_long_contexts_scores():
    meta, counts = torch.device("meta"), (torch.tensor([each], dtype=torch.int32) for each in (3841, 1 << 17, 0))
    ops, blocks = ReferenceOps(meta, torch.bfloat16), torch.empty(8192, dtype=torch.int32, device=meta)
    cache, queries = ops.allocate_cache((8192, 8, 16, 128), torch.bfloat16), torch.empty(3841, 4096, device=meta)
    with Peak() as peak, sdpa_kernel(SDPBackend.MATH):
        ops.attention(queries.bfloat16(), cache, Sequences(*counts, blocks), AttentionRule(0.1))
    assert 1 << 29 < peak.most < 12 << 30  # all of them would be 64 GB, several times over


def assert_only_uploads_cross(engine, asked):
    with Crossings() as crossings:
        assert [(len(answer.tokens), answer.error) for answer in run(engine, asked)] == [(2, None)]
    assert {(function, place) for function, place, _ in crossings.seen} <= {
        (torch.ops.aten.copy_.default, "meta"),
        (torch.ops.aten._to_copy.default, "cpu"),
    }


def test_a_transformers_module_mixes_no_devices(tmp_path, on_meta, monkeypatch):
    ARCHITECTURES["phi"](tmp_path)
    monkeypatch.setattr(  # without its comparison of values
        "tokenloom_worker.models.fallback.loader.check_module",
        lambda network, _: network.module.set_attn_implementation(ATTENTION),
    )
    monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *_: True)  # or transformers reads one too
    assert_only_uploads_cross(engine_for(tmp_path, device="cuda", max_batch_size=2), request(random_tokens(5), 2))


def test_nor_do_weights_from_the_weight_cache(tiny, request, monkeypatch):
    options = {"device": "cuda", "quantize": "int4", "max_batch_size": 1, "max_batch_tokens": 4}
    with monkeypatch.context() as patch:  # a first start fills it
        simulate_gpu(patch)
        stub_launches(patch)
        engine_for(tiny, cuda_graphs=False, **options)
    request.getfixturevalue("on_meta")
    monkeypatch.setattr(Weights, "_cache", OPEN_CACHE)
    monkeypatch.setattr("tokenloom_worker.models.loader.Loader.convert", None)
    graph = engine_for(tiny, **options).runner.stage.graphs[1].graph
    assert {tensor.device.type for tensor in graph.tensors} == {"meta"}


def test_nor_does_an_image(tmp_path, on_meta):
    vision = pytest.importorskip("tests.support.vision", exc_type=ImportError)  # needs Pillow and the router
    engine = engine_for(
        vision.save_vision(tmp_path, "llava").folder, device="cuda", max_batch_size=1, max_batch_tokens=32
    )
    assert_only_uploads_cross(engine, vision.image_request(engine, vision.ask(vision.picture(), content="?"), 2))
