"""Each kind of adapter, each option and each layout gives peft's logprobs."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import chatglm1
from tests.support.adapters import With, lora, prefix_tuning, prompt_tuning, save_adapter, save_by_names, using
from tests.support.architectures import FAMILIES, GROUPED, TOLERANCES, prompts_for
from tests.support.checkpoints import load_oracle, oracle_logprobs, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.threaded_ranks import two_ranks
from tokenloom.errors import StartupError
from tokenloom_worker.adapters import reading

PROMPTS = [random_tokens(length, length) for length in (1, 45)]
TABLES, NORMS = ["embed_tokens", "lm_head"], ["input_layernorm", "norm"]
LLAMA = {
    "attention": {"config": lora()},
    "q and v, as a pickle": {"config": lora(["q_proj", "v_proj"], r=3), "safe_serialization": False},
    "all-linear": {"config": lora("all-linear", r=40)},
    "a regex": {"config": lora(r".*\.1\.(self_attn\.k|mlp\.up)_proj")},
    "one layer": {"config": lora(layers_to_transform=[0])},
    "rslora": {"config": lora(r=16, lora_alpha=32, use_rslora=True)},
    "patterns": {"config": lora(rank_pattern={"q_proj": 4, r"1\.self_attn\.k_proj": 17}, alpha_pattern={"v_proj": 64})},
    "dora": {"config": lora("all-linear", use_dora=True)},
    "tables": {"config": lora(TABLES)},
    "dora on tables": {"config": lora(TABLES, use_dora=True)},
    "lora_bias": {"config": lora(lora_bias=True)},
    "saved head": {"config": lora(modules_to_save=["lm_head"])},
    "saved embedding": {"config": lora(modules_to_save=["embed_tokens"])},
    "saved norms and matrices": {"config": lora(["q_proj"], modules_to_save=[*NORMS, "v_proj", "down_proj"])},
    "more tokens": {"config": lora(), "tokens": 310},
    "more tokens, saved": {"config": lora(modules_to_save=TABLES), "tokens": 333},
    "more tokens, with a lora": {"config": lora(TABLES), "tokens": 310},
    "fewer tokens": {"config": lora(modules_to_save=TABLES), "tokens": 299},
    "prompt": {"config": prompt_tuning(20)},
    "p-tuning": {
        "config": peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=5, encoder_hidden_size=8)
    },
    "prefix": {"config": prefix_tuning(35)},
    "projected prefix": {"config": prefix_tuning(16, prefix_projection=True, encoder_hidden_size=8)},
}
TIED = {name: LLAMA[name] for name in LLAMA if any(word in name for word in ("tables", "saved", "tokens"))} | {
    "saved and kept tied": {"config": lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)},
    "a lora that is kept tied": {"config": lora(["embed_tokens"], ensure_weight_tying=True)},
    "a lora on the embedding": {"config": lora(["embed_tokens"])},
}
GPT2 = {
    "c_attn": {"config": lora(["c_attn"], fan_in_fan_out=True)},
    "dora": {"config": lora("all-linear", use_dora=True, bias="lora_only")},
    "every bias": {"config": lora(["c_attn"], bias="all", lora_bias=True)},
    "tables": {"config": lora(["wte", "wpe", "lm_head"])},
    "saved": {"config": lora(["c_attn"], modules_to_save=["ln_1", "ln_f", "wpe", "c_fc"])},
    "prompt": LLAMA["prompt"],
    "prefix": LLAMA["prefix"],
}
SETS = {
    "llama": ("llama", {}, LLAMA),
    "tied": ("llama", {"tie_word_embeddings": True}, TIED),
    "gpt2": ("gpt2", {}, GPT2),
}
CASES = [(base, name) for base, (_, _, cases) in SETS.items() for name in cases]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Each with a folder for adapters, and an engine that started when that was empty."""
    found = {}
    for base, (family, options, _) in SETS.items():
        folder, adapters = save_tiny(tmp_path_factory.mktemp(base), family, **options), tmp_path_factory.mktemp("all")
        found[base] = folder, adapters, engine_for(folder, adapter_dir=str(adapters), max_batch_tokens=32)
    return found


@pytest.fixture(scope="module")
def oracles(bases):
    return {
        (base, name): save_adapter(bases[base][1] / name, bases[base][0], **SETS[base][2][name]) for base, name in CASES
    }


def prompts(case):
    """With the last token, which may be an added one."""
    last = case.get("tokens", 300) - 1
    return [[min(token, last) for token in prompt] + [last] for prompt in PROMPTS]


@pytest.mark.parametrize(("base", "name"), CASES)
def test_an_adapter_gives_pefts_logprobs(bases, oracles, base, name):
    (folder, _, engine), oracle, case = bases[base], oracles[base, name], SETS[base][2][name]
    assert_matches_oracle(With(engine, name), oracle, prompts(case))
    assert engine.adapters.describe(name).model.vocab_size == case.get("tokens", 300)
    tuned, plain = (oracle_logprobs(each, PROMPTS[1][:9])[:, :299] for each in (oracle, load_oracle(folder)))
    assert (tuned - plain).abs().max() > 0.1


@pytest.mark.parametrize("base", SETS)
def test_two_ranks_and_the_reference_ops_do_too(bases, oracles, base, monkeypatch):
    folder, adapters, _ = bases[base]
    with two_ranks(folder, adapter_dir=str(adapters)) as halves:
        for name, case in SETS[base][2].items():
            assert_matches_oracle(With(halves, name), oracles[base, name], prompts(case)[1:], 3)
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", "reference")
    engine = engine_for(folder, adapter_dir=str(adapters))
    for name, case in SETS[base][2].items():
        assert_matches_oracle(With(engine, name), oracles[base, name], prompts(case)[1:], 3)


@pytest.mark.parametrize(("base", "name"), [case for case in CASES if "pr" not in case[1] and "p-" not in case[1]])
def test_a_merged_adapter_gives_pefts_logprobs(bases, oracles, base, name):
    (folder, adapters, _), case = bases[base], SETS[base][2][name]
    if name == "lora_bias":
        with pytest.raises(StartupError, match=r"cannot give layers\S+ a bias \(lora_bias\); --adapter can"):
            engine_for(folder, merge_adapter=str(adapters / name))
        return
    engine = engine_for(folder, merge_adapter=str(adapters / name), threads=1)
    assert_matches_oracle(engine, oracles[base, name], prompts(case)[1:], 3)
    assert (engine.card.vocab_size, engine.adapters) == (case.get("tokens", 300), None)
    assert engine.card.fingerprint != bases[base][2].card.fingerprint


@needs_kernels
@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantize": "int4", "kv_cache_dtype": "int8"}])
def test_a_mixed_batch_gives_each_request_the_bits_that_it_gets_alone(bases, oracles, options):
    folder, adapters, _ = bases["llama"]
    alone = engine_for(folder, adapter_dir=str(adapters), threads=1, **options)
    settings = {"temperature": 0.9, "logprobs": 2, "prompt_logprobs": 1, "repetition_penalty": 1.2}
    names = [None, *LLAMA, None, *LLAMA]
    requests = [
        using(alone, name, request([2, 3, 4, 5] * (1 + index % 13), 12, seed=index, **settings))
        for index, name in enumerate(names)
    ]
    expected = [run(alone, each)[0] for each in requests]
    tight = {"max_loaded_adapters": 7, "max_batch_tokens": 50, "kv_cache_memory": 96 << 10, "max_model_len": 112}
    crowded = engine_for(folder, adapter_dir=str(adapters), threads=2, **options | tight)
    assert run(crowded, *requests) == expected
    assert not any(answer.error for answer in expected)
    assert crowded.adapters.use.evictions
    assert crowded.scheduler.totals.preemptions or options

    plain = engine_for(folder, **options)
    assert run(plain, requests[0]) == expected[:1]
    assert plain.card.fingerprint == alone.card.fingerprint


NATIVE = ["gpt_neox", "qwen3", "opt", "opt 350m", "stablelm 2", "bloom with normed residuals", "falcon 7b"]
NATIVE += ["falcon 40b", "starcoder", "gpt_bigcode with every head", "moss", "mistral"]
WITHOUT_A_CLASS = ["chatglm1", "chatglm2", "chatglm2 with every head", "baichuan2 13b", "internlm2", "qwen"]


@pytest.mark.parametrize("family", NATIVE)
def test_a_familys_own_layout_gives_pefts_logprobs(tmp_path, family):
    model, adapters = FAMILIES[family](tmp_path / "base"), tmp_path / "adapters"
    model.save_pretrained(tmp_path / "as transformers has it")
    norms = [name for name, module in model.named_modules() if "Norm" in type(module).__name__ and "." in name]
    norms = [name for name in norms if not list(model.get_submodule(name).children())]
    configs = {
        "dora": lora("all-linear", use_dora=True, bias="all"),
        "head and norms": lora(["lm_head"], modules_to_save=norms),
        "prompt": prompt_tuning(7, token_dim=model.get_input_embeddings().embedding_dim),
        "prefix": prefix_tuning(20),
    }
    if family in ("falcon 7b", "falcon 40b", "starcoder"):  # peft cannot make a prefix for their grouped heads
        del configs["prefix"]
    oracles = {
        name: save_adapter(adapters / name, tmp_path / "as transformers has it", config, spread=0.03)
        for name, config in configs.items()
    }
    engine = engine_for(tmp_path / "base", adapter_dir=str(adapters), threads=1)
    with two_ranks(tmp_path / "base", adapter_dir=str(adapters)) as halves:
        for name, oracle in oracles.items():
            for each in (engine, halves):
                assert_matches_oracle(With(each, name), oracle, PROMPTS[1:], 3, TOLERANCES.get(family, 1e-3))


def scores(engine, prompt):
    [answer] = run(engine, request(prompt, 4, temperature=0, prompt_logprobs=0, logprobs=0))
    return torch.tensor([score.logprob for score in answer.prompt_logprobs[1:] + answer.logprobs])


@pytest.mark.parametrize("family", WITHOUT_A_CLASS)
def test_a_fused_layout_gives_the_logprobs_of_pefts_merged_weights(tmp_path, family):
    base, prompt = tmp_path / "base", prompts_for(family, PROMPTS)[1]
    FAMILIES[family](base)
    save_by_names(tmp_path / "adapter", tmp_path / "merged", base, lora(use_dora=True))
    expected, named = scores(engine_for(tmp_path / "merged", threads=1), prompt), (f"a={tmp_path / 'adapter'}",)
    engine = engine_for(base, adapter=named, threads=1)
    assert (scores(engine, prompt)[:44] - expected[:44]).abs().max() > 0.1
    with two_ranks(base, adapter=named) as halves:
        for each in (With(engine, "a"), With(halves, "a"), engine_for(base, merge_adapter=str(tmp_path / "adapter"))):
            torch.testing.assert_close(scores(each, prompt), expected, rtol=0, atol=1e-3)


def test_a_prefix_is_not_scaled_with_the_rotation(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
    base = save_tiny(tmp_path / "base", "llama", **GROUPED, rope_parameters=rope)
    oracle = save_adapter(tmp_path / "a", base, prefix_tuning(9))
    assert_matches_oracle(engine_for(tmp_path / "a"), oracle, PROMPTS)


def save_p_tuning(folder, base, tokens, width, projected):
    """As ChatGLM's trainer does. Returns the keys and values."""
    torch.manual_seed(0)
    encoder = torch.nn.Module()
    encoder.embedding, encoder.trans = torch.nn.Embedding(tokens, 96 if projected else width), torch.nn.Identity()
    if projected:
        encoder.trans = torch.nn.Sequential(torch.nn.Linear(96, 96), torch.nn.Tanh(), torch.nn.Linear(96, width))
    folder.mkdir()
    tensors = {f"transformer.prefix_encoder.{name}": each for name, each in encoder.state_dict().items()}
    torch.save(tensors, folder / "pytorch_model.bin")
    settings = {"pre_seq_len": tokens, "prefix_projection": projected, "_name_or_path": str(base)}
    (folder / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | settings))
    return encoder.trans(encoder.embedding.weight).detach()


@pytest.mark.parametrize("projected", [False, True])
def test_chatglm2s_prefix_takes_no_positions(tmp_path, projected):
    base, model = tmp_path / "base", FAMILIES["chatglm2"](tmp_path / "base")
    prefix = save_p_tuning(tmp_path / "a", base, 21, 2 * 2 * 2 * 16, projected).view(1, 21, 4, 2, 16)

    def oracle(ids):
        cache = transformers.DynamicCache(prefix.permute(2, 0, 3, 1, 4).split(2))
        mask, positions = torch.ones(1, 21 + ids.shape[1]), torch.arange(ids.shape[1])[None]
        return model(ids, past_key_values=cache, attention_mask=mask, position_ids=positions)

    with two_ranks(base, adapter=(f"a={tmp_path / 'a'}",)) as halves:
        assert_matches_oracle(With(halves, "a"), oracle, PROMPTS)
    assert_matches_oracle(engine_for(tmp_path / "a"), oracle, PROMPTS)
    quantized = engine_for(tmp_path / "a", quantize="int8")
    assert (scores(quantized, PROMPTS[1])[:44] - scores(engine_for(tmp_path / "a"), PROMPTS[1])[:44]).abs().mean() < 0.1

    # Saved with the whole model, which is then its own base.
    whole = torch.load(tmp_path / "a/pytorch_model.bin") | load_file(base / "model.safetensors")
    torch.save({name: each.clone() for name, each in whole.items()}, tmp_path / "a/pytorch_model.bin")
    shutil.rmtree(base)
    assert_matches_oracle(engine_for(tmp_path / "a"), oracle, PROMPTS)


@pytest.mark.parametrize("container", ["safetensors", "zip", "before torch 1.6"])
def test_a_prefix_in_a_large_file_is_the_same_and_leaves_nothing_mapped(tmp_path, monkeypatch, container):
    FAMILIES["chatglm2"](base := tmp_path / "base")
    save_p_tuning(folder := tmp_path / "a", base, 21, 128, projected=True)
    expected = engine_for(base, adapter=(f"a={folder}",)).adapters.describe("a").version
    tensors = {"first": torch.ones(5)} | torch.load(file := folder / "pytorch_model.bin")
    file.unlink()
    if container == "safetensors":
        save_file(tensors, folder / "model.safetensors")
    else:
        torch.save(tensors, file, _use_new_zipfile_serialization=container == "zip")
    catalog, mapped = engine_for(base, adapter=(f"a={folder}",)).adapters, []
    monkeypatch.setattr(reading, "_READ_WHOLE", 0)
    monkeypatch.setattr(reading, "_sound", lambda own: mapped.append(Path("/proc/self/maps").read_text()) or own)
    assert catalog.describe("a").version == expected
    assert [str(folder) in each for each in mapped] == [False]


def test_chatglm1s_prefix_is_seen_by_its_open_prompt(tmp_path):
    FAMILIES["chatglm1"](base := tmp_path / "base")
    prefix = save_p_tuning(tmp_path / "a", base, 37, 2 * 2 * 96, projected=False).view(37, 2, 2, 4, 24)
    tensors = chatglm1.random_weights()

    def oracle(ids):
        return transformers.modeling_outputs.CausalLMOutput(
            logits=chatglm1.logits(tensors, ids[0].tolist(), prefix)[None]
        )

    engine = engine_for(tmp_path / "a")
    for _ in range(2):  # the second time with the prefix from the cache
        assert_matches_oracle(engine, oracle, prompts_for("chatglm1", PROMPTS))
