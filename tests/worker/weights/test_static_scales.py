"""Stored steps of activations and of the KV cache: compressed-tensors' tensors, and PaddleNLP's files."""

import codecs
import json
import math

import pytest
import torch

from tests.support.architectures import ARCHITECTURES
from tests.support.checkpoints import edit_json, edit_tensors, load_oracle
from tests.support.engines import assert_matches_oracle, engine_for, request, run
from tests.support.quantized import PROMPTS, estimate, fetch, layer_linears, save_floats
from tests.support.threaded_ranks import two_ranks
from tokenloom.errors import StartupError
from tokenloom_worker.ops.interface import CacheKind
from tokenloom_worker.parallel.split import Split

A8W8C8 = {"quantize": "w8a8", "kv_cache_dtype": "int8", "quantize_head": "none", "quantize_embeddings": "none"}
KEY, DOWN = "llama.layers.1.self_attn.cachek_matmul.activation_quanter", "llama.layers.1.mlp.down_proj"


def store_cache_scales(folder, attention, keys, values):
    scales = {
        f"{attention.format(index)}.{part}_scale": each.clone()
        for index in range(2)
        for part, each in zip("kv", (keys, values), strict=True)
    }
    edit_tensors(folder, lambda tensors: tensors | scales)
    scheme = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
    config = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": scheme}
    edit_json(folder / "config.json", quantization_config=config)


@pytest.mark.parametrize("shape", [(), (1,), (2, 1, 1), (2, 1, 32)])
def test_each_rank_gets_its_own_heads_steps(tmp_path, shape):
    keys = (torch.arange(math.prod(shape)) + 1.0).view(shape)
    store_cache_scales(save_floats(tmp_path), "model.layers.{}.self_attn", keys, keys / 2)
    expected = torch.stack([keys.expand(2, 1, 32), keys.expand(2, 1, 32) / 2])[:, :, 0]
    assert torch.equal(fetch(tmp_path, kv_cache_dtype="int8").kv_scales[1], expected)
    last = fetch(tmp_path, Split(4, 2, 6), kv_cache_dtype="fp8").kv_scales
    assert list(last) == [1]
    torch.testing.assert_close(last[1], expected[:, 1:] * 127 / 448)
    kinds = [
        estimate(tmp_path, bare=True, kv_cache_dtype="int8", kv_cache_scales=each).cache for each in ("auto", "dynamic")
    ]
    assert kinds == [CacheKind(torch.int8, static=True), CacheKind(torch.int8)]


def test_steps_by_channel_follow_the_shuffle_of_interleaved_rotation(tmp_path):
    """One rotating pair of every key is 100 times the others, and its queries' as much less. So are its steps."""
    oracle, gains = ARCHITECTURES["chatglm2"](tmp_path), torch.ones(16)
    gains[2:4] = 100

    def change(tensors):
        factors = torch.cat([(1 / gains).repeat(6), gains.repeat(2), torch.ones(32)])
        return tensors | {
            name: (each.t() * factors).t().contiguous() for name, each in tensors.items() if "query_key" in name
        }

    edit_tensors(tmp_path, change)
    attention = "transformer.encoder.layers.{}.self_attention"
    store_cache_scales(tmp_path, attention, gains.repeat(2, 1, 1) * 9 / 127, torch.tensor([9 / 127]))
    assert_matches_oracle(engine_for(tmp_path, kv_cache_dtype="int8"), oracle, PROMPTS, 3, tolerance=0.5)


@pytest.mark.parametrize(
    ("keys", "message"), [(torch.tensor([math.nan]), "holds nan"), (torch.ones(3, 1, 1), r"is \[3, 1, 1\]")]
)
def test_bad_cache_scales_are_refused_by_name(tmp_path, keys, message):
    store_cache_scales(save_floats(tmp_path), "model.layers.{}.self_attn", keys, torch.ones(1))
    with pytest.raises(StartupError, match=f"layers.0.self_attn.k_scale {message}"):
        engine_for(tmp_path, kv_cache_dtype="int8")


def paddle_scales(oracle):
    """The three files' content. The cache's lists have an entry for each query head."""
    weights = {name.replace("model.", "llama."): each.weight.data for name, each in layer_linears(oracle).items()}
    inputs = {"q_proj": 5.0, "o_proj": 9.0, "gate_proj": 6.0, "down_proj": 40.0}
    return {
        "act_scales": {
            f"{name}.activation_quanter": inputs[kind] for name in weights if (kind := name.split(".")[-1]) in inputs
        },
        "weight_scales": {f"{name}.weight_quanter": each.abs().amax(1).tolist() for name, each in weights.items()},
        "cachekv_scales": {
            f"llama.layers.{index}.self_attn.cache{part}_matmul.activation_quanter": [top, top, top + 1, top + 1]
            for index in range(2)
            for part, top in (("k", 10.0), ("v", 12.0))
        },
    }


def write_scales(folder, files, suffix=""):
    for stem, content in files.items():
        (folder / f"{stem}{suffix}.json").write_text(json.dumps(content))


@pytest.fixture
def scaled(tmp_path):
    oracle = load_oracle(save_floats(tmp_path))
    write_scales(tmp_path, files := paddle_scales(oracle))
    return tmp_path, oracle, files


def paddle_product(x, weight, top):
    tops = weight.abs().amax(1)
    return (127 * x / top).round().clamp(-127, 127) @ (127 * weight / tops[:, None]).round().T * top * tops / 127**2


def test_paddles_files_give_its_arithmetic(scaled):
    folder, oracle, _ = scaled
    fetched, x = fetch(folder, **A8W8C8), torch.randn(3, 128, generator=torch.Generator().manual_seed(0)) * 3
    attention = oracle.model.layers[1].self_attn
    weight = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]).detach()
    torch.testing.assert_close(
        fetched.network.layers[1].weights.matrices["qkv"].apply(x), paddle_product(x, weight, 5.0), rtol=0, atol=1e-3
    )
    torch.testing.assert_close(fetched.kv_scales[1][:, :, 0] * 127, torch.tensor([[10.0, 11], [12, 13]]))
    card = engine_for(folder, **A8W8C8).card
    assert (card.quantization, card.kv_cache_dtype) == ("w8a8 static", "int8")


def test_files_for_one_card_and_for_each_rank_give_the_same_answer(scaled):
    folder, _, files = scaled
    asked = request(PROMPTS[0], 3, temperature=0, logprobs=0)
    with two_ranks(folder, **A8W8C8) as engine:
        expected = run(engine, asked)

    def part(key, values, rank):
        whole = isinstance(values, float) or "o_proj" in key or "down_proj" in key
        return values if whole else values[len(values) // 2 * rank :][: len(values) // 2]

    (apart := folder / "ranks").mkdir()
    for rank in range(2):
        own = {stem: {key: part(key, values, rank) for key, values in each.items()} for stem, each in files.items()}
        write_scales(apart, own, f"_{rank}")
    with two_ranks(folder, scales_dir=str(apart), **A8W8C8) as engine:
        assert run(engine, asked) == expected
    with pytest.raises(StartupError, match="are for a --tensor-parallel-size over 1"):
        engine_for(folder, scales_dir=str(apart), **A8W8C8)


def test_paddles_own_checkpoint_loads_with_its_levels_shift_and_smoothing(scaled):
    folder, oracle, _ = scaled
    generator = torch.Generator().manual_seed(0)
    shift, smooth, bias, x = (torch.rand(size, generator=generator) + 0.5 for size in (192, 192, 128, (3, 192)))
    before = fetch(folder, **A8W8C8).network

    def change(tensors):
        for name in layer_linears(oracle):
            weight = tensors[f"{name}.weight"]
            tensors[f"{name}.weight"] = (127 * weight / weight.abs().amax(1, keepdim=True)).round()
        turned = {name: each.t() if "embed" not in name else each for name, each in tensors.items()}
        extras = {f"{DOWN}.shift_bias": shift, f"{DOWN}.smooth_weight": smooth, f"{DOWN}.layer.bias": bias}
        extras["llama.layers.1.input_layernorm.bias"] = bias.clone()
        return {name.replace("model.", "llama."): each.contiguous() for name, each in turned.items()} | extras

    edit_tensors(folder, change)
    edit_json(folder / "config.json", quantization_config={"quant_type": "a8w8c8", "shift": True})
    network = fetch(folder, quantize_head="none").network
    expected = paddle_product((x + shift) * smooth, oracle.model.layers[1].mlp.down_proj.weight.data, 40.0) + bias
    torch.testing.assert_close(network.layers[1].weights.matrices["mlp_out"].apply(x), expected, rtol=0, atol=1e-3)
    assert torch.equal(network.layers[1].weights.norms["attention_norm"].bias, bias)
    assert torch.equal(network.logits(x[:, :128]), before.logits(x[:, :128]))


def test_a_module_with_neither_scale_stays_floats(scaled):
    folder, oracle, files = scaled
    del files["act_scales"][f"{DOWN}.activation_quanter"]
    files["weight_scales"][f"{DOWN}.weight_quanter"] = [-1] * 128
    write_scales(folder, files)
    layers = fetch(folder, **A8W8C8).network.layers
    same = [
        torch.equal(
            layers[n].weights.matrices["mlp_out"].apply(torch.eye(192)).T, oracle.model.layers[n].mlp.down_proj.weight
        )
        for n in range(2)
    ]
    assert same == [False, True]


def test_other_scales_give_another_fingerprint_and_another_encoding_does_not(scaled):
    folder, _, files = scaled
    seen = [engine_for(folder, **A8W8C8).card.fingerprint]
    for stem, content in files.items():
        (folder / f"{stem}.json").write_bytes(codecs.BOM_UTF8 + json.dumps(content, indent=2).encode())
    assert engine_for(folder, **A8W8C8).card.fingerprint == seen[0]
    for content in files.values():
        key = next(iter(content))
        content[key] = (torch.tensor(content[key]) * 2).tolist()
        write_scales(folder, files)
        seen.append(engine_for(folder, **A8W8C8).card.fingerprint)
    assert len(set(seen)) == 4


@pytest.mark.parametrize(
    ("stem", "key", "value", "message"),
    [
        ("act_scales", f"{DOWN}.activation_quanter", -1, "act_scales.json has no scale for layers.1.mlp.down_proj"),
        ("act_scales", f"{DOWN}.activation_quanter", "wide", "must be a number"),
        ("weight_scales", f"{DOWN}.weight_quanter", [1.0] * 5, "has 5 scales, not 128"),
        ("weight_scales", f"{DOWN}.weight_quanter", [math.nan] * 128, "down_proj.weight_quanter in .* holds nan"),
        ("cachekv_scales", KEY, [0, 0, 1, 1], "holds 0.0"),
        ("cachekv_scales", KEY, -1, "no scale for layers.1.self_attn.cachek_matmul"),
        *((stem, None, None, f"has no {stem}.json") for stem in ("act_scales", "weight_scales", "cachekv_scales")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_missing_or_bad_scales_are_an_error_with_real_weights(scaled, stem, key, value, message):
    folder, _, files = scaled
    write_scales(folder, {stem: files[stem] | {key: value}}) if key else (folder / f"{stem}.json").unlink()
    with pytest.raises(StartupError, match=message):
        fetch(folder, activation_rounding="static", kv_cache_scales="static", **A8W8C8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8", "activation_rounding": "static"}, "has no static scale"),
        ({"kv_cache_scales": "static"}, "needs a --kv-cache-dtype"),
        ({"scales_dir": "."}, "nothing there is used"),
        ({"scales_dir": "no/such", "quantize": "w8a8"}, "is not a folder"),
    ],
)
def test_options_that_ask_for_scales_in_vain_are_refused(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        fetch(tiny, **options)
