"""Images whose tokens the decoder treats in a way of their own: against transformers, and under any scheduling."""

import copy
import math
import re
import shutil
from dataclasses import dataclass, replace

import pytest
import torch

from tests.support.adapters import ATTENTION, disturbed, lora, using
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.drafting import eager
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.overlapping import overlap
from tests.support.plans import assert_as_planned, plan_for
from tests.support.qwen_and_gemma import MODELS, save_model
from tests.support.threaded_ranks import two_ranks
from tests.support.transfers import run_split
from tests.support.vision import Oracle, ask, image_request, picture
from tokenloom.errors import InvalidArgumentError, StartupError
from tokenloom_worker.memory import cache_size

# For Qwen they are scaled down, up, and to the nearest size.
WIDE, TALL, SMALL = picture(150, 40), picture(9, 25, seed=1), picture(40, 33, seed=2)
TALK = [*ask(WIDE, TALL), {"role": "assistant", "content": "Noise."}, *ask(content=["And", SMALL, "this?"])]
FEW = dict.fromkeys(range(40, 43), 30.0)  # an answer of so few tokens repeats itself, so that lookups draft
MODEST = {"threads": 1, "max_image_pixels": 10_000, "max_model_len": 400, "kv_cache_memory": 16 << 20}
SLOW = ("qwen3_vl_moe", "qwen3_5_moe", "gemma4 causal")  # in all but the comparison with transformers
each_kind = pytest.mark.parametrize(
    "served", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in MODELS], indirect=True
)


def only(*names):
    return pytest.mark.parametrize("served", names, indirect=True)


def start(folder, **options):
    """An engine whose caches are full of NaN, so that reading what was never written shows."""
    engine = engine_for(folder, **MODEST | options)
    stage = engine.runner.stage
    for part in (*stage.memory.by_block, *stage.memory.by_slot, *([stage.encoder.features] if stage.encoder else [])):
        part.fill_(math.nan)
    return engine


def error_against(oracle, engine, messages=TALK, adapter=None):
    [answer] = run(engine, using(engine, adapter, image_request(engine, messages, prompt_logprobs=0)))
    return oracle.worst_error(messages, answer.prompt_logprobs, answer.logprobs)


@dataclass
class Served:
    oracle: object
    engine: object
    requests: list
    alone: list  # the answer to each, computed by itself and from nothing

    @property
    def folder(self):
        return self.oracle.folder


@pytest.fixture(scope="module")
def made():
    return {}


@pytest.fixture
def served(request, made, tmp_path_factory):
    if request.param not in made:
        oracle = save_model(tmp_path_factory.mktemp("model"), request.param)
        engine = start(oracle.folder)
        talks = [TALK, ask(SMALL), ask(), ask(TALL, WIDE)]
        requests = [image_request(engine, talk, 24, seed=1, logit_bias=FEW, logprobs=2) for talk in talks]
        alone = [run(engine, replace(each, cache_salt=f"alone {index}"))[0] for index, each in enumerate(requests)]
        assert [answer.error for answer in alone] == [None] * len(alone)
        made[request.param] = Served(oracle, engine, requests, alone)
    return made[request.param]


@pytest.fixture
def copied(served, tmp_path):
    return shutil.copytree(served.folder, tmp_path / "model")


@only(*MODELS)
def test_images_and_text_match_transformers_and_the_plan(served):
    assert error_against(served.oracle, served.engine) < 1e-3
    assert error_against(served.oracle, served.engine, ask()) < 1e-3
    assert_as_planned(served.engine, served.folder, max_model_len=400)


@each_kind
def test_load_the_prefix_cache_and_a_failover_change_no_bit(served):
    engine, first, whole = served.engine, served.requests[0], served.alone[0]
    crowd = [request(random_tokens(1 + 30 * seed, seed), 3 + seed, seed=seed) for seed in range(6)]
    assert run(engine, *crowd[:3], *served.requests, *crowd[3:])[3:-3] == served.alone
    [again] = run(engine, first)
    assert (again, again.cached_tokens) == (whole, (len(first.prompt) - 1) // 16 * 16)
    [rest] = run(engine, replace(first, cache_salt="another worker", choices={0: whole.tokens[:11]}))
    assert (rest.tokens, rest.logprobs, rest.cached_tokens) == (whole.tokens[11:], whole.logprobs[11:], 0)


@only("qwen3_vl", "gemma3")
def test_blocks_from_another_worker_change_no_bit(served):
    totals, salted = (
        served.engine.scheduler.transfers.totals,
        [replace(each, cache_salt="split") for each in served.requests],
    )
    assert run_split(start(served.folder), served.engine, *salted) == served.alone
    assert (totals.failures, totals.received_tokens > 0) == (0, True)


@only("qwen3_vl", "gemma3", "gemma4")
def test_a_prefix_hit_that_ends_inside_an_image_changes_no_bit(served):
    one, other = (image_request(served.engine, ask(content=[SMALL, text]), seed=0) for text in ("One?", "Other?"))
    [image], rule = one.images, served.engine.card.image_rule
    run(served.engine, replace(one, cache_salt="inside"))
    [hit], [cold] = (run(served.engine, replace(other, cache_salt=salt)) for salt in ("inside", "cold"))
    assert 0 < hit.cached_tokens - image.tile_starts[0] < rule.tokens_of(image.token_grid)
    assert hit == cold


@each_kind
def test_the_smallest_chunks_and_caches_and_preemption_change_no_bit(served, monkeypatch):
    monkeypatch.setattr(cache_size, "_count_states", lambda rank, *_: 9 if rank.recurrent_layers else 0)
    stage, tile = served.engine.runner.stage, served.engine.card.image_rule.tile_tokens
    limits = {"max_batch_size": 4, "max_batch_tokens": tile + 4 if stage.decoder.spec.images.bidirectional else 13}
    plan = plan_for(served.folder, max_model_len=400, **limits)
    needs, blocks = plan.ranks[0], plan.groups.most_blocks(400, 16, limits["max_batch_tokens"])
    slot = stage.encoder.features[0]
    tight = {"kv_cache_memory": blocks * needs.block_bytes + 9 * needs.state_bytes}
    engine = start(served.folder, **limits, **tight, encoder_cache_memory=math.ceil(tile / len(slot)) * slot.nbytes)
    older = request(random_tokens(100, 8), 290, seed=8)  # grows until it needs nearly every block
    assert run(engine, older, *served.requests[::-1], *served.requests)[1:] == served.alone[::-1] + served.alone
    assert engine.scheduler.totals.preemptions


@each_kind
def test_speculation_in_graphs_that_run_ahead_changes_no_bit(served, monkeypatch):
    replayed = overlap(monkeypatch)
    engine = eager(start(served.folder, speculate="ngram", max_batch_size=16))
    assert run(engine, *served.requests) == served.alone
    assert replayed
    assert engine.scheduler.totals.accepted_tokens


@only("qwen3_vl", "gemma4 causal")
def test_two_ranks_match_transformers(served):
    with two_ranks(served.folder, **MODEST) as halves:
        assert error_against(served.oracle, halves) < 1e-3


@pytest.mark.slow
@only(*MODELS)
def test_the_reference_ops_match_transformers_and_eight_bits_stay_close_from_the_weight_cache(served, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENLOOM_CPU_KERNELS", "reference")
        assert error_against(served.oracle, start(served.folder)) < 1e-3
    options = {"quantize": "int8", "weight_cache_dir": str(tmp_path)}
    first, second = (start(served.folder, **options) for _ in range(2))
    each = image_request(first, TALK, seed=0, prompt_logprobs=0)
    [small], [whole] = run(first, each), run(served.engine, each)
    assert run(second, each) == [small]
    pairs = zip(small.prompt_logprobs[1:], whole.prompt_logprobs[1:], strict=True)
    assert 0 < torch.tensor([abs(one.logprob - other.logprob) for one, other in pairs]).median() < 0.3


@only("qwen3_vl_moe")
def test_stacks_of_experts_load_either_way_round(served, copied):
    def turned(tensors):
        return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}

    edit_tensors(copied, turned)
    assert error_against(served.oracle, start(copied)) < 1e-3


@only("qwen3_vl")
def test_the_rotary_settings_load_as_published_and_an_image_may_be_limited_to_fewer_tokens(served, copied):
    text = served.oracle.model.config.text_config.to_dict()
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"mrope_interleaved": True}}
    edit_json(copied / "config.json", text_config=text)
    size = served.oracle.processor.image_processor.size
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(size, "longest_edge", 20 * 36)
        assert error_against(served.oracle, start(copied, max_image_tokens=20)) < 1e-3


@only("qwen3_5", "gemma3")
def test_a_checkpoint_without_a_preprocessor_takes_text_only(served, copied):
    edit_tensors(
        copied, lambda tensors: {key: each for key, each in tensors.items() if not re.search("vis|modal", key)}
    )
    with pytest.raises(StartupError, match="no weights of its vision tower; serve text alone with --limit"):
        start(copied)
    (copied / "preprocessor_config.json").unlink()
    engine = start(copied, max_batch_tokens=7)
    assert engine.card.image_rule is None
    assert run(engine, served.requests[2]) == served.alone[2:3]


@only("qwen3_vl")
def test_an_image_in_the_wrong_grid_ends_its_own_request_alone(served):
    good = served.requests[1]
    [image] = good.images
    turned = replace(good, images=[replace(image, token_grid=image.token_grid[::-1])])
    first, second = run(served.engine, turned, good)
    assert ("its prompt has one of" in first.error, second) == (True, served.alone[1])
    with pytest.raises(InvalidArgumentError, match="needs a newer router"):
        served.engine.add(0, replace(good, images=[replace(image, token_grid=())]))


@pytest.mark.parametrize(
    ("served", "settings", "options", "complaint"),
    [
        ("qwen3_vl", {"merge_size": 3}, {}, "merge_size in preprocessor_config.json is 3; it must be 2"),
        ("gemma3", {"do_pan_and_scan": True}, {}, "do_pan_and_scan"),
        ("gemma3", {}, {"max_batch_tokens": 28, "max_batch_size": 4}, "an image in one step.* 29"),
        ("gemma4", {"max_soft_tokens": 71}, {}, "max_soft_tokens .* one of 70, 140"),
        ("gemma4", {}, {"max_image_tokens": 69}, "--max-image-tokens is 69"),
    ],
    indirect=["served"],
)
def test_settings_that_cannot_be_served_are_named(served, copied, settings, options, complaint):
    edit_json(copied / "preprocessor_config.json", **settings)
    with pytest.raises(StartupError, match=complaint):
        start(copied, **options)


def tuned(served, folder, config):
    """Saves an adapter, and returns the oracle with it."""
    model = disturbed(copy.deepcopy(served.oracle.model), config)
    model.save_pretrained(folder)
    return Oracle(folder, model, served.oracle.processor)


@pytest.mark.parametrize(
    ("served", "targets", "options"),
    [
        ("qwen3_vl", ["qkv", "proj", "q_proj"], {"use_dora": True, "modules_to_save": ["merger"]}),
        pytest.param("gemma3", ATTENTION, {"modules_to_save": ["multi_modal_projector"]}, marks=pytest.mark.slow),
        *(pytest.param(name, "all-linear", {}, marks=pytest.mark.slow) for name in MODELS),
    ],
    indirect=["served"],
)
def test_a_lora_that_changes_the_tower_too_matches_peft_beside_its_base_and_merged(served, tmp_path, targets, options):
    oracle = tuned(served, tmp_path / "both", lora(targets, task_type=None, **options))
    engine = start(served.folder, adapter_dir=str(tmp_path))
    assert error_against(served.oracle, engine) < 1e-3
    assert error_against(oracle, engine, adapter="both") < 1e-3
    assert error_against(served.oracle, engine, ask(TALL)) < 1e-3
    assert error_against(oracle, start(served.folder, merge_adapter=str(tmp_path / "both"))) < 1e-3


@only("gemma3")
def test_a_lora_on_the_tower_alone_takes_over_a_slot_and_an_untrained_one_shares_features(served, tmp_path):
    tower = tuned(served, tmp_path / "tower", lora(r".*vision_tower.*fc1", task_type=None))
    text = tuned(served, tmp_path / "text", lora(task_type=None))
    for name, parameter in text.model.named_parameters():
        if "vision_tower" in name and "lora_B" in name:
            parameter.data.zero_()
    text.model.save_pretrained(tmp_path / "text")
    engine = start(served.folder, adapter_dir=str(tmp_path), max_loaded_adapters=1)
    run(engine, served.requests[0])
    assert error_against(text, engine, adapter="text") < 1e-3
    assert engine.scheduler.gate.tiles.encoded == 3
    assert error_against(tower, engine, adapter="tower") < 1e-3

    blind = start(served.folder, adapter_dir=str(tmp_path), limit_images_per_request=0)
    assert error_against(tower, blind, ask(), "tower") < 1e-3
    tuned(served, tmp_path / "table", lora(["position_embedding"], task_type=None))
    with pytest.raises(InvalidArgumentError, match=r"vision tower has no place for \S+position_embedding.lora_emb"):
        engine.adapters.describe("table")
