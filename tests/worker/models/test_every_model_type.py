"""Every causal `model_type` of the installed transformers is served, or refused in one sentence, by `plan` first."""

import json
import re

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.engines import engine_for, request, run
from tests.support.tokenizers import byte_level
from tokenloom.config.engine import EngineOptions
from tokenloom.config.worker import PlanOptions
from tokenloom.errors import TokenloomError
from tokenloom_worker.memory.report import report

pytestmark = pytest.mark.slow

# By the pattern of a key, its largest value. The first that matches counts.
SMALL = {
    r"(num_hidden|num|n|decoder|encoder|num_decoder)_layers?": 4,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_size|word_embed_proj_dim": 128,
    r"(num_attention|num|n|decoder_attention|encoder_attention)_heads?": 4,
    r"num_(key_value|kv)_heads": 2,
    r"head_dim|kv_channels": 32,
    r"rotary_dim": 16,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size)|n_inner|dff": 64,
    r"(num_local|num|n_routed|moe_num)_experts": 8,
    r"num_experts_per_tok|moe_k|moe_topk|n_group": 2,
    r"topk_group|first_k_dense_replace": 1,
    r"vocab_size.*": 512,
    r"max_position_embeddings|n_positions": 256,
    r"(pad|bos|eos)_token_id": 1,
    r"(linear_num_.*|mamba_n)_heads": 4,
}


def shrunken(config):
    """The same layers, few and narrow. A list with an entry for each layer keeps its first."""
    layers = config.get("num_hidden_layers")

    def shrink(key, value):
        if isinstance(value, dict):
            by_layer = key == "per_layer_config"
            return {index: own for index, own in value.items() if int(index) < 4} if by_layer else shrunken(value)
        if isinstance(value, list):
            return [shrink(key, each) for each in (value[:4] if len(value) == layers else value)]
        most = next((most for pattern, most in SMALL.items() if re.fullmatch(pattern, key)), None)
        return min(value, most) if most and type(value) is int else value

    return {key: shrink(key, value) for key, value in config.items()}


def refusal(action):
    """None if it succeeds. Any error but our own is a traceback to the user, and fails the test."""
    try:
        action()
    except TokenloomError as error:
        return str(error)
    return None


def plan(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    machine = PlanOptions(device_memory=1 << 44, host_memory=1 << 44)
    return refusal(lambda: report(EngineOptions(str(folder), **options), machine))


def serve(folder, **options):
    def answer():
        [answer] = run(engine_for(folder, load_format="dummy", **options), request(list(range(3, 40))))
        assert (answer.error, len(answer.tokens) > 0) == (None, True)

    return refusal(answer)


@pytest.fixture(params=MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def config(request):
    try:
        return json.loads(transformers.AutoConfig.for_model(request.param).to_json_string(use_diff=False))
    except Exception:  # it has no defaults
        return {"model_type": request.param}


def test_plan_approves_a_default_config_or_says_why_not_in_one_sentence(tmp_path, config):
    reason = plan(tmp_path, config)
    assert "\n" not in (reason or "")
    assert len(reason or "") < 400


def test_a_worker_serves_a_shrunken_config_exactly_if_plan_approves_it(tmp_path, config):
    byte_level().save(str(tmp_path / "tokenizer.json"))
    options = {"task": "generate", "device": "cpu", "limit_images_per_request": 0, "kv_cache_memory": 64 << 20}
    reason = plan(tmp_path, shrunken(config), **options)
    assert serve(tmp_path, **options) == reason
    if reason is None:
        assert serve(tmp_path, **options, quantize="int4") is None
