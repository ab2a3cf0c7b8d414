"""No key of config.json and no tensor that would change the answers is ignored."""

import json

import pytest
import torch
import transformers

from tests.support.architectures import GROUPED
from tests.support.checkpoints import edit_json, edit_tensors, load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens
from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.models import families
from tokenloom_worker.models.config import Config
from tokenloom_worker.parallel.split import Split

PROMPTS = [random_tokens(40)]
SIZES = GROUPED | {"vocab_size": 300, "max_position_embeddings": 512}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
ATTN_FACTOR = 0.8782488562869419  # DeepSeek-R1-0528-Qwen3-8B's, which undoes YaRN's gain at a factor of 4
NATIVE_AND_MODULE = pytest.mark.parametrize("family", ["qwen3", "olmo2"])


def discover(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return find_model(EngineOptions(str(folder), **options), Split())


@NATIVE_AND_MODULE
def test_yarns_attn_factor_multiplies_its_amplitude(tmp_path, family):
    save_tiny(tmp_path, family, **SIZES, head_dim=16, rope_parameters=YARN | {"attention_factor": 1.0})
    oracle, fingerprints = load_oracle(tmp_path), []
    for more in ({}, {"attn_factor": ATTN_FACTOR}):
        edit_json(tmp_path / "config.json", rope_scaling=YARN | more)
        fingerprints.append((engine := engine_for(tmp_path)).card.fingerprint)
    assert_matches_oracle(engine, oracle, PROMPTS, 3)
    assert fingerprints[0] != fingerprints[1]


@NATIVE_AND_MODULE
def test_dual_chunk_attention_ends_the_context_where_it_would_differ_from_plain(tmp_path, family):
    chunks = {"chunk_size": 256, "local_size": 32, "original_max_position_embeddings": 200}
    config = SIZES | {"model_type": family, "dual_chunk_attention_config": chunks}
    assert discover(tmp_path, config).context == 200
    with pytest.raises(StartupError, match="--max-model-len is 201, but the model has only 200"):
        discover(tmp_path, config, max_model_len=201)


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"scale_emb": 12, "scale_depth": 1.4}, "scale_emb to 12, scale_depth to 1.4"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("llama", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("llama", {"rope_scaling": {"factor": 2}}, "factor to 2"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 1, "alpha": 1000}}, "alpha to 1000"),
        ("mistral", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta to 0.1"),
        ("qwen2", {"rope_scaling": YARN | {"extrapolation_factor": 0}}, "extrapolation_factor to 0"),
        ("qwen2", {"final_logit_softcapping": 30.0}, "final_logit_softcapping to 30.0"),
        ("chatglm", {"num_layers": 2, "ffn_hidden_size": 8, "rope_scaling": YARN}, "rope_scaling"),
        ("falcon", {"alibi": True, "rope_scaling": YARN}, "rope_scaling"),
        ("bloom", {"parallel_attn": True}, "parallel_attn to True"),
        ("olmo2", {"logit_scale": 0.5}, "logit_scale to 0.5"),
        ("olmo2", {"rope_scaling": YARN | {"a_key_of_tomorrow": 2}}, "a_key_of_tomorrow to 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_would_change_the_arithmetic_and_is_not_followed_is_refused(tmp_path, family, change, named):
    with pytest.raises(StartupError, match=f"config.json sets {named}.* does not implement for this model"):
        discover(tmp_path, SIZES | {"model_type": family} | change)


def test_the_language_model_of_a_vision_checkpoint_is_held_to_the_same():
    with pytest.raises(StartupError, match=r"text_config of config\.json sets logit_scale to 2"):
        families.describe(Config({"model_type": "llava", "text_config": {"logit_scale": 2}}))


def test_one_of_yarns_two_mscales_alone_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"mscale_all_dim in config\.json is missing"):
        discover(tmp_path, SIZES | {"model_type": "llama", "rope_scaling": YARN | {"mscale": 0.7}})


def test_keys_that_change_nothing_are_accepted(tmp_path):
    plain = SIZES | {"model_type": "llama", "rope_scaling": YARN}
    more = {"rope_interleaved": False, "logit_scale": 1.0, "clip_qkv": None, "unsloth_version": "2025.1"}
    more |= {"layer_types": ["full_attention"] * 2, "rope_scaling": YARN | {"finetuned": True, "mscale": 1}}
    assert discover(tmp_path, plain | more).spec == discover(tmp_path, plain).spec


@pytest.mark.parametrize(
    ("family", "restated"),
    [
        ("falcon", {"new_decoder_architecture": True, "parallel_attn": True}),
        ("bloom", {"alibi": True}),
        ("qwen3", {"use_qk_norm": True}),
        ("stablelm", {"rope_pct": 0.25, "rotary_pct": 0.25, "partial_rotary_factor": 0.25}),
        ("gpt_neox", {"partial_rotary_factor": 0.5, "rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("hunyuan_v1_dense", {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000.0, "beta_fast": 32}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_says_what_the_model_does_anyway_is_accepted(tmp_path, family, restated):
    assert discover(tmp_path, SIZES | {"model_type": family} | restated).spec.layers == 2


@pytest.mark.parametrize("family", sorted(families.FAMILIES.keys() & transformers.CONFIG_MAPPING.keys()))
def test_each_familys_config_as_transformers_writes_it_is_accepted(family):
    published = {"glm4_moe": {"head_dim": 128}}  # its defaults would rotate 21 channels of 42
    written = transformers.AutoConfig.for_model(family, **published.get(family, {}))
    spec, _ = families.describe(Config(json.loads(written.to_json_string())))
    assert spec.layers == written.get_text_config().num_hidden_layers


def test_a_baichuan_of_unpublished_size_must_say_what_it_is_and_a_grown_vocabulary_keeps_its_generation():
    config = SIZES | {"model_type": "baichuan"}
    with pytest.raises(StartupError, match=r"alibi in config\.json is missing"):
        families.describe(Config(config))
    assert families.describe(Config(config | {"alibi": False, "vocab_size": 125700}))[1].head.unit_rows


@NATIVE_AND_MODULE
def test_leftover_tensors_are_refused_unless_they_are_known_to_change_nothing(tmp_path, family):
    oracle = load_oracle(save_tiny(tmp_path, family, **SIZES, head_dim=16, tie_word_embeddings=True))
    harmless = ["v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0._extra_state"]
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(8) for name in harmless})
    assert_matches_oracle(engine_for(tmp_path), oracle, PROMPTS, 3)
    strays = ["score.weight", "model.embed_scale", "model.layers.0.self_attn.sinks"]
    strays += [f"model.layers.1.mlp.{name}" for name in ("up_proj.weight_scale", "up_proj.input_scale", "act.scales")]
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(8) for name in strays})
    with pytest.raises(StartupError) as refusal:
        engine_for(tmp_path)
    problems = str(refusal.value).partition(": ")[2].split("; ")
    assert sorted(problems) == sorted(f"{name} has no place" for name in strays)
