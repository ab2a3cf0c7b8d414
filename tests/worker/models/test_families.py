"""Tiny checkpoints of each family against transformers, over chunked prefill and cached decode."""

import sys

import pytest
import torch

from tests.support.checkpoints import edit_json, edit_tensors, load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens
from tests.support.instruction_sets import INSTRUCTION_SETS
from tests.support.servers import run_command
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.rotary import read_rotary

PROMPTS = [random_tokens(length, length) for length in (1, 16, 150)]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def check(folder, oracle=None, **options):
    engine = engine_for(folder, max_batch_tokens=70, **options)
    assert not engine.fallbacks
    assert_matches_oracle(engine, oracle or load_oracle(folder), PROMPTS)


@pytest.mark.parametrize("kernels", ["reference", *INSTRUCTION_SETS])
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gpt2"])
def test_each_family_matches_transformers_on_each_instruction_set(tmp_path, monkeypatch, family, kernels):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)
    check(save_tiny(tmp_path, family))
    assert engine_for(tmp_path).card.kernels == kernels


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
        ("llama", {"shard_size": "100KB"}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", **LLAMA3}}),
        ("llama", {"rope_parameters": YARN}),
        ("llama", {"rope_parameters": YARN | {"factor": None}}),
        ("llama", {"rope_parameters": {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5}}),
        (
            "llama",
            {"rope_parameters": YARN | {"truncate": False, "beta_fast": 8, "mscale": 1.0, "mscale_all_dim": 0.5}},
        ),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_fast"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "activation_function": "relu"}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_config_options_are_followed(tmp_path, family, options):
    check(save_tiny(tmp_path, family, **options))


@pytest.mark.parametrize(
    ("family", "current", "older"),
    [
        ("llama", {"rope_theta": 1e5}, {"rope_theta": 100000, "rope_scaling": None}),
        ("llama", {"rope_type": "linear", "factor": 3.0}, {"rope_scaling": {"type": "linear", "factor": 3}}),
        ("llama", {"rope_theta": 5e2, **YARN}, {"rope_theta": 500, "rope_scaling": YARN}),
        ("gpt_neox", {"rope_theta": 5e2, "partial_rotary_factor": 0.5}, {"rotary_emb_base": 500, "rotary_pct": 0.5}),
    ],
    ids=str,
)
def test_every_spelling_of_the_rotary_settings_gives_the_same_model(tmp_path, family, current, older):
    oracle = load_oracle(save_tiny(tmp_path, family, rope_parameters={"rope_type": "default"} | current))
    check(tmp_path, oracle)
    edit_json(tmp_path / "config.json", drop=["rope_parameters"], **older)
    check(tmp_path, oracle)


def test_a_trained_length_beside_the_rotary_settings_wins_over_theirs(tmp_path):
    edit_json(save_tiny(tmp_path, "llama", rope_parameters=YARN) / "config.json", original_max_position_embeddings=32)
    check(tmp_path)


def test_rotary_frequencies_are_the_same_on_a_cpu_with_other_vectors():
    """Or workers on the two would have different fingerprints, and could not take over from each other."""
    scalings = [{}, YARN, {"rope_type": "llama3", **LLAMA3}]
    configs = [{"rope_theta": theta, "rope_scaling": scaling} for theta in (1e4, 5e5, 1e6) for scaling in scalings]
    sizes = (64, 80, 96, 128)
    code = "from tokenloom_worker.models.rotary import Config, read_rotary\n"
    code += f"print([read_rotary(Config(config), size) for config in {configs} for size in {sizes}])"
    theirs = run_command("-c", code, program=[sys.executable], env={"ATEN_CPU_CAPABILITY": "default"}).stdout
    assert theirs == f"{[read_rotary(Config(config), size) for config in configs for size in sizes]}\n"


def test_the_comparison_notices_a_wrong_rotary_base(tmp_path):
    oracle = load_oracle(save_tiny(tmp_path, "llama"))
    edit_json(tmp_path / "config.json", rope_parameters={"rope_theta": 10100})
    with pytest.raises(AssertionError, match="not close"):
        check(tmp_path, oracle)


@pytest.mark.parametrize("factor", [1, -1], ids=["a copy", "trained apart"])
def test_a_tied_head_may_be_stored_too(tmp_path, factor):
    save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * factor})
    check(tmp_path)
    decoder = engine_for(tmp_path).runner.stage.decoder
    assert (decoder.weights.matrices["head"] is decoder.weights.matrices["embedding"]) == (factor == 1)


def test_a_tied_pair_may_be_stored_under_the_heads_name(tmp_path):
    oracle = load_oracle(save_tiny(tmp_path, "llama", tie_word_embeddings=True))
    edit_tensors(
        tmp_path, lambda tensors: {name.replace("model.embed_tokens", "lm_head"): t for name, t in tensors.items()}
    )
    check(tmp_path, oracle)


def test_names_without_the_prefix_load_and_stored_buffers_are_skipped(tmp_path):
    oracle = load_oracle(save_tiny(tmp_path, "gpt2"))
    buffers = {"h.0.attn.bias": torch.ones(1, 1, 512, 512).bool(), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    edit_tensors(
        tmp_path, lambda tensors: {name.removeprefix("transformer."): t for name, t in tensors.items()} | buffers
    )
    check(tmp_path, oracle)
    assert engine_for(tmp_path).card.dtype == "float32"
