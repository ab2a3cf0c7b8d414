"""Checkpoints that others have quantized give the values that their makers restore, or are refused by name."""

import json
import math
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.architectures import ARCHITECTURES
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.engines import assert_matches_oracle, engine_for, request, run
from tests.support.plans import assert_as_planned
from tests.support.quantized import (
    FLOATS,
    PROMPTS,
    assert_serves,
    awq_words,
    edit_quantization,
    estimate,
    fetch,
    gptq_packer,
    loaded_weight,
    pack_awq,
    repack,
    repack_files,
    rounded_in_groups,
    save_bitsandbytes,
    save_compressed,
    save_floats,
    words,
)
from tests.support.threaded_ranks import two_ranks
from tests.support.vision import ask, image_request, picture, save_vision
from tokenloom.errors import StartupError
from tokenloom_worker.ops.codes import Rounding

DOWN = "model.layers.0.mlp.down_proj"
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
BY_TOKEN, STATIC = INT8 | {"strategy": "token", "dynamic": True}, INT8 | {"strategy": "tensor"}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}


@pytest.fixture(autouse=True)
def in_several_pieces(monkeypatch):
    monkeypatch.setattr("tokenloom_worker.weights.formats.storage._WEIGHTS_AT_ONCE", 1)


def assert_weights_equal(engine, oracle):
    torch.testing.assert_close(loaded_weight(engine), oracle.get_submodule(DOWN).weight.data, rtol=1e-6, atol=1e-7)


def assert_runs_from_its_config(folder):
    (folder / "model.safetensors").unlink()
    engine = engine_for(folder, load_format="dummy", threads=1)
    [answer] = run(engine, request(PROMPTS[0], 3, logprobs=0))
    assert [math.isfinite(score.logprob) for score in answer.logprobs] == [True] * 3
    assert engine.weight_bytes == [estimate(folder, bare=True).weight_bytes]


@pytest.mark.parametrize(
    ("groups", "roundings"),
    [
        ([{"weights": INT8, "input_activations": BY_TOKEN}], {Rounding()}),
        ([{"weights": INT8, "input_activations": STATIC}], {Rounding(steps="static")}),
        ([{"weights": INT4}], {None}),
        ([{"weights": INT4 | {"symmetric": False}}], {None}),
        ([{"weights": INT4 | {"num_bits": 3, "symmetric": False}}], {None}),
        ([{"weights": INT8 | {"symmetric": False}, "input_activations": BY_TOKEN}], {Rounding(steps="span")}),
        ([{"weights": FP8, "input_activations": FP8}], {None}),
        ([{"weights": FP8 | {"strategy": "block", "block_structure": [32, 64]}}], {None}),
        ([{"weights": INT4}, {"weights": INT8, "targets": ["re:.*(k|up)_proj$"]}], {None}),
    ],
    ids=["w8a8", "static", "w4a16", "zeros", "3 bits", "w8a8 with zeros", "fp8", "fp8 in blocks", "mixed"],
)
def test_compressed_tensors_weights_are_the_librarys(tmp_path, groups, roundings):
    oracle, _ = save_compressed(save_floats(tmp_path), *groups)
    assert_weights_equal(assert_serves(tmp_path, oracle), oracle)
    assert {coding.rounding for coding in estimate(tmp_path).codings} == roundings
    assert_runs_from_its_config(tmp_path)


@pytest.mark.parametrize("symmetric", [True, False])
def test_static_activations_are_rounded_as_compressed_tensors_does(tmp_path, symmetric):
    group = {"weights": INT8, "input_activations": STATIC | {"symmetric": symmetric}}
    _, model = save_compressed(save_floats(tmp_path), group)
    x = torch.rand(5, 192, generator=torch.Generator().manual_seed(0)) * 14 - 2.9  # some are past the range
    got = engine_for(tmp_path).runner.stage.decoder.layers[0].weights.matrices["mlp_out"].apply(x)
    module = model.get_submodule(DOWN)
    assert (module(x) - x @ module.weight.T).abs().max() > 1
    torch.testing.assert_close(got, module(x).detach(), rtol=0, atol=1e-3)


def test_fp8_activations_are_rounded_where_the_device_multiplies_them(tmp_path):
    _, model = save_compressed(save_floats(tmp_path), {"weights": FP8, "input_activations": FP8})
    x, module = torch.randn(5, 192, generator=torch.Generator().manual_seed(0)) * 4, model.get_submodule(DOWN)
    got = fetch(tmp_path, fast_roundings=[torch.float8_e4m3fn]).network.layers[0].weights.matrices["mlp_out"].apply(x)
    assert (module(x) - x @ module.weight.T).abs().max() > 0.3
    torch.testing.assert_close(got, module(x).detach(), rtol=0, atol=1e-3)


def test_an_early_compressed_tensors_checkpoint_with_reordered_groups_loads(tmp_path):
    def pack(weight):
        groups = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)) // 64
        levels, zeros, scales, values = rounded_in_groups(weight, 4, groups)
        tensors = {
            "packed": words(levels, 4),
            "scale": scales,
            "zero_point": (zeros - 8).to(torch.int8),
            "g_idx": groups.int(),
        }
        return {f"weight_{kind}": each for kind, each in tensors.items()}, values

    group = {"targets": ["Linear"], "weights": INT4 | {"symmetric": False, "actorder": "group"}}
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"one": group},
        "ignore": ["lm_head"],
    }
    assert_serves(tmp_path, repack(save_floats(tmp_path), pack, compression_config=config))


def test_a_quantized_head_and_an_ignored_module_load(tmp_path):
    oracle, _ = save_compressed(save_floats(tmp_path), {"weights": INT4}, ignore=["re:.*1.mlp.gate_proj"])
    assert "lm_head.weight_packed" in load_file(tmp_path / "model.safetensors")
    assert_serves(tmp_path, oracle)
    with pytest.raises(StartupError, match="--quantize-head is int8, but lm_head is quantized already"):
        engine_for(tmp_path, quantize_head="int8")


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("llama", {}, NF4),
        ("llama", {"hidden_size": 96, "intermediate_size": 136}, NF4),
        ("llama", {}, {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"}),
        ("llama", {}, {"load_in_8bit": True}),
        ("gpt2", {}, NF4),
    ],
    ids=["nf4", "blocks across rows", "fp4", "int8", "transposed"],
)
def test_bitsandbytes_weights_are_the_librarys(tmp_path, family, sizes, settings):
    oracle = save_bitsandbytes(save_floats(tmp_path / "floats", family, **sizes), tmp_path, **settings)
    engine = assert_serves(tmp_path, oracle)
    if family == "llama":
        assert_weights_equal(engine, oracle)
    assert_runs_from_its_config(tmp_path)


def test_skipped_modules_stay_floats_and_nothing_is_quantized_twice(tmp_path):
    skipped = ["lm_head", "model.layers.1.mlp", "model.layers.0.self_attn.q_proj"]
    floats = save_floats(tmp_path / "floats", num_hidden_layers=11)
    oracle = save_bitsandbytes(floats, tmp_path, **NF4, llm_int8_skip_modules=skipped)
    assert "model.layers.10.mlp.up_proj.weight.absmax" in load_file(tmp_path / "model.safetensors")
    engine = assert_serves(tmp_path, oracle, tolerance=5e-3, quantize="nf4")
    assert engine.card.quantization == "nf4"
    for start in (engine_for, estimate):
        with pytest.raises(StartupError, match=r"--quantize is int4, but .* already \(nf4\); leave --quantize out"):
            start(tmp_path, quantize="int4")


def test_a_quantized_draft_model_keeps_its_format_under_quantize(tmp_path):
    repack(save_floats(tmp_path / "draft"), gptq_packer(4, 64), quantization_config=GPTQ)
    options, asked = {"quantize": "int8", "threads": 1}, request(PROMPTS[0], 4, temperature=0)
    drafted = engine_for(save_floats(tmp_path / "model"), speculate=str(tmp_path / "draft"), **options)
    assert run(drafted, asked) == run(engine_for(tmp_path / "model", **options), asked)


@pytest.mark.parametrize(("family", "language"), [("llava", "language_model"), ("idefics3", "text_model")])
@pytest.mark.parametrize("tower", ["floats", "quantized"])
def test_a_vision_checkpoint_is_served_if_its_tower_is_floats(tmp_path, family, language, tower):
    import bitsandbytes

    oracle = save_vision(tmp_path / "floats", family, text={"intermediate_size": 128})
    parts = ["vision_tower", "multi_modal_projector"] if family == "llava" else ["vision_model", "connector"]
    skipped = ["lm_head", f"model.{language}.layers.1.mlp", *(f"model.{part}" for part in parts if tower == "floats")]
    config = transformers.BitsAndBytesConfig(**NF4, llm_int8_skip_modules=skipped)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        oracle.folder, quantization_config=config, device_map="cpu"
    )
    for each in (model, oracle.processor):
        each.save_pretrained(tmp_path)
    if tower == "quantized":
        with pytest.raises(StartupError, match=r"vision tower .* is quantized .* --limit-images-per-request 0"):
            engine_for(tmp_path, **FLOATS)
        assert engine_for(tmp_path, limit_images_per_request=0, **FLOATS).card.quantization == "nf4"
        return
    for name, module in model.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            values = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
            oracle.model.get_submodule(name).weight.data = values.float()
    engine, messages = engine_for(tmp_path, **FLOATS), ask(picture())
    [answer] = run(engine, image_request(engine, messages, prompt_logprobs=0))
    assert oracle.worst_error(messages, answer.prompt_logprobs, answer.logprobs) < 1e-3
    assert_as_planned(engine, tmp_path, **FLOATS)


def test_the_test_packers_give_the_worked_examples():
    assert words(torch.arange(8)[None], 4).tolist() == [[0x76543210]]
    assert words(torch.tensor([[0] * 10 + [7]]), 3).tolist() == [[-(1 << 30), 1]]
    assert awq_words(torch.arange(8)[None]).tolist() == [[0x75316420]]


@pytest.mark.parametrize(
    ("bits", "group", "shuffle", "layout"),
    [
        (4, 64, None, "gptq"),
        (4, 64, "alike", "gptq_v2"),
        (4, 128, "apart", "gptq"),
        (4, -1, "alike", "gptq"),
        (2, 32, None, "gptq"),
        (3, 16, "alike", "gptq"),
        (8, 128, None, "gptq"),
    ],
)
def test_gptq_weights_are_the_packers(tmp_path, bits, group, shuffle, layout):
    config = GPTQ | {"bits": bits, "group_size": group, "desc_act": bool(shuffle), "checkpoint_format": layout}
    pack = gptq_packer(bits, group, shuffle, offset=int(layout == "gptq"))
    oracle = repack(save_floats(tmp_path), pack, quantization_config=config)
    assert_weights_equal(assert_serves(tmp_path, oracle), oracle)
    assert_runs_from_its_config(tmp_path)


def test_gptqs_dynamic_overrides_go_by_the_first_pattern_and_exclusions_come_before_all(tmp_path):
    def packer_of(name):
        return None if "1.mlp.up" in name else gptq_packer(*(8, 32) if ".mlp." in name else (2 + ("0." in name), 64))

    dynamic = {r"+:.*\.mlp\.": {"bits": 8, "group_size": 32}, r"model\.layers\.0": {"bits": 3}, "-:.*1.mlp.up": {}}
    config = GPTQ | {"bits": 2, "dynamic": dynamic | {"layers": {"bits": 4}}}  # the last matches no name's start
    assert_serves(tmp_path, repack_files(save_floats(tmp_path), packer_of, quantization_config=config))


@pytest.mark.parametrize(("packing", "offset"), [("auto_round", 0), ("auto_round:auto_gptq", 1)])
def test_auto_round_gives_modules_their_own_settings_by_name_or_pattern(tmp_path, packing, offset):
    def packer_of(name):
        bits, group = (3, 64) if name == DOWN else (2, 32) if ".mlp." in name else (4, 64)
        return None if "1.self_attn.k_proj" in name else gptq_packer(bits, group, offset=offset, wraps=not offset)

    extra = {
        ".*mlp.*": {"bits": 2, "group_size": 32},
        DOWN: {"bits": 3},
        "model.layers.1.self_attn.k_proj": {"bits": 16},
    }
    config = GPTQ | {"quant_method": "auto-round", "packing_format": packing, "extra_config": extra}
    assert_serves(tmp_path, repack_files(save_floats(tmp_path), packer_of, quantization_config=config), tolerance=5e-3)


def test_an_early_gptq_checkpoint_with_its_own_config_and_spare_biases_loads(tmp_path):
    oracle = repack(save_floats(tmp_path), gptq_packer(4, 64, spare_bias=True))
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64, "desc_act": False}))
    assert_serves(tmp_path, oracle)


def as_gptqmodel_packs(bits):
    """It packs the true zero points, then subtracts from whole words. The constants are those of its release 2.2."""
    thirds = [
        0b00100100100100100100100100100100,
        0b10010010010010010010010010010010,
        0b01001001001001001001001001001001,
    ]
    offsets = thirds if bits == 3 else [int("1".zfill(bits) * (32 // bits), 2)]

    def pack(weight):
        tensors, values = gptq_packer(bits, 64, offset=0)(weight)
        for first, offset in enumerate(offsets):
            tensors["qzeros"].numpy().view("uint32")[:, first :: len(offsets)] -= offset
        return tensors, values

    return pack


@pytest.mark.parametrize(
    ("bits", "writer", "by_word"),
    [
        (4, ["gptqmodel:2.2.0"], True),
        (2, "gptqmodel:0.9.9", True),
        (8, ["optimum:1.24.0", "gptqmodel:7.7.0"], True),
        (3, ["gptqmodel:6.0.3"], True),
        (3, ["gptqmodel:7.0.0"], False),
        (4, ["optimum:1.24.0", "auto_gptq:0.7.1"], False),
    ],
    ids=str,
)
def test_asymmetric_zeros_are_exact_whichever_way_their_writer_offset_them(tmp_path, bits, writer, by_word):
    config = GPTQ | {"bits": bits, "sym": False, "meta": {"quantizer": writer}}
    pack = as_gptqmodel_packs(bits) if by_word else gptq_packer(bits, 64)
    oracle = repack(save_floats(tmp_path), pack, quantization_config=config)
    assert_weights_equal(engine_for(tmp_path, **FLOATS), oracle)


def test_zeros_that_were_cached_as_offset_by_field_are_not_served_for_gptqmodel(tmp_path):
    oracle = repack(save_floats(tmp_path), as_gptqmodel_packs(4), quantization_config=GPTQ | {"sym": False})
    options = FLOATS | {"weight_cache_dir": str(tmp_path / "cache")}
    misread = engine_for(tmp_path, **options)
    assert not torch.allclose(loaded_weight(misread), oracle.get_submodule(DOWN).weight.data, atol=1e-3)
    edit_quantization(tmp_path, lambda config: config.update(meta={"quantizer": ["gptqmodel:2.2.0"]}))
    assert_weights_equal(engine := engine_for(tmp_path, **options), oracle)
    assert engine.card.fingerprint != misread.card.fingerprint


@pytest.mark.parametrize("change", [{"rotation": "hadamard"}, {"adapter": {"name": "lora", "rank": 8}}], ids=str)
def test_what_gptqmodel_would_apply_as_it_runs_is_refused(tmp_path, change):
    edit_json(save_floats(tmp_path) / "config.json", quantization_config=GPTQ | change)
    with pytest.raises(StartupError, match=f"{next(iter(change))} in quantization_config .* must be absent"):
        engine_for(tmp_path)


@pytest.mark.parametrize(
    ("file", "group", "named"),
    [
        ("gptq_model-4bit-64g.safetensors", 64, None),
        ("gptq_model-4bit--1g.bin", -1, None),
        ("vicuna-4bit.no-act.order.safetensors", 64, "vicuna-4bit.no-act.order"),
    ],
)
def test_weights_load_under_the_name_that_autogptq_gives_them(tmp_path, file, group, named):
    oracle = repack(save_floats(tmp_path), gptq_packer(4, group))
    settings = {"bits": 4, "group_size": group, "model_file_base_name": named}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    if file.endswith(".bin"):
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / file)
    (tmp_path / "model.safetensors").rename(tmp_path / ("other" if file.endswith(".bin") else file))
    assert_weights_equal(engine_for(tmp_path, **FLOATS), oracle)


def test_an_order_that_the_config_does_not_announce_works_alone_and_is_refused_on_two_ranks(tmp_path):
    oracle = repack(save_floats(tmp_path), gptq_packer(4, 64, "alike"), quantization_config=GPTQ)
    assert_matches_oracle(engine_for(tmp_path), oracle, PROMPTS, 3)
    with pytest.raises(StartupError, match=r"down_proj.g_idx .* must have desc_act"), two_ranks(tmp_path):
        pass


def test_moss_int4_keeps_its_head_order_and_does_not_wrap_zeros(tmp_path):
    pack = gptq_packer(4, 128, "alike", wraps=False)
    assert_serves(tmp_path, repack(tmp_path, pack, ARCHITECTURES["moss"](tmp_path), wbits=4), tolerance=0.01)


def test_awq_weights_are_the_packers(tmp_path):
    oracle = repack(save_floats(tmp_path), pack_awq, quantization_config=AWQ)
    assert_weights_equal(assert_serves(tmp_path, oracle), oracle)
    assert_runs_from_its_config(tmp_path)


def test_awq_divides_the_activation_by_its_scales(tmp_path):
    oracle = repack(save_floats(tmp_path, "gpt_neox"), pack_awq, quantization_config=AWQ)
    scales = torch.linspace(0.5, 2, 192)
    for layer in oracle.gpt_neox.layers:
        layer.mlp.act.register_forward_hook(lambda module, inputs, output: output / scales)
    stored = {f"gpt_neox.layers.{index}.mlp.act.scales": scales.clone() for index in range(2)}
    edit_tensors(tmp_path, lambda tensors: tensors | stored)
    assert_serves(tmp_path, oracle)


def pack_signed(weight, bits, maker):
    scales = (weight.abs().amax(1) / (2 ** (bits - 1) - 1)).half()
    levels = (weight / scales[:, None]).round().long()
    if maker == "baichuan":
        tensors = {"weight": words(levels, 4) if bits == 4 else levels.T.to(torch.int8), "scale": scales}
    else:
        stored = levels[:, ::2] * 16 + levels[:, 1::2] % 16 if bits == 4 else levels
        tensors = {"weight": stored.to(torch.int8), "weight_scale": scales}
    return tensors, levels * scales[:, None].float()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("maker", "name"), [("chatglm", "chatglm2"), ("baichuan", "baichuan2 7b")])
def test_what_chatglm_and_baichuan_quantize_themselves_equals_its_values_as_floats(tmp_path, maker, name, bits):
    def change(tensors, packed):
        for key in [key for key, each in tensors.items() if ".layers." in key and each.ndim == 2]:
            own, tensors[key] = pack_signed(tensors[key], bits, maker)
            tensors |= {key.replace("weight", kind): each.contiguous() for kind, each in own.items() if packed}
        return tensors

    scores = []
    for packed in (False, True):
        ARCHITECTURES[name](folder := tmp_path / str(packed))
        edit_tensors(folder, partial(change, packed=packed))
        edit_json(folder / "config.json", quantization_bit=bits * packed)
        with two_ranks(folder) as engine:
            [answer] = run(engine, request(PROMPTS[0], 1, prompt_logprobs=0))
        scores.append([score.logprob for score in answer.prompt_logprobs[1:]])
    assert (engine.card.quantization, scores[1]) == (f"chatglm {bits}-bit", pytest.approx(scores[0], abs=1e-3))


def save_as(folder, method):
    if method == "compressed":
        save_compressed(save_floats(folder), {"weights": INT8, "input_activations": STATIC})
    elif method in ("nf4", "int8"):
        save_bitsandbytes(save_floats(folder / "floats"), folder, **NF4 if method == "nf4" else {"load_in_8bit": True})
    else:
        pack, config = (gptq_packer(4, 64), GPTQ) if method == "gptq" else (pack_awq, AWQ)
        repack(save_floats(folder), pack, quantization_config=config)


@pytest.mark.parametrize(
    ("method", "kind", "change", "message"),
    [
        ("compressed", "weight_scale", lambda each: each * math.nan, "holds nan"),
        ("compressed", "input_scale", torch.zeros_like, "holds 0.0"),
        ("compressed", "weight", torch.Tensor.float, "is float32, not int8"),
        ("compressed", "input_scale", None, "is missing"),
        ("gptq", "scales", lambda each: each / 0, "holds inf"),
        ("gptq", "qweight", lambda each: each[1:], r"is \[23, 128\], not \[24, 128\]"),
        ("gptq", "g_idx", lambda each: each + 1, "names groups other than 0 to 2"),
        ("gptq", "g_idx", lambda each: torch.arange(192).int() % 2, "does not make groups of 64"),
        ("awq", "qzeros", lambda each: each.T.contiguous(), r"is \[16, 3\]"),
        ("nf4", "weight.nested_absmax", lambda each: each * math.nan, "holds nan"),
        ("nf4", "weight.quant_map", lambda each: each.flip(0), "is not the table of nf4"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda each: each[:9], "is not a JSON object"),
        ("int8", "SCB", None, "is missing"),
        ("int8", "weight_format", lambda each: each + 2, "names a GPU's tiling"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, method, kind, change, message):
    save_as(tmp_path, method)

    def edit(tensors):
        old = tensors.pop(f"{DOWN}.{kind}")
        return tensors | ({f"{DOWN}.{kind}": change(old)} if change else {})

    edit_tensors(tmp_path, edit)
    with pytest.raises(StartupError, match=f"layers.0.mlp.down_proj.{kind} {message}"):
        engine_for(tmp_path)


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("gptq", {"bits": 5}, "bits in quantization_config of config.json is 5"),
        ("gptq", {"bits": 8}, r"q_proj.qweight is \[16, 128\], not \[32, 128\]"),
        ("gptq", {"group_size": 0}, "group_size in .* is 0"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format in .* is 'marlin'"),
        ("gptq", {"dynamic": {"+:(": {}}}, r"dynamic in .* has '\(', which is no valid pattern"),
        ("gptq", {"dynamic": {".*up": {"bits": 5}}}, r"bits in \.\*up of dynamic of .* is 5"),
        ("gptq", {"quant_method": "auto-round", "packing_format": "mlx"}, "packing_format in .* is 'mlx'"),
        ("awq", {"version": "gemv"}, "version in .* is 'gemv'"),
        ("compressed", {"format": "marlin-24"}, "format in .* is 'marlin-24"),
        ("compressed", {"ignore": ["re:("]}, "ignore in .* valid patterns"),
        ("compressed", {"ignore": ["re:.*"]}, "q_proj.weight_scale belongs to none"),
        (
            "compressed",
            {"config_groups": {"one": {"targets": ["Linear"], "weights": FP8 | {"num_bits": 6}}}},
            "num_bits in .* describes model.layers.0.self_attn.q_proj.weight, is 6",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_be_followed_is_refused_by_key(tmp_path, method, change, message):
    save_as(tmp_path, method)
    edit_quantization(tmp_path, lambda config: config.update(change))
    with pytest.raises(StartupError, match=message):
        engine_for(tmp_path)


def test_a_transformers_module_refuses_stored_quantization_and_static_scales_by_name(tmp_path):
    ARCHITECTURES["phi"](tmp_path)
    with pytest.raises(StartupError, match=r"'phi' .* cannot take static scales"):
        engine_for(tmp_path, quantize="w8a8", activation_rounding="static", load_format="dummy")
    edit_json(tmp_path / "config.json", quantization_config=GPTQ)
    with pytest.raises(StartupError, match=r"'phi' .* cannot take a quantized checkpoint \(gptq 4-bit\)"):
        engine_for(tmp_path)
