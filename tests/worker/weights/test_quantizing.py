"""Quantizing at load, and what holds in every mode."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.architectures import ARCHITECTURES
from tests.support.checkpoints import edit_tensors, load_oracle
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.instruction_sets import MATRIX_UNITS, RUNNABLE, needs_kernels
from tests.support.quantized import (
    FLOATS,
    PROMPTS,
    assert_serves,
    estimate,
    layer_linears,
    loaded_weight,
    save_bitsandbytes,
    save_floats,
)
from tests.support.threaded_ranks import two_ranks
from tokenloom.errors import StartupError
from tokenloom_worker.ops.codes import BFLOAT16, SPLIT, Rounding
from tokenloom_worker.ops.cpu.device import cpu_traits
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.weights.stored import StoredCheckpoint

MODES = ["int8", "int4", "w8a8", "fp8", "nf4", "fp4", "bnb-int8"]
SPANS = Rounding(steps="span")
ROOT = Path(__file__).parents[3]
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return save_floats(tmp_path_factory.mktemp("floats"))


def prompt_scores(engine, prompt=PROMPTS[0]):
    [answer] = run(engine, request(prompt, 1, prompt_logprobs=0))
    return torch.tensor([score.logprob for score in answer.prompt_logprobs[1:]])


@pytest.mark.parametrize(("mode", "double"), [("nf4", True), ("nf4", False), ("fp4", True), ("bnb-int8", False)])
def test_the_bitsandbytes_modes_give_the_librarys_weights(tmp_path, floats, mode, double):
    four = {"load_in_4bit": True, "bnb_4bit_quant_type": mode, "bnb_4bit_use_double_quant": double}
    oracle = save_bitsandbytes(floats, tmp_path, **{"load_in_8bit": True} if mode == "bnb-int8" else four)
    expected = oracle.get_submodule(DOWN).weight
    got = loaded_weight(engine_for(floats, quantize=mode, double_quantization=double, **FLOATS))
    # Its CPU kernel finds a nested scale in a coarse table, and for int8 it first rounds to float16.
    assert ((got - expected).abs() > 5e-4).float().mean() < (0.02 if double or mode == "bnb-int8" else 1e-9)
    assert (got - expected).abs().max() < 0.01


@pytest.mark.parametrize("mode", ["int8", "fp8"])
def test_eight_bits_have_a_scale_for_each_output(floats, mode):
    oracle = load_oracle(floats)
    for module in [*layer_linears(oracle).values(), oracle.lm_head, oracle.model.embed_tokens]:
        factor = (127 if mode == "int8" else 448) / module.weight.data.abs().amax(1, keepdim=True)
        scaled = module.weight.data * factor
        module.weight.data = (scaled.round() if mode == "int8" else scaled.to(torch.float8_e4m3fn).float()) / factor
    assert_serves(floats, oracle, quantize=mode, quantize_head=mode, quantize_embeddings=mode)


@pytest.mark.parametrize(
    ("sizes", "q4_k_m"),  # the bytes of the tensors in the file that llama-quantize writes
    [((576, 1536, 30, 9, 3), 103_668_480), ((2048, 8192, 24, 32, 32), 1_053_827_072)],
    ids=["SmolLM2-135M", "SmolLM2-1.7B"],
)
def test_int4_takes_no_more_bytes_than_q4_k_m(tmp_path, sizes, q4_k_m):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    config = {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True, "max_position_embeddings": 512}
    (tmp_path / "config.json").write_text(json.dumps(config | dict(zip(keys, sizes, strict=True))))
    assert 0.97 * q4_k_m < estimate(tmp_path, bare=True, quantize="int4", dtype="bfloat16").weight_bytes <= q4_k_m


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("gpt2", "nf4"),
        ("opt 350m", "int4"),
        ("chatglm2", "nf4"),
        ("baichuan2 7b", "int4"),
        ("falcon 7b with odd heads", "int4"),
    ],
)
def test_any_family_is_quantized_alike_on_one_rank_and_two(tmp_path, name, mode):
    ARCHITECTURES[name](tmp_path)
    options = FLOATS | {"quantize": mode, "quantize_head": mode}
    engine = engine_for(tmp_path, **options)
    with two_ranks(tmp_path, **options) as halves:
        torch.testing.assert_close(prompt_scores(halves), prompt_scores(engine), rtol=0, atol=2e-3)
    foreseen = [estimate(tmp_path, Split(2, 1, rank), **options).weight_bytes for rank in range(2)]
    assert foreseen == halves.weight_bytes
    plain, fine = (prompt_scores(engine_for(tmp_path, quantize=each, threads=1)) for each in (None, "int8"))
    assert 0 < (fine - plain).abs().mean() < (prompt_scores(engine) - plain).abs().mean() < 2


@pytest.mark.parametrize("mode", ["int4", "nf4"])
def test_rows_of_odd_length_and_of_zeros_are_quantized(tmp_path, mode):
    save_floats(tmp_path, intermediate_size=71)
    edit_tensors(tmp_path, lambda tensors: (tensors[f"{DOWN}.weight"][0].zero_(), tensors)[1])
    got = loaded_weight(engine_for(tmp_path, quantize=mode, **FLOATS))
    assert (got - load_oracle(tmp_path).get_submodule(DOWN).weight).std() < 0.022
    assert not got[0].any()


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_that_is_nan_is_refused_by_name(tmp_path, mode):
    edit_tensors(save_floats(tmp_path), lambda tensors: (tensors[f"{DOWN}.weight"][3, 5].fill_(math.nan), tensors)[1])
    with pytest.raises(StartupError, match=f"{DOWN}.weight holds NaN"):
        engine_for(tmp_path, quantize=mode)


@needs_kernels
@pytest.mark.parametrize(("mode", "cache"), [*((mode, "auto") for mode in MODES), ("w8a8", "int8"), ("int4", "fp8")])
def test_a_request_gets_the_same_answer_alone_in_a_batch_and_in_chunks(floats, mode, cache):
    options = {"quantize": mode, "kv_cache_dtype": cache, "outlier_threshold": 2.0, "prefix_cache": False}
    asked = request(random_tokens(40), seed=1, logprobs=2, prompt_logprobs=1)
    engine, others = engine_for(floats, **options), [request(random_tokens(n, n), seed=n) for n in (3, 50)]
    assert (engine.card.reproducible, engine.card.quantization) == (True, mode)
    chunked = engine_for(floats, max_batch_tokens=7, threads=3, **options)
    assert run(engine, asked) == run(engine, *others, asked)[2:] == run(chunked, asked, *others)[:1]


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_runs_from_a_config_alone(tmp_path, floats, mode):
    shutil.copy(floats / "config.json", tmp_path)
    static = {"activation_rounding": "static", "kv_cache_dtype": "int8", "kv_cache_scales": "static"}
    options = {"quantize": mode, "load_format": "dummy"} | (static if mode == "w8a8" else {})
    engine = engine_for(tmp_path, **options)
    scores = prompt_scores(engine)
    assert (scores.isfinite().all(), len(scores.unique())) == (True, len(scores))
    assert engine.weight_bytes == engine_for(floats, quantize=mode).weight_bytes


@pytest.mark.parametrize(
    ("mode", "bits"), [("nf4", 4 + 8 / 64 + 32 / 64 / 256), ("int4", 4.5), ("int8", 8), ("fp8", 8), ("bnb-int8", 8)]
)
def test_an_8b_model_is_within_5_percent_of_its_formats_size(mode, bits):
    options = {"quantize": mode, "quantize_head": mode, "quantize_embeddings": mode, "dtype": "bfloat16"}
    assert (
        1
        <= estimate(ROOT / "benchmarks/llama-3.1-8b", bare=True, **options).weight_bytes / (8.0299e9 * bits / 8)
        < 1.05
    )


@pytest.mark.parametrize(
    ("options", "head", "embedding"),
    [
        ({"quantize": "nf4"}, 32, 32),
        ({"quantize": "w8a8"}, 8, 8),
        ({"quantize": "int4"}, 8, 4),
        ({"quantize": "int4", "quantize_head": "none"}, 32, 4),
        ({"quantize_embeddings": "int8"}, 32, 8),
    ],
)
def test_the_head_and_the_embeddings_are_quantized_as_asked(floats, options, head, embedding):
    decoder = engine_for(floats, **options).runner.stage.decoder
    assert [
        each.nbytes // (304 * 128 // 2) * 4
        for each in (decoder.weights.matrices["head"], decoder.weights.matrices["embedding"])
    ] == pytest.approx([head, embedding], rel=0.13)


def test_a_tied_table_stays_one_copy(tmp_path):
    save_floats(tmp_path, tie_word_embeddings=True)
    decoder = engine_for(tmp_path, quantize="int4").runner.stage.decoder
    assert (
        decoder.weights.matrices["head"] is decoder.weights.matrices["embedding"],
        decoder.weights.matrices["head"].matrix.coding.bits,
    ) == (True, 8)
    with pytest.raises(StartupError, match="one table for both"):
        engine_for(tmp_path, quantize_head="int8", quantize_embeddings="none")


@pytest.mark.parametrize(
    ("mode", "options", "roundings"),
    [
        ("int4", {}, [SPANS]),
        ("int4", {"activation_rounding": "off"}, [None]),
        ("int4", {"activation_rounding": "token"}, [SPANS]),
        ("w8a8", {}, [SPANS, Rounding()]),
        ("w8a8", {"activation_rounding": "span"}, [SPANS]),
        ("w8a8", {"activation_rounding": "token"}, [Rounding()]),
        ("nf4", {"activation_rounding": "span"}, [None]),
        ("bnb-int8", {}, [SPANS, Rounding(outliers=6.0)]),
        ("bnb-int8", {"activation_rounding": "token", "outlier_threshold": 3.0}, [Rounding(outliers=3.0)]),
        ("bnb-int8", {"outlier_threshold": 0.0}, [SPANS, Rounding()]),
    ],
)
def test_activations_are_rounded_as_the_mode_and_the_options_say(floats, mode, options, roundings):
    codings = estimate(floats, quantize=mode, quantize_head="none", quantize_embeddings="none", **options).codings
    assert list(dict.fromkeys(coding.rounding for coding in codings)) == roundings


@pytest.mark.skipif(torch.int16 not in cpu_traits().fast_roundings, reason="these kernels keep floats")
def test_a_16_bit_model_rounds_finely_what_a_weight_only_format_would_keep_as_floats(floats):
    options = {"quantize": "nf4", "dtype": "bfloat16", "prefix_cache": False}
    assert [coding.rounding for coding in estimate(floats, **options).codings] == [Rounding(torch.int16, "span")]
    fine, chunked, plain = (
        prompt_scores(engine_for(floats, **options | more))
        for more in ({}, {"max_batch_tokens": 1, "threads": 3}, {"activation_rounding": "off"})
    )
    assert torch.equal(fine, chunked)
    assert 0 < (fine - plain).abs().mean() < 0.02


def test_an_int8_cache_holds_1_8_times_the_tokens(tmp_path):
    save_floats(tmp_path, head_dim=64)
    engines = (engine_for(tmp_path, dtype="bfloat16", kv_cache_dtype=cache) for cache in ("auto", "int8"))
    plain, narrow = (engine.scheduler.limits.blocks for engine in engines)
    assert narrow >= 1.8 * plain


@pytest.mark.parametrize("mode", [None, "int8", "int4", "w8a8"])
@pytest.mark.skipif("avx2" not in RUNNABLE, reason="needs x86")
def test_workers_with_and_without_vnni_or_amx_have_one_fingerprint(floats, monkeypatch, mode):
    fingerprints = set()
    for kernels in ("avx2", *[name for name in RUNNABLE if "vnni" in name or "amx" in name]):
        monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)
        fingerprints.add(engine_for(floats, quantize=mode, dtype="bfloat16").card.fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.parametrize("kernels", MATRIX_UNITS)
@pytest.mark.parametrize(
    ("options", "roundings"),
    [
        ({}, set()),
        ({"quantize": "int8"}, {SPLIT}),
        ({"quantize": "fp8"}, {BFLOAT16}),
        ({"quantize": "w8a8"}, {Rounding(), SPLIT}),
        ({"kv_cache_dtype": "int8"}, set()),
        ({"dtype": "float16"}, set()),
        ({"quantize": "int4"}, {SPANS, SPLIT}),
        ({"quantize": "int4", "activation_rounding": "amx"}, {BFLOAT16, SPLIT}),
    ],
)
def test_amx_stays_near_floats_and_gives_the_same_scores_in_any_chunks(
    tmp_path, monkeypatch, kernels, options, roundings
):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)
    save_floats(tmp_path, head_dim=32)
    options = {"dtype": "bfloat16", "prefix_cache": False} | options
    assert {coding.rounding for coding in estimate(tmp_path, **options).codings} == roundings
    engines = [
        engine_for(tmp_path, **options | more)
        for more in ({}, {"max_batch_tokens": 1, "threads": 3}, {"activation_rounding": "off"})
    ]
    assert not engines[0].runner.stage.device.fallbacks
    whole, chunked, plain = map(prompt_scores, engines)
    assert torch.equal(whole, chunked)
    in_8_bits = SPANS in roundings or "kv_cache_dtype" in options  # where a small change can move a value by a level
    assert 0 < (whole - plain).abs().mean() < (0.15 if in_8_bits else 0.05)


@pytest.mark.parametrize("kernels", MATRIX_UNITS)
def test_rounding_for_amx_moves_only_4_bit_weights_and_dummy_ones_take_it_too(floats, monkeypatch, kernels):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)
    for mode in ("w8a8", "bnb-int8", "fp8"):
        usual, asked = (estimate(floats, quantize=mode, activation_rounding=each).codings for each in ("auto", "amx"))
        assert usual == asked
    engine = engine_for(floats, quantize="int4", activation_rounding="amx", load_format="dummy")
    assert prompt_scores(engine).isfinite().all()


@pytest.mark.parametrize("kernels", ["reference", pytest.param("portable", marks=needs_kernels)])
def test_rounding_for_amx_is_refused_without_it_before_any_kernel_is_blamed(floats, monkeypatch, caplog, kernels):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)
    with pytest.raises(StartupError, match="--activation-rounding is amx, but this device has no AMX"):
        engine_for(floats, quantize="int4", activation_rounding="amx")
    assert "failed its check" not in caplog.text


@pytest.mark.skipif("avx2" not in RUNNABLE, reason="needs x86")
def test_a_bfloat16_model_is_multiplied_in_integers_unless_rounding_is_off(floats, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", "avx2")
    engines = [engine_for(floats, dtype="bfloat16", activation_rounding=rounding) for rounding in ("auto", "off")]
    held = [engine.runner.stage.decoder.layers[0].weights.matrices["qkv"].matrix.data.dtype for engine in engines]
    assert held == [torch.int16, torch.bfloat16]
    assert engines[0].card.fingerprint != engines[1].card.fingerprint


def test_what_changes_the_answer_changes_the_fingerprint_and_the_cache_entry(tmp_path, floats):
    choices = [{}, {"kv_cache_dtype": "int8"}, {"kv_cache_dtype": "fp8"}, {"quantize": "nf4"}, {"quantize": "int8"}]
    choices += [{"quantize": "int8", "activation_rounding": "off"}, {"quantize": "int8", "quantize_head": "none"}]
    choices += [{"quantize": "nf4", "double_quantization": False}, {"quantize": "bnb-int8"}]
    choices += [{"quantize": "bnb-int8", "outlier_threshold": 1.0}]

    def served(**options):
        engine = engine_for(floats, weight_cache_dir=str(tmp_path), threads=1, **options)
        return engine.card.fingerprint, tuple(prompt_scores(engine).tolist())

    first = [served(**options) for options in choices]
    assert [len(set(each)) for each in zip(*first, strict=True)] == [len(choices)] * 2
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(StoredCheckpoint, "read")
        assert [served(**options) for options in choices] == first
