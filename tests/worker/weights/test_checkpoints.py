"""The files that users bring, whole and broken."""

import json
import os
import re
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.architectures import GROUPED, MODULES, native
from tests.support.checkpoints import edit_tensors, load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens
from tokenloom.errors import StartupError
from tokenloom_worker.models import families

PROMPTS = [random_tokens(40)]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


def to_pickles(folder, shards=1, extra=None, tag="", **options):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()} | (extra or {})
    (folder / "model.safetensors").unlink()
    files = [f"pytorch_model{tag}.bin"] if shards == 1 else [f"part-{index}.bin" for index in range(shards)]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        torch.save({name: each for name, each in tensors.items() if places[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / f"pytorch_model.bin.index{tag}.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder / files[-1]


@pytest.mark.parametrize("options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_pytorch_files_with_old_buffers_give_the_same_model(tmp_path, options):
    oracle, before = load_oracle(save_tiny(tmp_path, "gpt2")), engine_for(tmp_path).card.fingerprint
    buffers = {"bias": torch.ones(1, 1, 512, 512).half().tril(), "masked_bias": torch.tensor(-1e4)}
    buffers |= {"rotary_emb.inv_freq": torch.ones(10), "rotary_emb.cos_cached": torch.ones(512, 20)}
    to_pickles(tmp_path, extra={f"transformer.h.0.attn.{name}": each for name, each in buffers.items()}, **options)
    engine = engine_for(tmp_path)
    assert engine.card.fingerprint == before
    assert_matches_oracle(engine, oracle, PROMPTS)


def test_a_pickle_that_names_code_is_refused_and_not_run(tmp_path):
    class Calls:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    to_pickles(save_tiny(tmp_path, "llama"), extra={"more": Calls()})
    with pytest.raises(StartupError, match=r"pytorch_model\.bin holds more than weights, and is not run .*mkdir"):
        engine_for(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda content: POINTER.encode(), "is a Git LFS pointer, not the file itself; run `git lfs pull`"),
        (lambda content: content[: len(content) // 2], "is not a whole .* file .*download it again"),
        (lambda content: b"", "is not a whole .* file .*download it again"),
        (lambda content: b"<!DOCTYPE html><title>Sign in</title>", "is not a whole .* file .*download it again"),
    ],
    ids=["pointer", "half", "empty", "web page"],
)
def test_a_file_that_is_not_the_weights_is_named(tmp_path, pickled, damage, complaint):
    save_tiny(tmp_path, "llama")
    path = to_pickles(tmp_path, shards=2) if pickled else tmp_path / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=f"{path.name} {complaint}"):
        engine_for(tmp_path)


@pytest.mark.parametrize("family", ["llama", "phi"])
def test_a_variant_in_a_subfolder_loads_with_the_tokenizer_above_it(tmp_path, family):
    oracle = load_oracle(save_tiny(tmp_path / "inner", family, **GROUPED))
    (tmp_path / "inner/tokenizer.json").rename(tmp_path / "tokenizer.json")
    to_pickles(tmp_path / "inner", shards=2, tag=".ema")
    engine = engine_for(tmp_path, subfolder="inner", variant="ema")
    assert engine.card.tokenizer
    assert_matches_oracle(engine, oracle, PROMPTS)
    with pytest.raises(StartupError, match="--subfolder is 'outer', but"):
        engine_for(tmp_path, subfolder="outer")


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("family", ["llama", "phi"])
def test_loading_leaves_torchs_global_state_alone(tmp_path, family, load_format):
    def state():
        flags = (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled())
        return *flags, torch.get_float32_matmul_precision(), torch.get_rng_state().tolist()

    save_tiny(tmp_path, family, **GROUPED)
    before = state()
    engine_for(tmp_path, dtype="float16", load_format=load_format)
    assert state() == before


def test_a_modules_missing_and_misshapen_tensors_are_named_at_once(tmp_path):
    def damage(tensors):
        del tensors["model.layers.1.mlp.fc1.weight"]
        return tensors | {"lm_head.bias": torch.ones(7), "model.layers.2.mlp.fc1.weight": torch.ones(7)}

    MODULES["phi"](tmp_path)
    edit_tensors(tmp_path, damage)
    with pytest.raises(
        StartupError, match=r"layers\.1\.mlp\.fc1\.weight is missing; lm_head\.bias is \[7\], not \[300\]; .* no place"
    ):
        engine_for(tmp_path)


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({"model_type": "mamba"}, {}, "MambaForCausalLM has no standard attention|layers of type"),
        ({"model_type": "olmo_hybrid"}, {}, "it has layers of type linear_attention"),
        ({"model_type": "deepseek_v2"}, {}, "it has latent attention"),
        ({"model_type": "vit"}, {}, "it is not a causal language model"),
        ({"model_type": "bart"}, {}, "it is an encoder-decoder model"),
        ({"model_type": "gpt_oss", "num_local_experts": 4, **GROUPED}, {}, "its attention has sinks"),
        ({"model_type": "gemma", "use_bidirectional_attention": True, **GROUPED}, {}, "its attention is not causal"),
        ({"model_type": "llamma"}, {}, "does not know it"),
        ({"model_type": "phi"}, {"pipeline_parallel_size": 2}, "cannot be split with --pipeline-parallel-size"),
    ],
    ids=lambda value: value.get("model_type", "") if isinstance(value, dict) else "",
)
def test_an_architecture_that_cannot_be_served_is_refused_with_the_reason(
    tmp_path, monkeypatch, config, options, reason
):
    monkeypatch.delitem(families.FAMILIES, "gpt_oss")  # as a module, it stands for all that have attention sinks
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 64}))
    with pytest.raises(StartupError, match=f"cannot run as a transformers module: .*({reason})"):
        engine_for(tmp_path, load_format="dummy", **options)


@pytest.mark.parametrize(("family", "options"), [("moshi", {"ffn_dim": 64}), ("phimoe", {"num_local_experts": 4})])
def test_a_window_that_a_module_does_not_pass_on_counts_only_if_its_masks_have_it(tmp_path, family, options):
    oracle = load_oracle(save_tiny(tmp_path, family, **GROUPED, **options, head_dim=16, sliding_window=20))
    assert_matches_oracle(engine_for(tmp_path), oracle, PROMPTS)


def test_the_text_model_of_a_multimodal_checkpoint_serves_as_a_module(tmp_path, monkeypatch):
    monkeypatch.delitem(families.FAMILIES, "gemma3")
    text = GROUPED | {"vocab_size": 300, "head_dim": 16, "sliding_window": 20}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    oracle = load_oracle(save_tiny(tmp_path, "gemma3", text_config=text, vision_config=vision))
    assert_matches_oracle(engine_for(tmp_path), oracle, PROMPTS)


def test_a_module_that_mixes_tokens_outside_attention_is_refused(tmp_path, monkeypatch):
    MODULES["phi"](tmp_path)
    monkeypatch.setattr("transformers.models.phi.modeling_phi.PhiMLP.forward", lambda _, x: x.cumsum(1))
    with pytest.raises(StartupError, match="on paged attention it does not give its own logits"):
        engine_for(tmp_path)


def test_a_checkpoints_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "some/base--settings.Settings", "AutoModelForCausalLM": "network.Network"}
    oracle = native("phi", {"model_type": "homemade", "auto_map": classes}, **GROUPED)(folder := tmp_path / "model")
    (folder / "settings.py").write_text(
        f"import os, transformers\nos.makedirs({str(tmp_path / 'ran')!r}, exist_ok=True)\n"
        "class Settings(transformers.PhiConfig):\n    model_type = 'homemade'\n"
    )
    (folder / "network.py").write_text(
        "import transformers\nfrom .settings import Settings\n"
        "class Network(transformers.PhiForCausalLM):\n    config_class = Settings\n"
    )
    with pytest.raises(StartupError, match="runs only with --trust-remote-code"):
        engine_for(folder)
    assert not (tmp_path / "ran").exists()
    assert_matches_oracle(engine_for(folder, trust_remote_code=True), oracle, PROMPTS)


def test_the_docs_example_adds_a_family_through_an_entry_point(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/internals/families.md").read_text()
    project, code = (re.search(f"(?s)```{language}\n(.*?)```", page)[1] for language in ("toml", "python"))
    declared = tomllib.loads(project)["project"]["entry-points"]["tokenloom.families"]
    [(name, target)] = declared.items()
    (tmp_path / f"{target.partition(':')[0]}.py").write_text(code)
    (tmp_path / "example-1.dist-info").mkdir()
    (tmp_path / "example-1.dist-info/METADATA").write_text("Name: example\nVersion: 1\n")
    (tmp_path / "example-1.dist-info/entry_points.txt").write_text(f"[tokenloom.families]\n{name} = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(families.FAMILIES, name)
    oracle = load_oracle(save_tiny(tmp_path / "model", name, **GROUPED))
    engine = engine_for(tmp_path / "model")
    assert engine.runner.stage.decoder.recordable
    assert_matches_oracle(engine, oracle, PROMPTS)
