"""Steps on tensors that have no values: whatever would wait for the GPU, or leave a tensor on the host, raises."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from tests.support.architectures import FAMILIES
from tests.support.engines import engine_for, random_tokens, request
from tests.support.simulated_gpu import Graph, capturable, simulate_gpu
from tokenloom_worker.ops.cuda.ops import CudaOps
from tokenloom_worker.ops.cuda.queue import CudaQueue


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
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: capturable(launch))
    monkeypatch.setattr("tokenloom_worker.ops.cuda.device.failing_ops", lambda *_: [])
    monkeypatch.setattr("tokenloom_worker.runner.stage.Stage.replays_rightly", lambda _: True)
    monkeypatch.setattr("tokenloom_worker.loading.weights.Weights._cache", lambda *_, **__: None)
    monkeypatch.setattr(CudaQueue, "download", download)
    return downloads


@pytest.mark.parametrize("family", FAMILIES)
def test_a_captured_step_has_no_host_tensor_and_reads_no_value(tmp_path, on_meta, family):
    FAMILIES[family](tmp_path)
    graphs = engine_for(tmp_path, device="cuda", max_batch_size=2).runner.stage.graphs
    assert sorted(graphs) == [1, 2]
    for replay in graphs.values():
        assert {tensor.device.type for tensor in replay.graph.tensors} == {"meta"}


@pytest.mark.parametrize("quantize", ["int8", "int4", "w8a8", "fp8", "nf4", "bnb-int8"])
def test_nor_has_a_quantized_one(tiny, on_meta, quantize):
    engine = engine_for(tiny, device="cuda", max_batch_size=1, quantize=quantize, kv_cache_dtype="fp8")
    assert {tensor.device.type for tensor in engine.runner.stage.graphs[1].graph.tensors} == {"meta"}


@pytest.mark.parametrize("read", [lambda rows: rows.tolist(), lambda rows: bool(rows.any()), lambda rows: rows.cpu()])
def test_reading_a_value_would_show(tiny, on_meta, monkeypatch, read):
    monkeypatch.setattr(CudaOps, "gather", lambda ops, x, rows: (Graph.capturing and read(rows), x[: len(rows)])[1])
    assert engine_for(tiny, device="cuda", max_batch_size=1).fallbacks == ("graph",)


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
