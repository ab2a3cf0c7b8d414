"""What each rank of a split model reads and holds."""

import json
import math
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import save_tiny
from tests.support.engines import engine_for, request, run
from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.models.loader import Loader
from tokenloom_worker.ops.registry import accelerator
from tokenloom_worker.parallel.split import Split, find_split
from tokenloom_worker.weights.files import find_weight_files
from tokenloom_worker.weights.formats.dense import DenseFormat
from tokenloom_worker.weights.stored import StoredCheckpoint


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gpt2"])
def test_four_ranks_together_read_each_weight_once(tmp_path, family):
    save_tiny(tmp_path, family, tie_word_embeddings=False)
    device, reads = accelerator(torch.device("cpu"), torch.float32, 1), {}

    class Counting(StoredCheckpoint):
        def read(self, name, regions=((),)):
            for region in regions:
                reads.setdefault(name, torch.zeros(shapes[name]))[region] += 1
            return super().read(name, regions)

    for rank in range(4):
        model = find_model(EngineOptions(str(tmp_path)), Split(2, 2, rank))
        checkpoint = Counting("", find_weight_files(model.source, None), model.build.prefix)
        loader = Loader(model.spec, model.build, model.shard, checkpoint, DenseFormat(device.packing, torch.float32))
        shapes = loader.shapes()
        assert loader.build(device, loader.convert(device, lambda *_: None), 16, None).nbytes == loader.nbytes()
    assert sum(map(torch.numel, reads.values())) == sum(
        map(torch.numel, load_file(tmp_path / "model.safetensors").values())
    )
    for name, counts in reads.items():
        whole_on_both = any(word in name for word in ("norm", "ln_", "wpe"))
        assert counts.unique().tolist() == [2 if whole_on_both else 1], name


@pytest.mark.parametrize(("shards", "stages"), [(4, 1), (5, 2), (1, 3), (1000, 1)])
def test_an_impossible_split_is_refused_with_the_sizes_that_work(tiny, shards, stages):
    with pytest.raises(
        StartupError,
        match=r"6 heads, 2 KV heads, an MLP of 136 channels and 2 layers.* can be 1, 2, 6, and the second 1 to 2$",
    ):
        engine_for(tiny, tensor_parallel_size=shards, pipeline_parallel_size=stages)


def test_sizes_that_are_not_torchruns_are_refused(monkeypatch):
    for name, value in {"WORLD_SIZE": 4, "RANK": 3}.items():
        monkeypatch.setenv(name, str(value))
    assert find_split(EngineOptions()) == Split()
    for name, value in {"LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1}.items():
        monkeypatch.setenv(name, str(value))
    assert find_split(EngineOptions(tensor_parallel_size=2, pipeline_parallel_size=2)) == Split(2, 2, 3, 1, 2, True)
    with pytest.raises(StartupError, match="torchrun has started 4 ranks"):
        find_split(EngineOptions(tensor_parallel_size=2))


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gpt2"])
def test_dummy_weights_need_only_a_config_and_pass_for_no_real_model(tmp_path, caplog, family):
    real, folder = save_tiny(tmp_path / "real", family), tmp_path / "bare"
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(json.loads((real / "config.json").read_text()) | {"dtype": "bfloat16"})
    )
    with pytest.raises(StartupError, match="safetensors"):
        engine_for(folder)
    engine, each = engine_for(folder, load_format="dummy"), request([5, 6, 7], 30, logprobs=0)
    [answer] = run(engine, each)
    assert (engine.card.dtype, "the weights are random" in caplog.text) == ("bfloat16", True)
    assert all(math.isfinite(score.logprob) for score in answer.logprobs)
    assert len(Counter(score.logprob for score in answer.logprobs)) == 30
    assert run(engine_for(folder, load_format="dummy"), each) == [answer]
    assert engine_for(real, load_format="dummy").card.fingerprint != engine_for(real).card.fingerprint
