"""Checkpoints that each format's own library writes give the logprobs of the weights that it restores from them.

The libraries get an environment of their own. It and the checkpoints are kept in ~/.cache/tokenloom/peers.
"""

import json
from pathlib import Path

import pytest
import torch

from benchmarks.harness.environments import borrowing_environment
from benchmarks.harness.files import CACHE, made, model_folder
from benchmarks.harness.files import run as run_program
from tests.support import quantizers
from tests.support.checkpoints import edit_json, edit_tensors, save_tiny
from tests.support.engines import engine_for, request, run
from tests.support.quantized import EVEN_SIZES, FLOATS
from tests.support.threaded_ranks import two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIBRARIES = ["llmcompressor==0.15.0", "auto-round==0.16.1", "nvidia-modelopt==0.49.0"]
# It asks for a later torch than it needs here, so it is installed without its requirements, and these stand for them.
GPTQMODEL = "gptqmodel==7.7.0"
FOR_GPTQMODEL = ["threadpoolctl", "device-smi", "pypcre", "tokenicer", "logbar", "torchao", "defuser"]
MODEST = {"max_batch_tokens": 64, "max_batch_size": 2, "max_model_len": 128, "weight_cache": False, "speculate": "off"}
OTHER_LAYERS = [
    ("qwen3_moe", "gptqmodel rtn"),
    ("qwen3_moe", "modelopt nvfp4"),
    ("mixtral", "llm-compressor w8a8"),
    ("granitemoehybrid", "llm-compressor fp8"),
    ("qwen3_next", "llm-compressor w4a16"),
    ("qwen3_next", "auto-round asymmetric"),
    *((family, "llm-compressor nvfp4") for family in ("deepseek_v3", "gemma4_text", "gpt_oss")),
]


def quantized(name, recipe, source):
    def make(folder):
        programs = borrowing_environment(CACHE / "quantizers", LIBRARIES + FOR_GPTQMODEL)
        install = (programs / "pip", "install", "--no-deps", "--no-compile", GPTQMODEL, "--target")
        gptqmodel = made(CACHE / "quantizers" / GPTQMODEL, lambda target: run_program(*install, target))
        variables = {"PYTHONPATH": str(gptqmodel), "GPTQMODEL_CPU_WORKERS": "2", "TORCHDYNAMO_DISABLE": "1"}
        script = Path(quantizers.__file__).resolve()
        run_program(programs / "python", "-P", script, recipe, source(), folder, **variables)

    return made(CACHE / "quantized" / f"{name} {recipe}", make)


def save_source(folder, family):
    tokens = {"bos_token": "<s>", "pad_token": "</s>", "tokenizer_class": "TokenizersBackend"}
    edit_json(save_tiny(folder, family, **EVEN_SIZES[family]) / "tokenizer_config.json", **tokens)
    edit_tensors(folder, lambda tensors: {name: each.bfloat16() for name, each in tensors.items()})
    edit_json(folder / "config.json", dtype="bfloat16")
    return folder


def errors(engine, folder):
    expected = json.loads((folder / "expected.json").read_text())
    [answer] = run(engine, request(expected["tokens"], 1, prompt_logprobs=0))
    ours = torch.tensor([score.logprob for score in answer.prompt_logprobs[1:]])
    return (ours - torch.tensor(expected["logprobs"])).abs()


@pytest.mark.parametrize("recipe", quantizers.RECIPES)
def test_smollm2_has_the_librarys_weights_and_stays_near_them_with_the_default_options(recipe):
    folder = quantized("smollm2", recipe, lambda: model_folder(SMOLLM2))
    assert errors(engine_for(folder, **MODEST | FLOATS), folder).max() < 2e-3
    assert errors(engine_for(folder, threads=1, **MODEST), folder).mean() < 0.15


@pytest.mark.parametrize(("family", "recipe"), OTHER_LAYERS)
def test_experts_latent_attention_and_recurrent_layers_have_the_librarys_weights(tmp_path, caplog, family, recipe):
    folder = quantized(family, recipe, lambda: save_source(tmp_path, family))
    with two_ranks(folder, **MODEST | FLOATS) as engine:
        assert errors(engine, folder).max() < 2e-3
    assert "runs all its experts" not in caplog.text
