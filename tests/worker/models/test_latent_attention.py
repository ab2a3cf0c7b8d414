"""DeepSeek's layout with every feature. test_architectures.py has its plain answers, on one rank and two."""

import json

import pytest
import torch
from peft import PrefixTuningConfig
from safetensors.torch import save_file

from tests.support.adapters import lora, save_adapter
from tests.support.architectures import FAMILIES, LATENT
from tests.support.checkpoints import edit_json, edit_tensors, load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.plans import assert_as_planned
from tests.support.quantized import gptq_packer, repack
from tests.support.threaded_ranks import two_ranks
from tokenloom.errors import StartupError

PROMPTS = [random_tokens(length, length) for length in (1, 40)]
ALIGNED = LATENT | {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "qk_rope_head_dim": 32}
ALIGNED |= {"q_lora_rank": 64, "intermediate_size": 128}


def test_a_token_caches_only_its_latent_and_its_rotary_key(tmp_path):
    FAMILIES["deepseek_v3"](tmp_path)
    engine = engine_for(tmp_path, kv_cache_memory=1 << 20, swap_space=0)
    caches = engine.runner.stage.caches.values()
    held = sum(each.nbytes for cache in caches for each in cache.by_block)
    blocks, _, block_size, _ = next(iter(caches)).keys.shape
    assert held / (blocks * block_size) == 3 * (76 + 12) * 4
    assert held > 0.95 * (1 << 20)


@needs_kernels
@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "kv_cache_dtype": "int8"}], ids=str)
def test_an_answer_does_not_depend_on_batch_mates_chunks_or_threads(tmp_path, options):
    save_tiny(tmp_path, "deepseek_v3", **ALIGNED)
    requests = [request(random_tokens(length, length), 6, seed=1, logprobs=2) for length in (1, 9, 300, 33)]
    alone = engine_for(tmp_path, dtype="bfloat16", threads=1, **options)
    together = engine_for(tmp_path, dtype="bfloat16", threads=2, max_batch_tokens=41, **options)
    assert not together.fallbacks
    assert run(together, *requests) == [run(alone, each)[0] for each in requests]


def test_quantizing_at_load_stays_near_the_floats(tmp_path):
    """Without experts, of which a small error picks another."""
    oracle = load_oracle(save_tiny(tmp_path, "deepseek_v3", **ALIGNED | {"num_hidden_layers": 1}))
    options = {"quantize": "int8", "quantize_head": "none", "quantize_embeddings": "none"}
    engine = engine_for(tmp_path, **options)
    assert engine.weight_bytes[0] < 0.7 * engine_for(tmp_path).weight_bytes[0]
    assert_as_planned(engine, tmp_path, **options)
    [answer] = run(engine, request(PROMPTS[1], 1, prompt_logprobs=0))
    expected = oracle(torch.tensor([PROMPTS[1]])).logits[0].log_softmax(1)[range(39), PROMPTS[1][1:]]
    got = torch.tensor([score.logprob for score in answer.prompt_logprobs[-39:]])
    assert 0 < (got - expected).abs().mean() < 0.1


def test_a_gptq_checkpoint_answers_as_floats_of_its_values_do(tmp_path):
    save_tiny(tmp_path, "deepseek_v3", **ALIGNED | {"first_k_dense_replace": 3})
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    oracle = repack(tmp_path, gptq_packer(4, 32, "apart"), quantization_config=settings)
    assert_matches_oracle(engine_for(tmp_path, activation_rounding="off"), oracle, PROMPTS)


def test_a_lora_on_every_matrix_of_the_attention_answers_as_in_peft(tmp_path):
    FAMILIES["deepseek_v3"](base := tmp_path / "base")
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    config = lora(target_modules=targets, modules_to_save=["kv_a_layernorm", "q_a_layernorm"])
    oracle = save_adapter(adapter := tmp_path / "adapter", base, config)
    assert_matches_oracle(engine_for(base, merge_adapter=str(adapter)), oracle, PROMPTS)
    with two_ranks(adapter) as halves:
        assert not halves.fallbacks
        assert_matches_oracle(halves, oracle, PROMPTS)


def test_adapters_that_need_expanded_keys_are_refused(tmp_path):
    FAMILIES["deepseek_v3"](base := tmp_path / "base")
    oracle = save_adapter(dora := tmp_path / "dora", base, lora(target_modules=["kv_b_proj"], use_dora=True))
    with pytest.raises(StartupError, match=r"DoRA on layers.0.self_attn.kv_b_proj .* --merge-adapter"):
        engine_for(dora)
    assert_matches_oracle(engine_for(base, merge_adapter=str(dora)), oracle, PROMPTS)
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, base_model_name_or_path=str(base))
    config.save_pretrained(prefix := tmp_path / "prefix")
    save_file({"prompt_embeddings": torch.zeros(2, 3 * 2 * 88)}, prefix / "adapter_model.safetensors")
    with pytest.raises(StartupError, match="latent attention"):
        engine_for(prefix)


def test_the_prediction_layer_is_skipped_but_no_other_spare_layer(tmp_path):
    oracle = FAMILIES["glm4_moe"](tmp_path)
    own = ["enorm", "hnorm", "eh_proj", "shared_head.norm", "shared_head.head", "embed_tokens", "self_attn.o_proj"]
    edit_tensors(tmp_path, lambda old: old | {f"model.layers.3.{name}.weight": torch.ones(4) for name in own})
    assert_matches_oracle(engine_for(tmp_path), oracle, PROMPTS)
    edit_json(tmp_path / "config.json", num_hidden_layers=2)
    with pytest.raises(StartupError, match=r"layers\.2\.input_layernorm\.weight has no place"):
        engine_for(tmp_path)


def test_kimi_k2_5_serves_its_text_model(tmp_path):
    oracle = FAMILIES["kimi_k2"](tmp_path)
    text = json.loads((config := tmp_path / "config.json").read_text())
    config.write_text(json.dumps({"model_type": "kimi_k25", "text_config": text, "tie_word_embeddings": False}))
    tower = {"vision_tower.encoder.blocks.0.wo.weight": torch.ones(4, 4)}
    edit_tensors(tmp_path, lambda old: {f"language_model.{name}": each for name, each in old.items()} | tower)
    assert_matches_oracle(engine_for(tmp_path), oracle, PROMPTS)


@pytest.mark.parametrize(
    "change",
    [{"scoring_func": "softmax"}, {"moe_layer_freq": 2}, {"n_group": 5}, {"topk_group": 5}, {"kv_lora_rank": 1024}],
    ids=str,
)
def test_a_setting_that_cannot_be_followed_is_named(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(LATENT | {"model_type": "deepseek_v3"} | change))
    [(key, value)] = change.items()
    with pytest.raises(StartupError, match=f"{key} in config.json is {value!r}; it must be"):
        engine_for(tmp_path, load_format="dummy")
