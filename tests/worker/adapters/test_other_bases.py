"""Adapters on quantized and vision models, and models that come as a delta."""

import copy
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.adapters import With, lora, prefix_tuning, prompt_tuning, save_adapter
from tests.support.calibrating import calibrate
from tests.support.checkpoints import edit_json, edit_tensors, load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.quantized import FLOATS, pack_awq, repack, save_compressed, save_floats
from tests.support.threaded_ranks import two_ranks
from tokenloom.errors import InvalidArgumentError, StartupError

PROMPTS = [random_tokens(30)]


def in_nf4(folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32)


def test_lora_dora_and_a_prefix_on_nf4_give_the_logprobs_of_peft_on_bitsandbytes(tmp_path):
    base, adapters = save_floats(tmp_path / "base"), tmp_path / "adapters"
    in_nf4(base).save_pretrained(tmp_path / "nf4")
    configs = {"lora": lora("all-linear"), "dora": lora("all-linear", use_dora=True), "prefix": prefix_tuning(5)}
    oracles = {name: save_adapter(adapters / name, base, config, load=in_nf4) for name, config in configs.items()}
    at_load = engine_for(base, quantize="nf4", double_quantization=False, adapter_dir=str(adapters), **FLOATS)
    with two_ranks(tmp_path / "nf4", adapter_dir=str(adapters), **FLOATS) as stored:
        for name, oracle in oracles.items():
            for engine in (at_load, stored):
                assert_matches_oracle(With(engine, name), oracle, PROMPTS, 3)
    with pytest.raises(
        StartupError, match=r"--merge-adapter needs \S+ in floats; a quantized checkpoint takes --adapter"
    ):
        engine_for(tmp_path / "nf4", merge_adapter=str(adapters / "lora"))


def test_a_lora_on_awq_sees_the_scaled_activation(tmp_path):
    base, scales = save_floats(tmp_path / "base", "gpt_neox"), torch.linspace(0.5, 2, 192)
    model = repack(base, pack_awq, quantization_config={"quant_method": "awq", "bits": 4, "group_size": 64})
    for layer in model.gpt_neox.layers:
        layer.mlp.act.register_forward_hook(lambda module, inputs, output: output / scales)
    edit_tensors(base, lambda own: own | {f"gpt_neox.layers.{index}.mlp.act.scales": scales + 0 for index in range(2)})
    oracle = save_adapter(tmp_path / "a", base, lora("all-linear"), load=lambda _: copy.deepcopy(model))
    assert_matches_oracle(With(engine_for(base, adapter=(f"a={tmp_path / 'a'}",), **FLOATS), "a"), oracle, PROMPTS, 3)


def rescaled_by(method, folder):
    """The original, or a model of its shape; and the rescaled checkpoint."""
    if method == "the first release":
        stored = Path(__file__).parents[2] / "stored/quantize-1/w4a16"
        config = transformers.AutoConfig.from_pretrained(stored)
        del config.quantization_config
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "original")
        return folder / "original", stored
    original, out = save_floats(folder / "original"), folder / "out"
    if method == "tokenloom quantize":
        calibrate(original, out)
    elif method == "AWQ":
        repack(save_floats(out), pack_awq, quantization_config={"quant_method": "awq", "group_size": 64})
    else:
        save_compressed(save_floats(out), {"weights": {"num_bits": 8, "type": "int", "strategy": "channel"}})
        (out / "recipe.yaml").write_text("stage:\n  modifiers:\n    SmoothQuantModifier: {smoothing_strength: 0.8}\n")
    return original, out


@pytest.mark.parametrize("method", ["tokenloom quantize", "the first release", "AWQ", "SmoothQuant"])
def test_a_rescaled_base_refuses_adapters_that_were_trained_on_its_original(tmp_path, method):
    (original, rescaled), adapters = rescaled_by(method, tmp_path), tmp_path / "adapters"
    configs = {"lora": lora(), "prefix": prefix_tuning(3), "prompt": prompt_tuning(3), "own": lora()}
    for name, config in configs.items():
        save_adapter(adapters / name, original, config)
    edit_json(adapters / "own/adapter_config.json", base_model_name_or_path=f"{rescaled}/")
    catalog = engine_for(rescaled, adapter_dir=str(adapters)).adapters
    for name in ("lora", "prefix"):
        with pytest.raises(InvalidArgumentError, match=r"has rescaled this base.* serve the original with --quantize"):
            catalog.describe(name)
    assert [catalog.describe(name).kind for name in ("prompt", "own")] == ["prompt", "lora"]
    with pytest.raises(StartupError, match=r"--merge-adapter cannot be used: .* has rescaled this base"):
        engine_for(rescaled, merge_adapter=str(adapters / "lora"))


def test_options_that_only_concern_training_leave_a_plain_lora(tmp_path):
    base, adapters = save_tiny(tmp_path / "base", "llama"), tmp_path / "adapters"
    options = {
        "velora": {"velora_config": peft.VeloraConfig()},
        "monte": {"monteclora_config": peft.MontecloraConfig()},
    }
    options |= {start: {"init_lora_weights": start} for start in ("mica", "nora")} | {"converted": {}}
    oracles = {name: save_adapter(adapters / name, base, lora(**own)) for name, own in options.items()}
    kept = {
        "corda_config": {"corda_method": "ipm"},
        "loftq_config": {"loftq_bits": 4},
        "lora_ga_config": {"scale": "stable"},
    }
    edit_json(adapters / "converted/adapter_config.json", **kept)
    engine = engine_for(base, adapter_dir=str(adapters))
    for name, oracle in oracles.items():
        assert_matches_oracle(With(engine, name), oracle, PROMPTS, 2)


def test_an_adapter_is_merged_before_quantization_and_the_weight_cache_knows_which(tmp_path):
    base, scored = save_floats(tmp_path / "base"), request(PROMPTS[0], 2, prompt_logprobs=0)

    def scores(model, **options):
        [answer] = run(engine_for(model, quantize="int8", **FLOATS | options), scored)
        return torch.tensor([score.logprob for score in answer.prompt_logprobs[1:]])

    for seed in range(2):
        save_adapter(tmp_path / "a", base, lora("all-linear"), seed)
        peft.PeftModel.from_pretrained(load_oracle(base), tmp_path / "a").merge_and_unload().save_pretrained(
            tmp_path / "m"
        )
        merged = scores(base, merge_adapter=str(tmp_path / "a"))
        torch.testing.assert_close(merged, scores(tmp_path / "m"), rtol=0, atol=5e-3)
        assert (merged - scores(base, adapter=(f"a={tmp_path / 'a'}",))).abs().max() > 0.5


def test_a_vision_model_takes_a_lora_on_its_language_model(idefics, tmp_path):
    def load(folder):
        return transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()

    oracle = save_adapter(tmp_path / "text", idefics.folder, lora(r".*text_model.*_proj", task_type=None), load=load)
    engine = engine_for(idefics.folder, adapter_dir=str(tmp_path), max_model_len=512)
    assert_matches_oracle(With(engine, "text"), oracle, [[5, 6, 7, 8, 9]])


def test_a_transformers_module_refuses_adapters_by_name(tmp_path):
    base = save_tiny(tmp_path, "gemma", hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    with pytest.raises(StartupError, match="such a module takes neither adapters nor a delta"):
        engine_for(base, adapter_dir=str(tmp_path))


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("gpt2", True)])
def test_a_delta_with_added_tokens_is_rebuilt_from_its_base(tmp_path, family, tied):
    base = save_tiny(tmp_path / "base", family, tie_word_embeddings=tied)
    tuned = save_tiny(tmp_path / "tuned", family, seed=1, vocab_size=307, tie_word_embeddings=family == "gpt2")
    weights, delta = load_file(base / "model.safetensors"), shutil.copytree(tuned, tmp_path / "delta")

    def subtract(tensors):
        for name, tensor in tensors.items():
            own = weights.get(name, weights.get("model.embed_tokens.weight"))
            tensor[: len(own)] -= own
        return tensors

    edit_tensors(delta, subtract)
    oracle, prompts = load_oracle(tuned), [[*PROMPTS[0], 306]]
    assert_matches_oracle(engine := engine_for(delta, delta_base=str(base)), oracle, prompts)
    with two_ranks(delta, delta_base=str(base)) as halves:
        assert_matches_oracle(halves, oracle, prompts)
    assert engine.card.fingerprint != engine_for(delta).card.fingerprint
    with pytest.raises(StartupError, match=r"is \[300, \d+\] in MODEL, but \[307, \d+\] in --delta-base"):
        engine_for(base, delta_base=str(delta))
