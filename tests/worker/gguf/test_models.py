"""Models in GGUF files, against transformers' reading of the same files."""

import math
import zipfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import With, lora, save_adapter
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.gguf_files import MIXED, llama_parts, load_gguf_oracle, save_llama, write_gguf
from tests.support.plans import assert_as_planned, plan_for
from tests.support.threaded_ranks import two_ranks
from tokenloom.errors import StartupError
from tokenloom_worker.weights.source import open_source

PROMPTS = [random_tokens(20)]
ASK = request(PROMPTS[0], 4, temperature=0, logprobs=0)
SMALL = {"max_batch_tokens": 32, "max_batch_size": 2, "threads": 1}
EXACT = SMALL | {"dtype": "float32"}
# For each checkpoint of test_converted_families.py, its config.json and the header that llama.cpp's converter wrote.
HEADERS = Path(__file__).parents[2] / "stored/gguf-headers.zip"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf", MIXED)


@pytest.fixture(scope="module")
def oracle(mixed):
    return load_gguf_oracle(mixed)


def check(engine, oracle):
    assert_matches_oracle(engine, oracle, PROMPTS, new_tokens=3, tolerance=2e-3)


def test_the_header_is_what_the_gguf_package_reads(mixed):
    ours, theirs = open_source(str(mixed)), gguf.GGUFReader(mixed)
    values = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata.values == values | {"llama.attention.layer_norm_rms_epsilon": 1e-5}
    places = [(each.name, each.tensor_type.name, tuple(each.shape[::-1]), each.data_offset) for each in theirs.tensors]
    assert [(each.name, each.type, each.shape, each.offset) for each in ours.tensors.values()] == places


def test_mixed_types_keep_their_values_from_the_file_and_from_the_weight_cache(mixed, oracle, caplog):
    check(engine_for(mixed, **EXACT), oracle)
    with caplog.at_level("INFO"):
        check(engine_for(mixed, **EXACT), oracle)
    assert "mapped the converted weights" in caplog.text


def test_two_ranks_divide_the_blocks(mixed, oracle):
    with two_ranks(mixed, **EXACT) as halves:
        check(halves, oracle)
        assert_as_planned(halves, mixed, tensor_parallel_size=2, dtype="float32")


def test_weights_take_little_more_than_the_file_as_planned_and_as_dummies(mixed):
    engine = engine_for(mixed, **SMALL)
    assert (engine.card.dtype, engine.card.quantization[:9]) == ("bfloat16", "GGUF Q6_K")
    assert engine.weight_bytes[0] <= 1.15 * mixed.stat().st_size
    assert_as_planned(engine, mixed)
    dummy = engine_for(mixed, load_format="dummy", **SMALL)
    assert dummy.weight_bytes == engine.weight_bytes
    assert all(math.isfinite(score.logprob) for score in run(dummy, ASK)[0].logprobs)


def test_a_type_without_a_kernel_is_widened_and_the_summary_says_so(tmp_path, caplog):
    file = save_llama(tmp_path / "a.gguf", MIXED | {"attn_k": "IQ2_XXS", "ffn_down": "TQ2_0", "output": "F16"})
    with caplog.at_level("INFO"):
        assert_matches_oracle(engine_for(file, **EXACT), load_gguf_oracle(file), PROMPTS, 3, tolerance=1e-4)
    assert "(TQ2_0+IQ2_XXS widened to floats) weights" in caplog.text


@pytest.mark.parametrize(("kind", "dtype"), [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16")])
def test_floats_are_served_in_their_own_type(tmp_path, kind, dtype):
    file = save_llama(tmp_path / "a.gguf", kind, hidden=32)
    engine = engine_for(file, **SMALL)
    assert (engine.card.dtype, engine.card.quantization) == (dtype, "")
    assert_matches_oracle(engine, load_gguf_oracle(file), PROMPTS, new_tokens=3, tolerance=0.02)


def test_only_floats_can_be_quantized_at_load(mixed, tmp_path):
    assert engine_for(save_llama(tmp_path / "a.gguf", "F16", 32), quantize="int8", **SMALL).card.quantization == "int8"
    with pytest.raises(StartupError, match=r"quantized already \(GGUF Q6_K"):
        engine_for(mixed, quantize="int8")


def test_rope_freqs_divide_the_frequencies(tmp_path):
    values, tensors = llama_parts(hidden=32)
    divisors = np.array([1, 2, 8, 8], np.float32)
    oracle = load_gguf_oracle(write_gguf(tmp_path / "plain.gguf", values, tensors))
    oracle.model.rotary_emb.inv_freq /= torch.from_numpy(divisors)
    file = write_gguf(tmp_path / "scaled.gguf", values, tensors | {"rope_freqs.weight": divisors})
    assert_matches_oracle(engine_for(file, **SMALL), oracle, PROMPTS, new_tokens=3, tolerance=1e-5)


def test_a_split_model_is_the_same_model_by_any_part_or_by_its_tag(tmp_path):
    whole = engine_for(save_llama(tmp_path / "whole.gguf", "Q8_0", 32), **SMALL)
    first = save_llama(tmp_path / "tiny-Q8_0.gguf", "Q8_0", 32, split_max_tensors=9, small_first_shard=True)
    for name in (first.with_name("tiny-Q8_0-00003-of-00004.gguf"), f"{tmp_path}:q8_0"):
        engine = engine_for(name, **SMALL)
        assert engine.card.fingerprint == whole.card.fingerprint
        assert run(engine, ASK) == run(whole, ASK)


def test_an_adapter_for_the_original_checkpoint_applies_to_the_reordered_rows(mixed, tmp_path):
    config = lora([*lora().target_modules, "gate_proj", "down_proj"], use_dora=True)
    tuned = save_adapter(tmp_path / "a", mixed, config, load=load_gguf_oracle)
    weights = tmp_path / "a/adapter_model.safetensors"  # as if it were trained within a multimodal model
    save_file(
        {name.replace(".layers.", ".language_model.layers."): each for name, each in load_file(weights).items()},
        weights,
    )
    engine = engine_for(mixed, adapter_dir=str(tmp_path), **EXACT)
    assert engine.adapters.describe("a").model.tokenizer == engine.card.tokenizer
    check(With(engine, "a"), tuned)


def test_an_adapters_template_meets_the_files_vocabulary(mixed, tmp_path):
    save_adapter(tmp_path / "a", mixed, lora(), load=load_gguf_oracle)
    (tmp_path / "a/chat_template.jinja").write_text("{{ messages[0].content }}")
    engine = engine_for(mixed, adapter_dir=str(tmp_path), **SMALL)
    own = engine.adapters.describe("a").model
    assert (own.chat_template, own.tokenizer) == ("{{ messages[0].content }}", engine.card.tokenizer)


def test_a_gguf_file_drafts_for_a_checkpoint(tiny, tmp_path):
    draft = save_llama(tmp_path / "draft.gguf", "Q8_0", 32)
    engine = engine_for(tiny, speculate=str(draft), max_model_len=64)
    assert run(engine, ASK) == run(engine_for(tiny, max_model_len=64), ASK)


def test_every_familys_tensors_find_their_places(tmp_path):
    with zipfile.ZipFile(HEADERS) as archive:
        archive.extractall(tmp_path)
    folders = list(tmp_path.iterdir())
    assert len(folders) > 40
    for folder in folders:
        with (folder / "model.gguf").open("ab") as file:
            file.truncate(32 << 20)
        options = {"dtype": "float32", "speculate": "off"}  # only the original would draft with an MTP layer
        [ours], [original] = (plan_for(model, **options).ranks for model in (folder / "model.gguf", folder))
        sizes = [(each.weights, each.block_bytes, each.state_bytes) for each in (ours, original)]
        assert sizes[0] == sizes[1], folder.name
