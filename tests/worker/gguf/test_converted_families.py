"""A tiny checkpoint of every family that llama.cpp converts, through its converter, against transformers.

GGUF has no keys for some settings, so these have the values that llama.cpp assumes.
"""

import subprocess
import sys

import pytest

from benchmarks.engines.llama_cpp_build import LlamaCpp
from benchmarks.harness.files import CACHE, ROOT
from tests.support import architectures as tiny
from tests.support.architectures import FAMILIES, GROUPED, MULTIPLIERS, native
from tests.support.checkpoints import VOCAB_SIZE, edit_json
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.plans import assert_as_planned
from tests.support.threaded_ranks import two_ranks
from tokenloom_worker.weights.gguf.config import ARCHITECTURES
from tokenloom_worker.weights.source import open_source

pytestmark = pytest.mark.slow

PROMPTS = [random_tokens(70)]
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [*range(2, 10)]}
GEMMA = tiny.GEMMA | {"query_pre_attn_scalar": 24}
GEMMA_3 = tiny.GEMMA_3 | GEMMA | {"num_hidden_layers": 6, "layer_types": None}
DEEPSEEK = tiny.LATENT | {"num_nextn_predict_layers": 0}
DEEPSEEK_YARN = YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}
# With widths that take K-quants.
BIG = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
BIG_EXPERTS = tiny.QWEN_EXPERTS | BIG | {"head_dim": 64, "num_experts": 4, "moe_intermediate_size": 256}
BIG_DELTA_NETS = tiny.DELTA_NETS | BIG | {"head_dim": 64, "linear_num_value_heads": 4, "num_hidden_layers": 2}
BIG_DELTA_NETS |= {"linear_key_head_dim": 32, "linear_value_head_dim": 128}
BIG_LATENT = DEEPSEEK | BIG | {"num_key_value_heads": 4, "num_hidden_layers": 2, "kv_lora_rank": 256, "q_lora_rank": 64}
BIG_LATENT |= {"qk_nope_head_dim": 32, "v_head_dim": 64, "moe_intermediate_size": 64}


def named(save, architecture, **config):
    """With what published checkpoints have in their config.json, and the converter reads."""

    def saved(folder):
        oracle = save(folder)
        edit_json(folder / "config.json", architectures=[architecture], **config)
        return oracle

    return saved


def granite_4(**options):
    kinds = {"layer_types": options.get("layer_types", tiny.MAMBA["layer_types"])}
    return native("granitemoehybrid", kinds, **tiny.MAMBA | options)


def wide_internlm2():
    names = {"embed_tokens": "tok_embeddings", "input_layernorm": "attention_norm", "self_attn": "attention"}
    names |= {"o_proj": "wo", "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward", "lm_head": "output"}
    names |= {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    fused, config = ("wqkv", lambda *parts: tiny.grouped(*parts, groups=2)), GROUPED | BIG | {"rms_norm_eps": 1e-6}
    return named(tiny.rewritten("llama", config, config, fused, names.items()), "InternLM2ForCausalLM")


EPS = {"rms_norm_eps": 1e-6}
CHECKPOINTS = {
    **{name: FAMILIES[name] for name in ("llama", "qwen2", "qwen3", "bloom", "stablelm", "stablelm 2", "starcoder")},
    **{name: FAMILIES[name] for name in ("olmo2", "olmo3", "glm4", "ministral3", "granite", "granitemoe", "phi3")},
    **{name: FAMILIES[name] for name in ("qwen2_moe", "qwen3_moe", "gpt_oss", "glm4_moe", "falcon 40b", "falcon 11b")},
    **{name: FAMILIES[name] for name in ("qwen3_5", "qwen3_5_moe", "gemma4 with shared KV")},
    "llama 3": native("llama", rope_parameters=LLAMA_3, tie_word_embeddings=True),
    "llama fused, with biases": native("llama", attention_bias=True, mlp_bias=True, head_dim=24),
    "llama with linear scaling": native("llama", rope_parameters=tiny.LINEAR | {"rope_theta": 1e4}),
    "qwen3 with yarn": native("qwen3", **GROUPED, head_dim=24, rope_parameters=YARN),
    "qwen3_5_moe fused": FAMILIES["qwen3_5_moe"],
    "qwen2_vl's text": named(FAMILIES["qwen2"], "Qwen2VLForConditionalGeneration"),
    "qwen3_vl's text": named(FAMILIES["qwen3"], "Qwen3VLForConditionalGeneration"),
    "qwen3_vl_moe's text": named(FAMILIES["qwen3_moe"], "Qwen3VLMoeForConditionalGeneration"),
    "mistral": FAMILIES["mistral with no window"],
    "mixtral": native("mixtral", **GROUPED, num_local_experts=4),
    "smollm3": native("smollm3", **GROUPED, no_rope_layers=[0, 1]),
    "phi3 with longrope": native("phi3", **GROUPED, original_max_position_embeddings=32, rope_parameters=LONGROPE),
    "gpt2": named(FAMILIES["gpt2"], "GPT2LMHeadModel", n_ctx=512),
    "gpt_neox": named(FAMILIES["gpt_neox"], "GPTNeoXForCausalLM", rotary_pct=0.25),
    "falcon 7b": named(FAMILIES["falcon 7b"], "FalconForCausalLM", num_kv_heads=1),
    "gemma2": native("gemma2", **GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=4.0),
    "gemma3": native("gemma3_text", **GEMMA_3),
    "gemma4 with experts": FAMILIES["gemma4 with experts, as published"],
    "deepseek_v3": native("deepseek_v3", **DEEPSEEK, rope_parameters=DEEPSEEK_YARN),
    "kimi_k2": native("deepseek_v3", **DEEPSEEK | {"q_lora_rank": None, "n_group": 1, "topk_group": 1}),
    "glm4_moe_lite": native("glm4_moe_lite", {"first_k_dense_replace": 1}, **DEEPSEEK),
    "qwen3_next": native("qwen3_next", **tiny.SPARSE_DELTA_NETS),
    "granitemoehybrid": granite_4(num_local_experts=5),
    "granitemoehybrid without experts": granite_4(num_local_experts=0, mamba_n_groups=2),
    "granitemoehybrid without Mamba": granite_4(
        num_local_experts=5, layer_types=["attention"] * 3, position_embedding_type="rope"
    ),
    "lfm2": native("lfm2", **tiny.CONVOLUTIONS),
    "chatglm": named(FAMILIES["chatglm3 32k"], "ChatGLMModel"),
    "baichuan": named(FAMILIES["baichuan 7b"], "BaiChuanForCausalLM", **EPS),
    "internlm2": named(FAMILIES["internlm2"], "InternLM2ForCausalLM", **EPS),
    "xverse": named(FAMILIES["xverse"], "XverseForCausalLM", **EPS),
    "qwen": named(FAMILIES["qwen"], "QWenLMHeadModel", layer_norm_epsilon=1e-6),
}
QUANTIZED = {
    "wide qwen3_moe": native("qwen3_moe", **BIG_EXPERTS, norm_topk_prob=True),
    "wide qwen3_5": native("qwen3_5_text", **BIG_DELTA_NETS),
    "wide qwen3_next": native("qwen3_next", **BIG_EXPERTS | BIG_DELTA_NETS, shared_expert_intermediate_size=256),
    "wide deepseek_v3": native("deepseek_v3", **BIG_LATENT),
    "wide granitemoe": native("granitemoe", **GROUPED | BIG | MULTIPLIERS, num_local_experts=3),
    "wide gpt2": named(native("gpt2", n_embd=256, n_layer=2), "GPT2LMHeadModel", n_ctx=512),
    "wide internlm2": wide_internlm2(),
}


@pytest.fixture(scope="module")
def llama_cpp():
    return LlamaCpp(ROOT, 2, CACHE)


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory, llama_cpp):
    """Gives a GGUF file and its oracle. One process converts all that the selected tests need."""
    root, saves = tmp_path_factory.mktemp("converted"), CHECKPOINTS | QUANTIZED
    tests = [item for item in request.session.items if item.module is request.module]
    wanted = [item.callspec.params["name"] for item in tests if hasattr(item, "callspec")]
    oracles = {name: saves[name](root / name) for name in (wanted if len(wanted) == len(tests) else saves)}
    for name in oracles:  # Gemma's tables are cut to the size of this
        edit_json(root / name / "tokenizer.json", added_tokens=[], model={"vocab": [*range(VOCAB_SIZE)]})
    script = ROOT / "tests/support/gguf_converter.py"
    subprocess.run([sys.executable, script, llama_cpp.source, *(root / name for name in oracles)], check=True)

    def find(name):
        assert not (log := root / name / "converter.log").exists(), log.read_text()
        return root / name / "model.gguf", oracles[name]

    return find


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_converted_model_matches_its_original(converted, name):
    file, oracle = converted(name)
    engine = engine_for(file, weight_cache=False)
    assert_matches_oracle(engine, oracle, PROMPTS, new_tokens=3)
    assert_as_planned(engine, file)


def test_every_architecture_has_a_checkpoint_here(converted):
    seen = {open_source(str(converted(name)[0])).metadata.text("general.architecture") for name in CHECKPOINTS}
    assert seen == ARCHITECTURES.keys()


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_model_has_the_values_that_llama_cpp_restores_on_one_rank_and_two(converted, llama_cpp, name):
    original, quantize = converted(name)[0], llama_cpp.program("llama-quantize")
    file, restored = original.with_name("quantized.gguf"), original.with_name("restored.gguf")
    types = ["--tensor-type", "attn_v=q6_k", "--tensor-type", "attn_gate=q5_k", "--tensor-type", "ffn_up=q3_k"]
    subprocess.run([quantize, *types, original, file, "Q4_K_M", "1"], check=True, capture_output=True)
    subprocess.run([quantize, "--allow-requantize", file, restored, "F32", "1"], check=True, capture_output=True)

    def scores(engine):
        [answer] = run(engine, request(PROMPTS[0], 1, prompt_logprobs=0))
        return [score.logprob for score in answer.prompt_logprobs[1:]]

    expected, engine = scores(engine_for(restored)), engine_for(file, dtype="float32")
    assert scores(engine) == pytest.approx(expected, abs=5e-3)
    assert ("widened" in engine.card.quantization) == (name == "wide deepseek_v3")
    assert_as_planned(engine, file, dtype="float32")
    with two_ranks(file, dtype="float32") as halves:
        assert scores(halves) == pytest.approx(expected, abs=5e-3)
