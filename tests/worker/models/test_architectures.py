"""Every architecture and layout against its oracle, over chunked prefill and cached decode, alone and on two ranks."""

import json
import math
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support import chatglm1
from tests.support.adapters import lora, save_adapter
from tests.support.architectures import (
    ARCHITECTURES,
    DELTA_NETS,
    FAMILIES,
    GEMMA_3,
    GROUPED,
    MODULES,
    SPARSE_DELTA_NETS,
    STEPPED_YARN,
    TOLERANCES,
    native,
    prompts_for,
    qwen,
)
from tests.support.checkpoints import VOCAB_SIZE, edit_json, load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.plans import assert_as_planned
from tests.support.threaded_ranks import two_ranks
from tokenloom.errors import InvalidArgumentError, StartupError
from tokenloom_worker.models import families
from tokenloom_worker.models.config import Config

PROMPTS = [random_tokens(length, length) for length in (1, 16, 150)]


def check(name, engine, oracle):
    assert not engine.fallbacks
    assert_matches_oracle(engine, oracle, prompts_for(name, PROMPTS), tolerance=TOLERANCES.get(name, 1e-3))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_matches_its_oracle(tmp_path, monkeypatch, name):
    oracle, chunks = ARCHITECTURES[name](tmp_path), {} if name == "chatglm1" else {"max_batch_tokens": 70}
    engine = engine_for(tmp_path, **chunks)
    assert engine.runner.stage.decoder.recordable == (name in FAMILIES)
    check(name, engine, oracle)
    assert_as_planned(engine, tmp_path)
    few = {"max_batch_size": len(PROMPTS)}  # a start runs the largest step, which takes longer with more
    check(name, engine_for(tmp_path, **few), oracle)  # from the weight cache, and not in chunks
    with two_ranks(tmp_path, **chunks) as halves:
        check(name, halves, oracle)
        assert_as_planned(halves, tmp_path, tensor_parallel_size=2)
        assert max(halves.weight_bytes) < engine.weight_bytes[0] * 0.8
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", "reference")
    check(name, engine_for(tmp_path, **chunks | few), oracle)

    (tmp_path / "model.safetensors").unlink()
    dummy = engine_for(tmp_path, load_format="dummy", **chunks | few)
    [answer] = run(dummy, request(prompts_for(name, PROMPTS)[1], logprobs=0))
    assert [math.isfinite(score.logprob) for score in answer.logprobs] == [True] * 8


def test_every_registered_family_has_a_checkpoint_here(tmp_path):
    seen = {"codegen"}  # which is what MOSS is saved from
    seen |= {"llava", "idefics3", "smolvlm"}  # which have their checkpoints in test_images.py
    seen |= {"gemma3", "mistral3", "qwen3_5", "qwen3_5_moe"}  # in the next test
    seen |= {"qwen3_vl", "qwen3_vl_moe"}  # in test_qwen_and_gemma.py
    seen |= {"kimi_k25"}  # in test_latent_attention.py
    seen |= {"gemma4", "gemma4_unified"}  # in test_gemma4.py
    seen |= {"bert", "roberta", "xlm-roberta", "mpnet", "modernbert"}  # in test_pooling.py
    seen |= {"camembert"}  # which is RoBERTa under another name
    for index, save in enumerate(FAMILIES.values()):
        save(tmp_path / str(index))
        seen.add(json.loads((tmp_path / str(index) / "config.json").read_text())["model_type"])
    assert seen == set(families.FAMILIES)


@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [
        ("gemma3", GEMMA_3, {"image_size": 32, "patch_size": 8}),
        ("mistral3", GROUPED | {"model_type": "mistral", "head_dim": 24, "sliding_window": None}, {"head_dim": 8}),
        ("mistral3", GROUPED | {"model_type": "ministral3", "rope_parameters": STEPPED_YARN}, {"head_dim": 8}),
        ("qwen3_5", DELTA_NETS, {"depth": 1, "num_heads": 2, "out_hidden_size": 96}),
        ("qwen3_5_moe", SPARSE_DELTA_NETS, {"depth": 1, "num_heads": 2, "out_hidden_size": 96}),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint_matches_its_oracle(tmp_path, family, text, vision):
    vision = vision | {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sections = {"text_config": text | {"vocab_size": VOCAB_SIZE}, "vision_config": vision, "image_token_index": 0}
    save_tiny(tmp_path, family, auto=transformers.AutoModelForImageTextToText, **sections)
    engine = engine_for(tmp_path)
    assert engine.runner.stage.decoder.recordable
    check(family, engine, transformers.AutoModelForImageTextToText.from_pretrained(tmp_path).eval())


@pytest.mark.parametrize("name", ["gemma3", "olmo3", "glm4", "granite"])
def test_an_adapter_with_its_own_norms_and_embedding_lora_matches_peft(tmp_path, name):
    FAMILIES[name](base := tmp_path / "base")
    norms = ["q_norm", "k_norm", "post_attention_layernorm", "post_feedforward_layernorm", "model.norm"]
    config = lora(target_modules=["q_proj", "down_proj", "embed_tokens"], modules_to_save=norms)
    oracle = save_adapter(tmp_path / "adapter", base, config)
    with two_ranks(tmp_path / "adapter") as halves:
        check(name, halves, oracle)


def with_rotary(style):
    return lambda spec, names: (replace(spec, rotary=replace(spec.rotary, stored=style)), names)


def with_layout(layout):
    return lambda spec, names: (spec, replace(names, layer=replace(names.layer, qkv_layout=layout)))


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("llama", with_rotary("interleaved")),
        ("chatglm2", with_rotary("halves")),
        ("chatglm1", with_rotary("halves")),
        ("moss", with_layout("stacked")),
        ("falcon 40b", with_layout("stacked")),
        ("internlm2", with_layout("stacked")),
        ("qwen", with_layout("grouped")),
        ("falcon rw", lambda spec, names: (replace(spec, attention=replace(spec.attention, alibi=1.0)), names)),
        ("mistral", lambda spec, names: (replace(spec, attention=replace(spec.attention, windows=(21, 21))), names)),
    ],
)
def test_a_wrong_rotary_style_qkv_order_slope_or_window_fails(tmp_path, monkeypatch, name, mistake):
    oracle = FAMILIES[name](tmp_path)
    monkeypatch.setattr("tokenloom_worker.loading.model.describe", lambda *given: mistake(*families.describe(*given)))
    with pytest.raises(AssertionError, match="not close"):
        check(name, engine_for(tmp_path), oracle)


def test_gemma_3_as_published_has_the_context_of_its_model_card():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
    spec, _ = families.describe(Config({"model_type": "gemma3", "text_config": text}))
    assert spec.max_positions == 128 * 1024


def test_the_family_comes_from_the_config_and_not_from_the_path(tmp_path):
    oracle = FAMILIES["gpt_neox"](tmp_path / "llama-opt-test")
    check("gpt_neox", engine_for(tmp_path / "llama-opt-test"), oracle)


@pytest.mark.parametrize(
    ("hidden", "vocabulary", "alibi", "unit_rows"),
    [(4096, 64000, None, False), (5120, 64000, 1, False), (4096, 125696, None, True), (5120, 125696, 1, True)],
)
def test_baichuans_published_sizes_tell_its_four_models_apart(hidden, vocabulary, alibi, unit_rows):
    sizes = {"hidden_size": hidden, "vocab_size": vocabulary, "num_attention_heads": hidden // 128}
    spec, names = families.describe(
        Config(sizes | {"model_type": "baichuan", "num_hidden_layers": 1, "intermediate_size": 8})
    )
    assert (spec.attention.alibi, spec.rotary is None, names.head.unit_rows) == (alibi, bool(alibi), unit_rows)


def frozen_at(oracle, length):
    """With the frequencies that transformers itself picks for a sequence of this length."""
    oracle(torch.zeros(1, length, dtype=torch.long))
    oracle.model.rotary_emb.rope_type = "default"
    return oracle


LONG = {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}


@pytest.mark.parametrize(
    ("rope", "positions"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, 64),
        ({"rope_type": "longrope", "original_max_position_embeddings": 64, **LONG}, 256),
    ],
    ids=["dynamic", "longrope"],
)
def test_rotation_that_depends_on_length_follows_each_prompts_own(tmp_path, rope, positions):
    save_tiny(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=positions)
    engine, tokens = engine_for(tmp_path, max_batch_tokens=50), random_tokens(200)
    assert engine.card.max_model_len == 256
    prompts = [tokens[:length] for length in (10, 60, 64, 65, 200)]  # the second grows past 64; all share a prefix
    run(engine, *map(request, prompts))
    for prompt in prompts:
        assert_matches_oracle(engine, frozen_at(load_oracle(tmp_path), len(prompt)), [prompt])
    greedy = [request(prompt, 12, temperature=0) for prompt in prompts]
    assert run(engine, *greedy) == [run(engine_for(tmp_path), each)[0] for each in greedy]


@pytest.mark.parametrize(("length", "ratio"), [(30, 1), (33, 3), (65, 7)])
def test_qwen_past_its_trained_length_raises_its_base_and_its_queries(tmp_path, monkeypatch, length, ratio):
    from transformers.models.qwen2 import modeling_qwen2

    oracle, rotate = qwen(seq_length=32)(tmp_path), modeling_qwen2.apply_rotary_pos_emb
    oracle.model.rotary_emb.inv_freq = (10000 * ratio ** (16 / 14)) ** -(torch.arange(8) / 8)

    def with_gain(*arguments):
        queries, keys = rotate(*arguments)
        gains = [max(math.log(position, 32), 1) for position in range(1, queries.shape[2] + 1)]
        return queries * torch.tensor(gains)[:, None], keys

    monkeypatch.setattr(modeling_qwen2, "apply_rotary_pos_emb", with_gain)
    assert_matches_oracle(engine_for(tmp_path), oracle, [random_tokens(length)])


@needs_kernels
def test_an_open_prompt_is_never_chunked_nor_shared_with_another(tmp_path):
    FAMILIES["chatglm1"](tmp_path)
    ending, tokens = [chatglm1.GMASK, chatglm1.SOP], [token % 290 for token in random_tokens(200)]
    requests = [request(tokens[:length] + ending, 40, logprobs=1, n=2) for length in (200, 150, 150, 40, 190)]
    crowded = engine_for(tmp_path, max_batch_size=6, max_batch_tokens=262, kv_cache_memory=30 * 24576)
    assert run(crowded, *requests) == [answer for each in requests for answer in run(engine_for(tmp_path), each)]
    assert crowded.scheduler.totals.preemptions > 0
    with pytest.raises(InvalidArgumentError, match=f"need token {chatglm1.GMASK}, and later {chatglm1.SOP}"):
        crowded.add(-1, request([5, 6]))
    with pytest.raises(StartupError, match=r"computes a prompt in one step, so it must be at least .* 320"):
        engine_for(tmp_path, max_batch_tokens=319)


def test_a_modules_fingerprint_follows_its_whole_config(tmp_path):
    MODULES["phi"](tmp_path)
    before = engine_for(tmp_path).card.fingerprint
    edit_json(tmp_path / "config.json", layer_norm_eps=0.1)
    assert engine_for(tmp_path).card.fingerprint != before


def test_a_module_can_be_served_without_the_adapter_that_lies_beside_its_shards(tmp_path):
    oracle = native("gemma", **GROUPED, head_dim=24, shard_size="100KB")(tmp_path)
    save_adapter(tmp_path / "tuned", tmp_path, lora())
    for file in (tmp_path / "tuned").iterdir():
        file.rename(tmp_path / file.name)
    check("gemma", engine_for(tmp_path, bundled_adapter="ignore"), oracle)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_says_that_its_answers_can_depend_on_the_load(tmp_path, name):
    MODULES[name](tmp_path)
    engine = engine_for(tmp_path, dtype="bfloat16")
    assert (engine.card.reproducible, engine.card.dtype) == (False, "bfloat16")
    assert len(run(engine, request(PROMPTS[2]))[0].tokens) == 8
