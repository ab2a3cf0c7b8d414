"""Recurrent layers with every feature. test_architectures.py has their plain answers, on one rank and two."""

import pytest
import torch

from tests.support.adapters import lora, prefix_tuning, save_adapter
from tests.support.architectures import CONVOLUTIONS, DELTA_NETS, FAMILIES, MAMBA
from tests.support.checkpoints import save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.threaded_ranks import two_ranks
from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom_worker.calibration.options import QuantizeOptions
from tokenloom_worker.calibration.quantize import quantize
from tokenloom_worker.models import families
from tokenloom_worker.models.config import Config

DENSE = ["qwen3_5", "granitemoehybrid without experts", "lfm2"]
PROMPTS = [random_tokens(length, length) for length in (1, 40)]


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3_5", ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj", "q_proj", "v_proj"]),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "q_proj"]),
        ("granitemoehybrid", ["in_proj", "shared_mlp.input_linear"]),
        ("lfm2", ["in_proj", "out_proj"]),
    ],
)
def test_a_lora_on_two_ranks_answers_as_in_peft(tmp_path, name, targets):
    FAMILIES[name](base := tmp_path / "base")
    oracle = save_adapter(tmp_path / "adapter", base, lora(targets))
    with two_ranks(tmp_path / "adapter") as halves:
        assert_matches_oracle(halves, oracle, PROMPTS, new_tokens=3)


def test_a_learned_prefix_is_refused(tmp_path):
    FAMILIES["lfm2"](base := tmp_path / "base")
    save_adapter(tmp_path / "adapter", base, prefix_tuning(3))
    with pytest.raises(StartupError, match="a learned prefix needs keys and values in every layer"):
        engine_for(tmp_path / "adapter")


@pytest.mark.parametrize("name", DENSE)
def test_int8_rounds_every_matrix_but_those_that_control_a_delta_net(tmp_path, name):
    oracle = FAMILIES[name](tmp_path)
    for path, module in oracle.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear) and not path.endswith(("in_proj_a", "in_proj_b")):
            largest = module.weight.data.abs().amax(1, keepdim=True)
            module.weight.data = (module.weight.data * (127 / largest)).round() * (largest / 127)
    tables = {"quantize_head": "none", "quantize_embeddings": "none"}
    engine = engine_for(tmp_path, quantize="int8", activation_rounding="off", **tables)
    assert_matches_oracle(engine, oracle, PROMPTS, new_tokens=3)


@needs_kernels
@pytest.mark.parametrize("name", DENSE)
def test_at_4_bits_an_answer_is_the_same_alone_and_in_chunks_among_others(tmp_path, name):
    FAMILIES[name](tmp_path)
    requests = [request(random_tokens(length, length), 6, seed=1, logprobs=2) for length in (1, 9, 70)]
    alone = engine_for(tmp_path, dtype="bfloat16", quantize="int4", threads=1)
    together = engine_for(tmp_path, dtype="bfloat16", quantize="int4", threads=2, max_batch_tokens=41)
    assert run(together, *requests) == [run(alone, each)[0] for each in requests]


@pytest.mark.parametrize(
    ("family", "key", "value", "expected"),
    [
        ("qwen3_5_text", "linear_num_value_heads", 5, "a multiple of linear_num_key_heads, 2"),
        ("qwen3_5_text", "linear_key_head_dim", 1024, "at most 512"),
        ("qwen3_5_text", "layer_types", ["linear_attention", "mamba", "full_attention"], "one of .* for each layer"),
        ("granitemoehybrid", "mamba_n_heads", 5, "a multiple of mamba_n_groups that divides 192"),
        ("granitemoehybrid", "mamba_d_head", 64, "auto or 48"),
        ("granitemoehybrid", "time_step_limit", [2, 1], "a least and a greatest step"),
        ("lfm2", "conv_L_cache", 1, "from 2 to 16"),
    ],
)
def test_a_size_that_cannot_be_served_is_named(family, key, value, expected):
    sizes = {"qwen3_5_text": DELTA_NETS, "granitemoehybrid": MAMBA, "lfm2": CONVOLUTIONS}[family]
    with pytest.raises(StartupError, match=rf"{key} in config.json is .*; it must be {expected}"):
        families.describe(Config(sizes | {"model_type": family, "vocab_size": 300, key: value}))


@pytest.mark.parametrize(("period", "reason"), [(2, "has layers that are recurrent"), (1, "gated attention")])
def test_calibration_refuses_qwen3_5_with_or_without_delta_nets(tmp_path, period, reason):
    model = save_tiny(tmp_path / "model", "qwen3_5_text", **DELTA_NETS | {"full_attention_interval": period})
    (text := tmp_path / "text.txt").write_text("some words")
    with pytest.raises(StartupError, match=reason):
        quantize(QuantizeOptions(model=str(model), out=str(tmp_path / "out"), text=str(text)), EngineOptions())
