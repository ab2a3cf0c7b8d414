"""What Gemma 4 adds to the checks of every architecture: its checkpoints, adapters, quantization and splits."""

import pytest
import torch
import transformers

from tests.support.adapters import lora, save_adapter
from tests.support.architectures import FAMILIES, GEMMA_4_FROM_KEYS, GEMMA_4_SHARING, native
from tests.support.checkpoints import VOCAB_SIZE, edit_json, edit_tensors, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.threaded_ranks import two_ranks
from tokenloom.errors import StartupError
from tokenloom_worker.models import families
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.layer import require_divisible
from tokenloom_worker.models.shard import shard_of
from tokenloom_worker.ops.batch import ForwardBatch, Sequences
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.runner.tails import find_tail

SHARING, EXPERTS = "gemma4 with shared KV", "gemma4 with experts, as published"
PROMPTS = [random_tokens(length, length) for length in (1, 50)]


@pytest.mark.parametrize(("family", "text"), [("gemma4", GEMMA_4_SHARING), ("gemma4_unified", GEMMA_4_FROM_KEYS)])
def test_the_text_model_of_a_multimodal_checkpoint_matches_its_oracle(tmp_path, family, text):
    auto, text = transformers.AutoModelForImageTextToText, text | {"vocab_size": VOCAB_SIZE, "pad_token_id": 0}
    save_tiny(tmp_path, family, auto=auto, text_config=text | {"use_bidirectional_attention": "vision"})
    assert_matches_oracle(engine_for(tmp_path), auto.from_pretrained(tmp_path).eval(), PROMPTS)


def test_sharing_layers_may_have_the_unused_keys_and_values_of_published_files(tmp_path):
    oracle, shapes = FAMILIES[SHARING](tmp_path), {"k_proj": (32, 96), "v_proj": (32, 96), "k_norm": (16,)}
    unused = {f"model.layers.3.self_attn.{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    edit_tensors(tmp_path, lambda tensors: tensors | unused)
    assert_matches_oracle(engine_for(tmp_path), oracle, PROMPTS)


@pytest.mark.parametrize("name", [SHARING, EXPERTS])
def test_a_lora_on_every_matrix_with_its_own_norms_matches_peft(tmp_path, name):
    FAMILIES[name](base := tmp_path / "base")
    config = lora(target_modules="all-linear", modules_to_save=["k_norm", "per_layer_projection_norm"])
    oracle = save_adapter(tmp_path / "adapter", base, config)
    with two_ranks(tmp_path / "adapter") as halves:
        assert_matches_oracle(halves, oracle, PROMPTS)


@pytest.mark.parametrize("name", [SHARING, EXPERTS, "gpt_oss"])
def test_eight_bits_make_the_weights_small_and_keep_the_answers_close(tmp_path, name):
    FAMILIES[name](tmp_path)
    whole, small = engine_for(tmp_path), engine_for(tmp_path, quantize="int8", kv_cache_dtype="int8")
    assert not small.fallbacks
    assert small.weight_bytes[0] < 0.45 * whole.weight_bytes[0]
    scores = (run(each, request(PROMPTS[1], 1, prompt_logprobs=0))[0].prompt_logprobs[1:] for each in (whole, small))
    errors = torch.tensor([abs(one.logprob - other.logprob) for one, other in zip(*scores, strict=True)])
    assert 0 < errors.median() < 0.3


def test_the_last_stage_grows_to_hold_the_layers_that_share_their_kv():
    spec, _ = families.describe(Config({"model_type": "gemma4_text", "num_kv_shared_layers": 18}))
    stages = [shard_of(spec, Split(rank=rank, stages=3)).layers for rank in range(3)]
    assert stages == [range(5), range(5, 10), range(10, 30)]
    with pytest.raises(StartupError, match=r"layers 10 to 29 share their KV cache .* at most 11$"):
        require_divisible(spec, Split(stages=12))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers .* a layer of each type keeps its own KV"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention .* null or vision"),
        ({"per_layer_config": {"2": {"head_dim": 40}}}, "the same for layers 2 and 4"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "sets intermediate_size to 8"),
        ({"per_layer_config": {"0": {"num_key_value_heads": 4}}}, "its 4 KV heads do not divide"),
    ],
)
def test_a_config_that_cannot_be_followed_is_named(tmp_path, config, message):
    FAMILIES[SHARING](tmp_path)
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(StartupError, match=message):
        engine_for(tmp_path)


def test_layers_that_share_their_kv_compute_only_the_rows_from_the_first_wanted_logits_on():
    """Three sequences: one draws, one is in the middle of its prompt, and one scores its last two rows."""
    counts, logit_rows, positions = (torch.tensor(each).int() for each in ([3, 4, 5], [2, 11, 10], range(100, 112)))
    tail = find_tail(ForwardBatch(None, positions, None, Sequences(counts, None, None, None), logit_rows, positions))
    assert [each.tolist() for each in (tail.rows, tail.query_counts)] == [[2, 6, 10, 11], [1, 1, 2]]
    assert [each.tolist() for each in (tail.positions, tail.logit_rows)] == [[102, 106, 110, 111], [0, 3, 2]]


def test_skipping_rows_changes_no_bit_of_an_answer(tmp_path):
    native("gemma4_text", **GEMMA_4_SHARING)(tmp_path)
    engine, prompt = engine_for(tmp_path, prefix_cache=False, max_batch_tokens=32), random_tokens(75)
    assert engine.runner.stage.decoder.tail_start
    skipping, whole = run(
        engine, *(request(prompt, temperature=0, logprobs=3, prompt_logprobs=each) for each in (None, 0))
    )
    assert (skipping.tokens, skipping.logprobs) == (whole.tokens, whole.logprobs)
