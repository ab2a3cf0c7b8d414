"""FP8, MXFP4 and NVFP4 checkpoints give the values that their libraries restore, or are refused by name."""

import json
import math
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.support.architectures import MAMBA, QWEN_EXPERTS
from tests.support.checkpoints import edit_json, edit_tensors, load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, request, run
from tests.support.float_formats import (
    BLOCKS,
    FORMATS,
    FP4,
    MODELOPT,
    MXFP4,
    NVFP4,
    STATIC,
    compressed,
    pack_fp4,
    pack_fp8,
    pack_modelopt,
    pack_static,
    save_as,
    save_family,
    save_gpt_oss,
)
from tests.support.quantized import (
    EVEN_SIZES,
    FLOATS,
    PROMPTS,
    assert_serves,
    edit_quantization,
    estimate,
    fetch,
    repack,
    repack_files,
    save_floats,
)
from tests.worker.weights.test_fuzzed_files import fuzz, serve
from tokenloom.errors import StartupError
from tokenloom_worker.weights.containers import safetensors_file
from tokenloom_worker.weights.formats.registry import find_scheme
from tokenloom_worker.weights.formats.storage import Settings

DOWN, E4M3 = "model.layers.0.mlp.down_proj", torch.float8_e4m3fn


def assert_generates(folder, **options):
    [answer] = run(engine_for(folder, threads=1, **options), request(PROMPTS[0], 2, logprobs=0))
    assert [math.isfinite(score.logprob) for score in answer.logprobs] == [True] * 2
    return answer


@pytest.mark.parametrize(
    "name",
    [name if name in ("fp8 in blocks", "nvfp4") else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS],
)
def test_weights_are_the_librarys_on_one_rank_and_two_and_from_the_cache(tmp_path, name):
    oracle, cached = save_as(tmp_path, name), {"weight_cache_dir": str(tmp_path / "cache")}
    assert_serves(tmp_path, oracle, **cached)
    assert_matches_oracle(engine_for(tmp_path, **FLOATS, **cached), oracle, PROMPTS, 2)
    assert_matches_oracle(engine_for(tmp_path, dtype="float16", threads=1), oracle, PROMPTS, 2, tolerance=1)
    (tmp_path / "model.safetensors").unlink()
    assert_generates(tmp_path, load_format="dummy")


def test_gptqmodels_fp8_scales_divide(tmp_path):
    def pack(weight):
        scales = 448 / weight.abs().amax(1)
        codes = (weight * scales[:, None]).to(E4M3)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() / scales[:, None]

    config = {"quant_method": "fp8", "weight_scale_method": "row", "weight_scale_semantics": "inverse"}
    oracle = repack(save_floats(tmp_path), pack, quantization_config=config)
    assert_matches_oracle(engine_for(tmp_path, **FLOATS), oracle, PROMPTS, 2)


@pytest.mark.parametrize("kinds", [("weight_scale", "input_scale"), ("weight_scale_inv", "activation_scale")], ids=str)
def test_static_fp8_activations_take_the_stored_scale(tmp_path, kinds):
    pack = partial(pack_static, kind=kinds[0], input_kind=kinds[1])
    weight = repack(save_floats(tmp_path), pack, quantization_config=STATIC).get_submodule(DOWN).weight.data
    x = torch.randn(5, 192, generator=torch.Generator().manual_seed(0)) * 4  # some are past the range
    expected = (x / 0.02).clamp(-448, 448).to(E4M3).float() * 0.02 @ weight.T
    assert (expected - x @ weight.T).abs().max() > 0.3
    on_request = engine_for(tmp_path, activation_rounding="static", threads=1).runner.stage.decoder
    for network in (fetch(tmp_path, fast_roundings=[E4M3]).network, on_request):
        torch.testing.assert_close(network.layers[0].weights.matrices["mlp_out"].apply(x), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
def test_a_file_may_mix_fp8_into_nvfp4(tmp_path, dialect):
    four = pack_modelopt if dialect == "modelopt" else pack_fp4
    oracle = repack_files(save_floats(tmp_path), lambda name: four if ".mlp." in name else pack_static)
    if dialect == "modelopt":
        algorithms = {"self_attn": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "NVFP4", "group_size": 16}}
        layers = {f"model.layers.{index}.{part}": own for index in range(2) for part, own in algorithms.items()}
        config = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        eight = {"targets": ["re:.*self_attn"], "weights": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
        config = compressed("mixed-precision", eight=eight, four={"targets": ["Linear"], "weights": FP4})
        edit_json(tmp_path / "config.json", quantization_config=config)
    assert assert_serves(tmp_path, oracle).card.quantization == f"{dialect} fp8 nvfp4"


def test_modelopts_awq_multiplies_the_inputs_first(tmp_path):
    def pack(weight):
        factors = torch.linspace(0.5, 2, weight.shape[1])
        tensors, values = pack_modelopt(weight / factors)
        return tensors | {"pre_quant_scale": factors}, values * factors

    oracle = repack(save_floats(tmp_path), pack, quantization_config=MODELOPT | {"quant_algo": "NVFP4_AWQ"})
    assert_matches_oracle(engine_for(tmp_path, **FLOATS), oracle, PROMPTS, 2)


IN_CI = [("deepseek_v3", "ue8m0"), ("qwen3_next", "mxfp4")]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        pytest.param(family, name, marks=[] if (family, name) in IN_CI else pytest.mark.slow)
        for family in ("deepseek_v3", "qwen3_next")
        for name in FORMATS
    ],
)
def test_experts_latent_attention_and_recurrent_layers_take_every_format(tmp_path, caplog, family, name):
    assert_serves(tmp_path, save_family(tmp_path, family, name), tolerance=3e-3)
    assert "runs all its experts" not in caplog.text


@pytest.mark.parametrize("width", [128, 96], ids=["whole blocks", "a block has rows of the gate and of the other"])
def test_a_stack_of_fp8_experts_loads_as_transformers_holds_it(tmp_path, width):
    oracle = load_oracle(save_tiny(tmp_path, "qwen3_moe", **QWEN_EXPERTS | {"moe_intermediate_size": width}))
    stored = {name: each.clone() for name, each in oracle.state_dict().items()}
    for name, stack in oracle.named_parameters():
        if stack.ndim == 3:
            tensors, stack.data = pack_fp8(stack.data * torch.linspace(0.2, 1, stack.shape[1])[:, None], (128, 32))
            stored |= {name: tensors["weight"].contiguous(), f"{name}_scale_inv": tensors["weight_scale_inv"]}
            stored[f"{name}_activation_scale"] = torch.ones(len(stack))
    edit_tensors(tmp_path, lambda _: stored)
    edit_json(tmp_path / "config.json", quantization_config=BLOCKS | {"weight_block_size": [128, 32]})
    assert_matches_oracle(engine_for(tmp_path, **FLOATS), oracle, PROMPTS, 2)


@pytest.mark.slow
def test_granites_stacks_take_a_scale_for_each_output_beside_quantized_mamba(tmp_path):
    def pack(weight):
        scales = weight.abs().amax(-1, keepdim=True) / 448
        codes = (weight / scales).to(E4M3)
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales

    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    oracle = repack_files(
        save_tiny(tmp_path, "granitemoehybrid", **MAMBA, num_local_experts=3),
        lambda name: None if name.endswith("router.layer") else pack,
        quantization_config=compressed("float-quantized", all=group),
    )
    assert load_file(tmp_path / "model.safetensors")["model.layers.0.block_sparse_moe.input_linear.weight"].ndim == 3
    assert_serves(tmp_path, oracle)


@pytest.mark.parametrize("family", ["mixtral", "granitemoehybrid"])
def test_experts_may_have_the_names_that_quantizers_give_a_stacks_parts(tmp_path, family):
    oracle = load_oracle(save_tiny(tmp_path, family, **EVEN_SIZES[family]))
    stored = {name: each.clone() for name, each in oracle.state_dict().items() if ".experts." not in name}
    for name, stack in oracle.named_parameters():
        block, _, kind = name.partition(".experts.")
        parts = kind.split("_")[:-1]
        for expert, both in enumerate(stack.data if kind else ()):
            for part, weight in zip(parts, both.chunk(len(parts)), strict=True):
                tensors, weight[:] = pack_static(weight)
                stored |= {f"{block}.experts.{expert}.{part}_proj.{own}": each for own, each in tensors.items()}
    edit_tensors(tmp_path, lambda _: stored)
    edit_json(tmp_path / "config.json", quantization_config=STATIC)
    assert_matches_oracle(engine_for(tmp_path, **FLOATS), oracle, PROMPTS, 2)


def test_gpt_oss_serves_its_experts_in_mxfp4(tmp_path):
    assert assert_serves(tmp_path, save_gpt_oss(tmp_path)).card.quantization == "mxfp4"
    assert [(coding.bits, coding.levels) for coding in estimate(tmp_path).codings] == [(4, "e2m1")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda each: each[:, :, :1].contiguous(), r"experts.0.down_proj.weight_scale is \[96, 1\], not \[96, 2\]"),
        (lambda each: each[:4].contiguous(), r"experts.4.down_proj.weight_scale is missing"),
        (lambda each: each | 255, "experts.0.down_proj.weight_scale holds the exponent 255"),
    ],
    ids=["too few groups", "too few experts", "nan"],
)
def test_bad_scales_of_a_stack_are_refused_by_name(tmp_path, change, message):
    save_gpt_oss(tmp_path)
    name = "model.layers.0.mlp.experts.down_proj_scales"
    edit_tensors(tmp_path, lambda tensors: tensors | {name: change(tensors[name])})
    with pytest.raises(StartupError, match=message):
        engine_for(tmp_path)


def with_nan(tensor):
    return (tensor.view(torch.uint8) | 127).view(E4M3)


@pytest.mark.parametrize(
    ("name", "kind", "change", "message"),
    [
        ("fp8 in blocks", "weight_scale_inv", None, "is missing"),
        ("fp8 in blocks", "weight_scale_inv", lambda each: each.T.contiguous(), r"is \[2, 1\], not \[1, 2\]"),
        ("fp8 in blocks", "weight", lambda each: each.to(torch.float8_e5m2), "is F8_E5M2, not float8_e4m3fn"),
        ("fp8 in blocks", "weight", torch.Tensor.bfloat16, "is bfloat16, not float8_e4m3fn"),
        ("fp8 in blocks", "weight", with_nan, "holds NaN"),
        ("nvfp4", "weight_global_scale", torch.zeros_like, "holds 0.0"),
        ("nvfp4", "weight_scale", with_nan, "holds NaN"),
        ("modelopt", "weight_scale_2", None, "is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, name, kind, change, message):
    save_as(tmp_path, name)

    def edit(tensors):
        old = tensors.pop(f"{DOWN}.{kind}")
        return tensors | ({f"{DOWN}.{kind}": change(old)} if change else {})

    edit_tensors(tmp_path, edit)
    with pytest.raises(StartupError, match=f"layers.0.mlp.down_proj.{kind} {message}"):
        engine_for(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("fp8 in blocks", {"fmt": "e5m2"}, "fmt in quantization_config of config.json is 'e5m2'"),
        ("fp8 in blocks", {"weight_block_size": [128]}, "weight_block_size in .* two positive whole numbers"),
        ("fp8 in blocks", {"weight_block_size": [64, 64]}, r"weight_scale_inv is \[1, 1\], not \[2, 2\]"),
        ("modelopt", {"quant_algo": "W4A8_AWQ"}, "quant_algo in .* is 'W4A8_AWQ'"),
        ("modelopt", {"quant_algo": "FP8"}, r"q_proj.weight is \[128, 64\], not \[128, 128\]"),
        ("modelopt", NVFP4, "q_proj.weight_packed is missing"),
        ("nvfp4", MXFP4, r"q_proj.weight_scale is \[128, 8\], not \[128, 4\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mislabelled_checkpoint_is_refused_with_the_cause(tmp_path, name, change, message):
    save_as(tmp_path, name)
    edit_quantization(tmp_path, lambda config: config.update(change))
    with pytest.raises(StartupError, match=message):
        engine_for(tmp_path)


def test_quantized_tensors_without_their_config_are_refused_with_the_cause(tmp_path):
    save_as(tmp_path, "fp8 in blocks")
    edit_json(tmp_path / "config.json", drop=["quantization_config"])
    with pytest.raises(StartupError, match=r"holds quantized tensors, such as .*, but .* has no quantization_config"):
        engine_for(tmp_path)


def test_a_multimodal_config_may_keep_its_quantization_in_text_config():
    config = Settings({"text_config": {"quantization_config": BLOCKS}}, "config.json")
    assert find_scheme(config, None).name == "fp8 in blocks of 128x128"


@pytest.mark.slow
@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("name", ["fp8 in blocks", "modelopt", "gpt-oss"])
def test_a_damaged_checkpoint_serves_or_is_refused(tmp_path, name, file):
    save_gpt_oss(tmp_path) if name == "gpt-oss" else save_as(tmp_path, name)
    fuzz(tmp_path / file, lambda: serve(tmp_path, max_model_len=64), 12)


def test_a_file_of_many_experts_has_its_header_read_a_few_times_and_not_for_each_tensor(tmp_path, monkeypatch):
    oracle, opened = load_oracle(save_tiny(tmp_path, "qwen3_moe", **QWEN_EXPERTS)), []
    real = safetensors_file.safe_open
    monkeypatch.setattr(safetensors_file, "_MANY_TENSORS", 50)
    monkeypatch.setattr(safetensors_file, "safe_open", lambda *a, **k: opened.append(a) or real(*a, **k))
    assert_matches_oracle(engine_for(tmp_path, **FLOATS), oracle, PROMPTS, 2)
    assert len(opened) < 10
