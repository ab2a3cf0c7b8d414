"""What `tokenloom quantize` writes, as transformers reads it and as we do."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

from tests.support.architectures import (
    ARCHITECTURES,
    FALCON,
    GEMMA_4_FROM_KEYS,
    GEMMA_4_SHARING,
    GPT,
    GROUPED,
    OPT,
    SIZES,
)
from tests.support.calibrating import calibrate, prose
from tests.support.checkpoints import edit_json, edit_tensors, load_oracle, oracle_logprobs, save_tiny
from tests.support.engines import engine_for, request, run
from tests.support.tokenizers import byte_level
from tests.support.vision import save_vision
from tokenloom.errors import StartupError
from tokenloom_worker.calibration import output

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

STORED = Path(__file__).parents[2] / "stored/quantize-1"
PROMPT = byte_level().encode(prose(24, seed=1)).ids[:90]


def scores(folder, **options):
    [answer] = run(engine_for(folder, **options), request(PROMPT, 1, prompt_logprobs=0))
    return torch.tensor([each.logprob for each in answer.prompt_logprobs[1:]], dtype=torch.float64)


def their_scores(folder, dequantize=False):
    """With `dequantize`, only the weights stay rounded."""
    options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if dequantize else {}
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    return oracle_logprobs(oracle, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]


def save_gentle(folder, family, **options):
    """Weights that do not blow rounding errors up, so that a misplaced scale stands out."""
    save_tiny(folder, family, **options)
    edit_tensors(folder, lambda old: {name: each * 0.4 if each.ndim == 2 else each for name, each in old.items()})
    return folder


def save_renamed(folder):
    """As early GPTQ files are, whose config.json says nothing of it."""
    save_tiny(folder, "llama")
    edit_tensors(folder, lambda old: {name.replace("proj.weight", "proj.qweight"): each for name, each in old.items()})


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """A Llama in which a few channels of each norm, and of keys, are far larger than the rest, to no effect."""

    def amplify(tensors):
        for layer in (f"model.layers.{index}." for index in range(2)):
            for norm, readers in (("input", ["q", "k", "v"]), ("post_attention", ["gate", "up"])):
                tensors[f"{layer}{norm}_layernorm.weight"][::32] *= 64
                for reader in readers:
                    tensors[f"{layer}{'mlp' if len(reader) > 1 else 'self_attn'}.{reader}_proj.weight"][:, ::32] /= 64
            tensors[f"{layer}self_attn.k_proj.weight"][::8] *= 64
            tensors[f"{layer}self_attn.q_proj.weight"][::8] /= 64
        return tensors

    folder = save_gentle(tmp_path_factory.mktemp("loud"), "llama", intermediate_size=160)
    edit_tensors(folder, amplify)
    return folder


@pytest.mark.parametrize(
    ("scheme", "kv_scales", "between", "lost"),
    [
        ("w8a16", None, 1e-4, 0.01),
        ("w4a16", None, 1e-4, 0.1),
        ("w8a8", None, 0.02, 0.02),
        ("w8a8-static", "int8", 0.02, 0.03),
        ("w8a16", "fp8", 0.002, 0.03),
        ("fp8", None, 0.08, 0.08),
    ],
)
def test_transformers_reads_each_scheme_as_we_do(loud, tmp_path, scheme, kv_scales, between, lost):
    calibrate(loud, out := tmp_path / "out", scheme=scheme, kv_scales=kv_scales)
    ours = scores(out, kv_cache_dtype=kv_scales or "auto")
    assert (ours - their_scores(out)).abs().mean() < between
    weights_alone = scores(out, activation_rounding="off")
    torch.testing.assert_close(weights_alone, their_scores(out, dequantize=True), rtol=0, atol=1e-4)
    assert 0 < (ours - their_scores(loud)).abs().mean() < lost


@pytest.mark.parametrize(
    ("family", "options", "kv_scales"),
    [
        ("qwen3", GROUPED | {"head_dim": 24, "attention_bias": True, "tie_word_embeddings": True}, "int8"),
        ("opt", OPT | {"word_embed_proj_dim": 40, "do_layer_norm_before": False}, "int8"),
        ("gpt_neox", {}, None),
        ("gemma2", GROUPED | {"head_dim": 24, "attn_logit_softcapping": None}, None),
        ("qwen3_moe", GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, None),
        (
            "gemma4_text",
            GEMMA_4_SHARING | GEMMA_4_FROM_KEYS | {"num_hidden_layers": 2, "num_kv_shared_layers": 0},
            None,
        ),
        ("bloom", SIZES, None),
        ("falcon", FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}, None),
        ("gpt_bigcode", GPT, None),
        ("codegen", GPT | {"rotary_dim": 8}, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_transformers_reads_each_layout_as_we_do(tmp_path, family, options, kv_scales):
    model = save_gentle(tmp_path / "model", family, **options)
    calibrate(model, out := tmp_path / "out", scheme="w8a16", kv_scales=kv_scales)
    ours = scores(out, kv_cache_dtype=kv_scales or "auto")
    # These two classes look for a plain weight before compressed-tensors has unpacked it.
    assert (ours - their_scores(out, dequantize=family in ("falcon", "gpt_bigcode"))).abs().mean() < 0.002
    assert (ours - their_scores(model)).abs().mean() < 0.03


@pytest.mark.parametrize(
    ("scheme", "at_load"),
    [({"scheme": "w4a16"}, {"quantize": "nf4"}), ({"kv_scales": "int8"}, {"quantize": "w8a8"})],
)
def test_calibration_beats_rounding_at_load(loud, tmp_path, scheme, at_load):
    calibrate(loud, tmp_path / "out", **scheme)
    cache = {"kv_cache_dtype": scheme.get("kv_scales", "auto")}
    original, plain = scores(loud), scores(loud, **at_load, **cache, quantize_head="none", quantize_embeddings="none")
    assert (scores(tmp_path / "out", **cache) - original).abs().mean() < (plain - original).abs().mean() / 3


def test_the_report_is_what_transformers_measures_on_the_held_out_record(loud, tmp_path):
    records = [prose(15, seed) for seed in range(2)]
    (text := tmp_path / "two.jsonl").write_text("\n".join(map(json.dumps, records)))
    report = calibrate(loud, out := tmp_path / "out", text=text, scheme="w4a16", window=200)
    [tokens] = (ids for each in records if len(ids := byte_level().encode(each).ids) == report.scored_tokens + 1)
    before, after = (oracle_logprobs(load_oracle(each), tokens) for each in (loud, out))
    perplexities = [float(functional.nll_loss(each, torch.tensor(tokens[1:])).exp()) for each in (before, after)]
    divergence = float(functional.kl_div(after, before, log_target=True, reduction="batchmean"))
    quality = report.quality
    assert [quality.original_perplexity, quality.perplexity] == pytest.approx(perplexities, rel=1e-4)
    assert quality.divergence == pytest.approx(divergence, rel=1e-2)
    assert quality.agreement == pytest.approx(float((before.argmax(1) == after.argmax(1)).float().mean()))
    assert report.bytes_after == (out / "model.safetensors").stat().st_size < report.bytes_before / 2


def test_pickled_16_bit_weights_with_bare_names_become_shards_beside_the_models_other_files(tmp_path, monkeypatch):
    model = save_gentle(tmp_path / "model", "llama")
    tensors = {
        name.removeprefix("model."): each.half() for name, each in load_file(model / "model.safetensors").items()
    }
    torch.save(tensors | {"step": torch.tensor(7)}, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    edit_json(model / "config.json", auto_map={"AutoModel": "modeling.Model"})
    (model / "modeling.py").write_text("from .layers import Layer\n")
    (model / "layers.py").write_text("from .modeling import Model\n")
    monkeypatch.setattr(output, "SHARD_BYTES", 200_000)
    calibrate(model, out := tmp_path / "out")
    shards = {"model.safetensors.index.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
    copied = {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "modeling.py", "layers.py"}
    assert {path.name for path in out.iterdir()} == {"config.json", *shards, *copied}
    assert all((out / name).read_bytes() == (model / name).read_bytes() for name in copied)
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert (scores(out) - scores(model)).abs().mean() < 0.03


def test_a_model_with_an_open_prompt_is_scored_only_where_it_cannot_see_ahead(tmp_path):
    ARCHITECTURES["chatglm1"](model := tmp_path / "model")
    rule = json.loads((model / "config.json").read_text())
    definition = json.loads((model / "tokenizer.json").read_text())
    definition["post_processor"]["single"].reverse()
    marks = {"ids": [rule["gmask_token_id"], rule["bos_token_id"]], "tokens": ["[gMASK]", "<sop>"]}
    definition["post_processor"]["special_tokens"]["<s>"] |= marks
    (model / "tokenizer.json").write_text(json.dumps(definition))
    report = calibrate(model, tmp_path / "out", scheme="w8a16", held_out_tokens=96)
    assert report.scored_tokens == 47
    assert report.quality.divergence < 0.01


@pytest.mark.parametrize(
    ("save", "options", "error"),
    [
        (ARCHITECTURES["gpt2"], {}, "gpt2 keeps its weights in Conv1D"),
        (ARCHITECTURES["phi"], {}, "phi has no family"),
        (ARCHITECTURES["lfm2"], {}, "lfm2 has layers that are recurrent"),
        (lambda folder: save_vision(folder, "llava"), {}, "llava takes images"),
        (ARCHITECTURES["bloom"], {"kv_scales": "int8"}, "--kv-scales cannot be written for bloom"),
        (ARCHITECTURES["gemma4_unified"], {"kv_scales": "int8"}, "its layers differ in their heads"),
        (ARCHITECTURES["llama"], {"scheme": "w4a16"}, "96 and 136 inputs, which groups of 32 do not divide"),
        (ARCHITECTURES["llama"], {"group_size": 32}, "--group-size is for --scheme w4a16"),
        (save_renamed, {}, r"has no layers\.0\.self_attn\.q_proj\.weight"),
        (ARCHITECTURES["granitemoe"], {}, "keeps all the experts of a layer in one tensor"),
        (lambda folder: shutil.copytree(STORED / "w4a16", folder), {}, "is quantized already"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name(tmp_path, save, options, error):
    save(tmp_path / "model")
    with pytest.raises(StartupError, match=error):
        calibrate(tmp_path / "model", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    edit_tensors(model := save_tiny(tmp_path / "model", "llama"), lambda old: old | {name: old[name] / 0})
    with pytest.raises(StartupError, match=r"layers\.1\.mlp\.down_proj are not finite"):
        calibrate(model, tmp_path / "out")


@pytest.mark.parametrize(("name", "cache"), [("w4a16", "auto"), ("w8a8-static", "int8"), ("fp8", "auto")])
def test_checkpoints_of_the_first_release_still_give_the_scores_that_transformers_gave(name, cache):
    expected = json.loads((STORED / "scores.json").read_text())
    engine = engine_for(STORED / name, kv_cache_dtype=cache, dtype="float32")
    [answer] = run(engine, request(expected["tokens"], 1, prompt_logprobs=0))
    found = torch.tensor([each.logprob for each in answer.prompt_logprobs[1:]])
    assert (found - torch.tensor(expected[name])).abs().mean() < 0.005
