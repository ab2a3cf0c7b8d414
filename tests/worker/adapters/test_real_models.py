"""Each kind and option on published weights, against peft in float32."""

import functools

import pytest
import transformers

from tests.support.adapters import With, lora, prefix_tuning, prompt_tuning, save_adapter
from tests.support.engines import assert_matches_oracle, engine_for

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
# Each holds as many options as peft allows together. Tiny checkpoints take them one by one.
CASES = {
    (SMOL, "rslora"): lora(
        use_rslora=True, rank_pattern={"q_proj": 4}, alpha_pattern={"v_proj": 64}, layers_to_transform=[0, 7, 29]
    ),
    (SMOL, "dora"): lora("all-linear", use_dora=True, modules_to_save=["norm", "lm_head"]),
    (SMOL, "tables"): lora(r".*(embed_tokens|lm_head|\.1\d\.mlp\.\w+_proj)"),
    (SMOL, "prompt"): prompt_tuning(20),
    (SMOL, "prefix"): prefix_tuning(20),
    (GPT2, "rslora"): lora(
        "all-linear", use_rslora=True, rank_pattern={"c_fc": 4}, alpha_pattern={"c_attn": 8}, bias="all", lora_bias=True
    ),
    (GPT2, "dora"): lora(["c_attn"], use_dora=True, layers_to_transform=[0, 11], modules_to_save=["ln_f", "lm_head"]),
    (GPT2, "tables"): lora(r".*(wte|lm_head)"),
    (GPT2, "prompt"): prompt_tuning(20),
    (GPT2, "prefix"): prefix_tuning(20),
}
QUICK = {(SMOL, "rslora")}


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    @functools.lru_cache(1)
    def start(model):
        folder, small = tmp_path_factory.mktemp("adapters"), {"max_model_len": 256, "max_batch_tokens": 32}
        options = {"dtype": "float32", "adapter_memory": 512 << 20, "weight_cache": False}
        return folder, engine_for(model, adapter_dir=str(folder), **small | options)

    yield start
    start.cache_clear()


@pytest.mark.parametrize(
    ("model", "name"), [case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow) for case in CASES]
)
def test_it_gives_pefts_logprobs(serving, model, name):
    folder, engine = serving(model)
    oracle = save_adapter(folder / name, model, CASES[model, name], spread=0.01)
    text = "Once upon a time, in a village at the edge of a dark forest, there lived"
    assert_matches_oracle(
        With(engine, name), oracle, [transformers.AutoTokenizer.from_pretrained(model).encode(text)], 6
    )
