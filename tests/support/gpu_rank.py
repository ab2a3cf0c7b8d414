"""One of two ranks under torchrun, on GPUs or simulated ones: MODEL SHARDS STAGES. Rank 0 checks the answers."""

import os
import sys
import warnings

import pytest
import torch

from tests.support.simulated_gpu import mend_interpreter, simulate_gpu
from tokenloom.config.engine import EngineOptions
from tokenloom.imports import heavy_imports
from tokenloom_worker.parallel.split import find_split
from tokenloom_worker.startup.engine import start_engine
from tokenloom_worker.startup.follower import run_rank

model, shards, stages = sys.argv[1:]
if not torch.cuda.is_available():
    warnings.simplefilter("ignore", RuntimeWarning)
    mend_interpreter(patch := pytest.MonkeyPatch())
    simulate_gpu(patch)
    patch.setattr("tokenloom_worker.ops.cuda.device.failing_ops", lambda *_: [])  # other tests run those
    patch.setattr("tokenloom_worker.ops.cuda.device.ignores_batch", lambda *_: True)
    patch.setattr("tokenloom_worker.ops.cuda.matmuls.Matmuls.check", lambda *_: (set(), True))
sizes = {"tensor_parallel_size": int(shards), "pipeline_parallel_size": int(stages), "max_batch_size": 2}
options = EngineOptions(
    model, device="cuda", dtype="float32", kv_cache_memory=1 << 18, max_model_len=64, max_batch_tokens=8, **sizes
)
if (split := find_split(options)).rank:
    os._exit(run_rank(options, split, 1))
with heavy_imports():  # only this rank needs transformers
    from tests.support.checkpoints import load_oracle
    from tests.support.engines import assert_matches_oracle, random_tokens

    oracle = load_oracle(model)
engine = start_engine(options)
assert (engine.card.reproducible, engine.fallbacks, len(engine.runner.stage.graphs)) == (True, (), 2)
assert_matches_oracle(engine, oracle, [random_tokens(length) for length in (2, 11)], new_tokens=3)
engine.close(None)
os._exit(0)
