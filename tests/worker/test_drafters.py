"""MTP layers and EAGLE-3 heads. Their oracle is in tests/support/drafters.py, and an answer's is the engine without."""

import json
import logging
import math
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import lora, prompt_tuning, save_adapter, using
from tests.support.architectures import FAMILIES, GEMMA_4_SHARING, GROUPED, native
from tests.support.checkpoints import edit_json, edit_tensors, load_oracle, save_windowed
from tests.support.drafters import Eagle3, Mtp, assert_drafts_as, watched
from tests.support.drafting import SteadyPace, eager
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.float_formats import FORMATS
from tests.support.gguf_files import load_gguf_oracle, save_llama
from tests.support.instruction_sets import needs_kernels
from tests.support.overlapping import overlap
from tests.support.plans import assert_as_planned, plan_for
from tests.support.quantized import repack_files
from tests.support.qwen_and_gemma import save_model
from tests.support.threaded_ranks import two_ranks
from tests.support.transfers import run_split
from tests.support.vision import ask, image_request, picture
from tests.worker.scheduling.test_grammars import PHONE, matching
from tests.worker.test_every_layer_kind import GEMMA
from tokenloom.errors import StartupError
from tokenloom_worker.runner.drafter_stage import DrafterStage

pytestmark = needs_kernels

PROMPTS = [random_tokens(37, 1), random_tokens(14, 2)]
GREEDY = [request(prompt, 12, temperature=0, logprobs=1) for prompt in PROMPTS]
MIXED = [
    *GREEDY,
    request(PROMPTS[0], 20, seed=5, n=2, temperature=0.3, presence_penalty=0.1, logprobs=0),
    request(random_tokens(1, 3), 100, seed=6, prompt_logprobs=0),
    request(random_tokens(70, 4), 50, seed=7, prompt_logprobs=1),
    matching(PHONE, tokens=25, logprobs=1),
]
SMALL = {"max_model_len": 128, "threads": 1}
DEEP = native("llama", **GROUPED | {"num_hidden_layers": 7})


@dataclass
class Pair:
    model: Path
    speculate: str
    head: object
    plain: object  # an engine that does not speculate

    def start(self, **options):
        """An engine whose caches are full of NaN, so that reading what was never written shows."""
        engine = engine_for(self.model, speculate=self.speculate, **SMALL | options)
        for stage in (engine.runner.stage, engine.scheduler.speculation.proposer._runner.stage):
            for part in stage.memory.by_block:
                part.fill_(math.nan if part.is_floating_point() else 127)
        return engine


def greedy_texts(engine):
    """Without their ends, where drafts are then wrong."""
    return [(prompt, answer.tokens[:7]) for prompt, answer in zip(PROMPTS, run(engine, *GREEDY), strict=True)]


def with_mtp(family):
    def make(model, _):
        oracle, plain = FAMILIES[family](model), engine_for(model, **SMALL)
        head = Mtp(oracle).learn(greedy_texts(plain))
        return Pair(head.save(model), "mtp", head, plain)

    return make


def with_eagle(save, taps, saving=None, reduced=True, **shape):
    def make(model, folder):
        oracle, plain = save(model), engine_for(model, **SMALL)
        texts = greedy_texts(plain)
        if reduced:
            shape["tokens"] = sorted({*range(5, 300, 3), *(token for _, answer in texts for token in answer)})
        head = Eagle3(oracle, taps, **shape).learn(texts)
        return Pair(model, str(head.save(folder, **saving or {})), head, plain)

    return make


TAPS = "eagle_aux_hidden_state_layer_ids"
KINDS = {
    "Qwen3.5": with_mtp("qwen3_5"),
    "EAGLE": with_eagle(DEEP, [2, 3, 4]),
    "DeepSeek V3": with_mtp("deepseek_v3"),
    "speculators": with_eagle(
        FAMILIES["gpt_oss"],
        [0, 2],
        {"speculators": True, TAPS: [0, 2]},
        own=("embed_tokens", "lm_head"),
        family="qwen3",
        layers=2,
        sliding_window=8,
        **dict.fromkeys(("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"), True),
    ),
}
SLOW_KINDS = {
    "Qwen3.5 MoE": with_mtp("qwen3_5_moe"),
    "Qwen3-Next": with_mtp("qwen3_next"),
    "GLM-4 MoE": with_mtp("glm4_moe"),
    "GLM-4 MoE lite": with_mtp("glm4_moe_lite"),
    "SpecForge, with no tables": with_eagle(DEEP, [2, 4, 7], {"eagle_config": {TAPS: [1, 3, 6]}}, False, own=()),
    "EAGLE on shared KV": with_eagle(native("gemma4_text", **GEMMA_4_SHARING | GEMMA), [2, 4, 6], {TAPS: [2, 4, 6]}),
}
EVERY_KIND = [*KINDS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_KINDS)]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    made = {}

    def pair(name):
        if name not in made:
            made[name] = (KINDS | SLOW_KINDS)[name](tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("head"))
        return made[name]

    return pair


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_it_drafts_as_its_oracle_after_accepted_and_rejected_tokens_and_after_a_prefix_hit(pairs, kind):
    pair = pairs(kind)
    engine = pair.start(max_batch_tokens=24)
    seen, totals = watched(engine, most=2), engine.scheduler.totals
    assert run(engine, *GREEDY) == run(pair.plain, *GREEDY)
    assert 3 <= totals.accepted_tokens < totals.draft_tokens
    # Its last cached row has the token after the hit, which is another one here.
    branch = request([*PROMPTS[0][:32], *random_tokens(5, 9)], 4, temperature=0)
    assert run(engine, branch)[0].cached_tokens >= 16
    assert_drafts_as(pair.head, seen)
    assert engine.card.fingerprint == pair.plain.card.fingerprint
    assert_as_planned(engine, pair.model, speculate=pair.speculate, **SMALL)
    own = engine.scheduler.speculation.proposer._runner.stage.memory
    assert sum(part.nbytes for part in own.by_block) < plan_for(pair.model, speculate=pair.speculate).ranks[0].draft


@pytest.mark.parametrize("kind", ["Qwen3.5", pytest.param("EAGLE", marks=pytest.mark.slow)])
@pytest.mark.parametrize("depth", [pytest.param(0, marks=pytest.mark.slow), 2], ids=["plain", "as on a GPU"])
def test_answers_stay_the_same_through_preemption_swap_and_failover(pairs, monkeypatch, kind, depth):
    pair = pairs(kind)
    expected, needs = run(pair.plain, *MIXED), plan_for(pair.model, speculate=pair.speculate).ranks[0]
    if depth:
        overlap(monkeypatch, depth)
    monkeypatch.setattr(
        "tokenloom_worker.memory.cache_size._count_states", lambda rank, *_: 24 * bool(rank.state_bytes)
    )
    memory = 9 * needs.block_bytes + 24 * needs.state_bytes
    engine = pair.start(kv_cache_memory=memory, swap_space=4 << 20, max_batch_tokens=24)
    seen, totals = watched(engine), engine.scheduler.totals
    assert run(engine, *MIXED) == expected
    assert min(totals.preemptions, totals.accepted_tokens) > 0

    run(engine, request(random_tokens(120, 8), 8, seed=1))  # which pushes the others out to the host
    loaded, proposer = engine.scheduler.cache.host.loaded, engine.scheduler.speculation.proposer
    pool = proposer.cache.pool
    pool.release([pool.take() for _ in range(pool.size)])  # so that it has to read the hidden states again
    seen.clear()
    resumed = replace(GREEDY[0], choices={0: expected[0].tokens[:5]})
    [other, rest] = run(engine, GREEDY[1], resumed)
    assert (other, rest.tokens, rest.logprobs) == (expected[1], expected[0].tokens[5:], expected[0].logprobs[5:])
    assert engine.scheduler.cache.host.loaded > loaded
    assert_drafts_as(pair.head, seen)
    assert proposer.cache.usage == engine.scheduler.cache.usage == 0


def test_a_head_draws_with_the_models_random_numbers(tmp_path):
    """This model's next token depends only on its last, and its MTP layer is the same function."""
    head = Mtp(FAMILIES["glm4_moe"](tmp_path)).save(tmp_path)

    def without_layers(tensors):
        tensors |= {name: 0 * each for name, each in tensors.items() if "o_proj" in name or "down_proj" in name}
        own = {"enorm": torch.ones(96), "eh_proj": torch.eye(96, 192), "shared_head.norm": tensors["model.norm.weight"]}
        return tensors | {f"model.layers.3.{name}.weight": each.clone() for name, each in own.items()}

    edit_tensors(head, without_layers)
    engine = eager(engine_for(tmp_path, speculate="mtp", **SMALL))
    run(engine, request(PROMPTS[0], 60, seed=3, n=2, top_k=50))
    assert engine.scheduler.totals.accepted_tokens == engine.scheduler.totals.draft_tokens > 90


def test_blocks_move_between_workers_with_and_without_a_drafter(pairs):
    pair = pairs("EAGLE")
    receiver = pair.start()
    seen = watched(receiver)
    assert run_split(pair.plain, receiver, GREEDY[0]) == run(pair.plain, GREEDY[0])
    assert receiver.scheduler.transfers.totals.received_tokens == 32
    assert seen  # from zeros for those tokens, since NaN would give no draft


@pytest.mark.slow
def test_a_head_drafts_on_once_a_window_has_freed_the_first_blocks(tmp_path_factory):
    make = with_eagle(lambda folder: load_oracle(save_windowed(folder, "ww", window=8)), [0, 1], {TAPS: [0, 1]})
    pair = make(tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("head"))
    engine, asked = pair.start(), request(random_tokens(100, 5), 20, temperature=0, logprobs=1)
    seen = watched(engine)
    assert run(engine, asked) == run(pair.plain, asked)
    assert (engine.scheduler.limits.groups.windows, len(seen) > 5) == ((8,), True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("EAGLE", {"quantize": "int8", "dtype": "bfloat16", "kv_cache_dtype": "int8"}),
        pytest.param("DeepSeek V3", {"quantize": "int4", "dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param("Qwen3.5", {"quantize": "w8a8", "dtype": "float16"}, marks=pytest.mark.slow),
    ],
)
def test_a_quantized_model_keeps_its_answers_and_its_entry_in_the_weight_cache(pairs, tmp_path, kind, options):
    pair, options = pairs(kind), options | {"weight_cache": True, "weight_cache_dir": str(tmp_path)}
    plain = engine_for(pair.model, **SMALL | options)
    [entry] = tmp_path.glob("*.weights")
    written, engine = entry.stat().st_ino, pair.start(**options)
    watched(engine)
    assert (run(engine, *GREEDY), engine.card) == (run(plain, *GREEDY), plain.card)
    assert (entry.stat().st_ino, len([*tmp_path.glob("*.weights")])) == (written, 2)
    totals = engine.scheduler.totals  # 4 bits take a random model far from the answers that its head has learned
    assert totals.draft_tokens if options["quantize"] == "int4" else totals.accepted_tokens
    assert_as_planned(engine, pair.model, speculate=pair.speculate, **SMALL | options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DeepSeek V3", "Qwen3-Next"])
def test_a_layer_in_fp8_blocks_drafts_nearly_as_its_original(pairs, tmp_path, kind):
    pair, (pack, config) = pairs(kind), FORMATS["fp8 in blocks"]
    floats = ("mlp.gate", "shared_expert_gate", "in_proj_ba", "eh_proj", "mtp.fc", "embed_tokens", "head")
    model = shutil.copytree(pair.model, tmp_path / "model")
    repack_files(model, lambda module: None if module.endswith(floats) else pack, quantization_config=config)
    engine = engine_for(model, speculate="mtp", **SMALL)
    seen = watched(engine, most=1)
    assert run(engine, *GREEDY) == run(engine_for(model, **SMALL), *GREEDY)
    likeness = [torch.cosine_similarity(own, pair.head.logits_of_drafts(*texts)) for *texts, own in seen]
    assert torch.cat(likeness).median() > 0.9


@pytest.mark.slow
def test_a_head_borrows_the_quantized_embedding_of_a_gguf_model(tmp_path):
    model, options = save_llama(tmp_path / "model.gguf", "Q8_0"), SMALL | {"activation_rounding": "off"}
    head = Eagle3(load_gguf_oracle(model), [0, 1])
    options |= {"dtype": "float32"}
    engine = engine_for(model, speculate=str(head.save(tmp_path, **{TAPS: [0, 1]})), **options)
    seen = watched(engine, most=1)
    assert run(engine, GREEDY[1]) == run(engine_for(model, **options), GREEDY[1])
    assert_drafts_as(head, seen)


@pytest.mark.slow
def test_the_layer_of_a_checkpoint_with_a_vision_tower_drafts_for_text_and_after_images(tmp_path):
    save_model(tmp_path, "qwen3_5")
    options = {"max_image_pixels": 10_000, "max_model_len": 400, "threads": 1}
    plain = engine_for(tmp_path, **options)
    head = Mtp(load_oracle(tmp_path)).learn(greedy_texts(plain))
    engine = engine_for(head.save(tmp_path), speculate="mtp", **options)
    seen, asked = watched(engine), image_request(engine, ask(picture(40, 33)), temperature=0, logprobs=1)
    assert run(engine, *GREEDY) == run(plain, *GREEDY)
    assert_drafts_as(head, seen)
    seen.clear()
    assert (run(engine, asked), bool(seen)) == (run(plain, asked), True)
    with two_ranks(tmp_path, speculate="mtp", **options) as halves:
        seen = watched(halves)
        run(halves, GREEDY[1])
    assert_drafts_as(head, seen)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["EAGLE", "Qwen3.5"])
def test_adapters_keep_their_answers(pairs, tmp_path, kind):
    pair = pairs(kind)
    for name, config in (("lora", lora(["o_proj", "down_proj"])), ("prompt", prompt_tuning(5))):
        save_adapter(tmp_path / name, pair.model, config, spread=0.01)
    plain, engine = engine_for(pair.model, adapter_dir=str(tmp_path), **SMALL), pair.start(adapter_dir=str(tmp_path))
    watched(engine)
    answers = [
        run(own, GREEDY[0], *(using(own, name, each) for name in ("lora", "prompt") for each in GREEDY))
        for own in (plain, engine)
    ]
    assert answers[0] == answers[1]
    assert engine.scheduler.totals.accepted_tokens > 4


@pytest.mark.parametrize("kind", ["EAGLE", pytest.param("Qwen3.5", marks=pytest.mark.slow)])
def test_with_tensor_parallelism_it_runs_whole_on_the_first_rank(pairs, kind):
    pair = pairs(kind)
    with two_ranks(pair.model, speculate="off") as plain, two_ranks(pair.model, speculate=pair.speculate) as engine:
        seen = watched(engine, most=2)
        assert run(engine, GREEDY[1]) == run(plain, GREEDY[1])
    assert_drafts_as(pair.head, seen)


def test_by_default_the_layer_drafts_where_it_pays_and_prompt_lookup_where_that_pays_more(pairs, caplog):
    pair = pairs("Qwen3.5")
    with caplog.at_level(logging.INFO):
        engine = engine_for(pair.model, speculate="auto", **SMALL)
    assert "drafting with the checkpoint's MTP layer" in caplog.messages
    speculator, asked = eager(engine).scheduler.speculation, []
    for proposer in speculator._proposers:
        proposer.propose = lambda counts, own=proposer.propose: asked.append(type(own.__self__)) or own(counts)
    layer, lookup = map(type, speculator._proposers)

    def proposers_of(each):
        asked.clear()
        assert run(engine, each) == run(pair.plain, each)
        return asked

    assert proposers_of(GREEDY[0])[0] is layer
    assert proposers_of(request(PROMPTS[1], 60, temperature=0, logit_bias={40: 50}))[-1] is lookup
    layer.seconds, speculator._pace = property(lambda _: 2, lambda *_: None), SteadyPace()  # as long as two steps
    assert layer not in proposers_of(GREEDY[0])


def test_by_default_answers_stay_the_same_whatever_the_clock_makes_it_draft(pairs):
    pair = pairs("DeepSeek V3")
    assert run(engine_for(pair.model, speculate="auto", **SMALL), *MIXED) == run(pair.plain, *MIXED)


def test_a_layer_that_cannot_be_used_is_left_out_by_default_and_an_error_if_asked_for(pairs, tmp_path, caplog):
    pair = pairs("Qwen3.5")
    assert plan_for(pair.model, pipeline_parallel_size=2).drafter.startswith("not drafting with the checkpoint's MTP")
    with pytest.raises(StartupError, match="cannot draft with the checkpoint's MTP layer: with --pipeline-parallel"):
        plan_for(pair.model, pipeline_parallel_size=2, speculate="mtp")

    model = shutil.copytree(pair.model, tmp_path / "model")
    edit_tensors(model, lambda tensors: {name: each for name, each in tensors.items() if name != "mtp.fc.weight"})
    with caplog.at_level(logging.INFO):
        engine = engine_for(model, speculate="auto", **SMALL)
    [summary] = [each for each in caplog.messages if each.startswith("not drafting")]
    assert "mtp.fc.weight is missing" in summary
    assert (engine.runner.stage.memory.hidden, run(engine, *GREEDY)) == (None, run(pair.plain, *GREEDY))
    with pytest.raises(StartupError, match=r"--speculate cannot draft with .* mtp\.fc\.weight is missing"):
        engine_for(model, speculate="mtp")

    edit_tensors(model, lambda tensors: {name: each for name, each in tensors.items() if "mtp" not in name})
    edit_json(model / "config.json", mtp_num_hidden_layers=1)
    assert plan_for(model).drafter is None
    with pytest.raises(StartupError, match="has no MTP layer"):
        engine_for(model, speculate="mtp")


def test_by_default_a_layer_in_an_unknown_format_or_whose_first_steps_fail_is_left_out(pairs, tmp_path, monkeypatch):
    pair = pairs("Qwen3.5")
    expected, model = run(pair.plain, GREEDY[1]), shutil.copytree(pair.model, tmp_path / "model")
    groups = {"mtp": {"targets": ["re:mtp.*"], "weights": {"type": "float", "num_bits": 6}}}
    config = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": groups}
    edit_json(model / "config.json", quantization_config=config)
    assert re.match("not drafting.* num_bits", plan_for(model).drafter)
    assert run(engine_for(model, speculate="auto", **SMALL), GREEDY[1]) == expected

    monkeypatch.setattr(DrafterStage, "finish", Mock(side_effect=RuntimeError("no such kernel")))
    assert run(eager(engine_for(pair.model, speculate="auto", **SMALL)), GREEDY[1]) == expected
    with pytest.raises(StartupError, match="its first steps failed: no such kernel"):
        engine_for(pair.model, speculate="mtp", **SMALL)


def test_a_layer_whose_logits_are_not_finite_is_soon_left_alone(pairs, tmp_path):
    pair, asked = pairs("DeepSeek V3"), request(PROMPTS[1], 40, temperature=0, logprobs=0)
    model = shutil.copytree(pair.model, tmp_path / "model")
    edit_tensors(model, lambda own: own | {name: own[name] * math.nan for name in own if "shared_head.norm" in name})
    engine = eager(engine_for(model, speculate="mtp", **SMALL))
    speculator = engine.scheduler.speculation
    speculator._pace, speculator.proposer.propose = SteadyPace(0.4), Mock(wraps=speculator.proposer.propose)
    assert run(engine, asked) == run(pair.plain, asked)
    assert 0 < speculator.proposer.propose.call_count < 10


def test_the_layer_is_found_in_a_second_file_that_only_the_index_names(pairs, tmp_path):
    """As llm-compressor saves it."""
    pair = pairs("Qwen3.5")
    model = shutil.copytree(pair.model, tmp_path / "model")
    tensors = load_file(pair.model / "model.safetensors")
    places = {name: "model_mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: each for name, each in tensors.items() if places[name] == file}, model / file)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    engine = engine_for(model, speculate="auto", **SMALL)
    seen = watched(engine, most=1)
    run(engine, request(PROMPTS[1], 4, temperature=0))
    assert_drafts_as(pair.head, seen)

    (model / "model_mtp.safetensors").unlink()
    with pytest.raises(StartupError, match="has none of its tensors"):
        engine_for(model, speculate="mtp", **SMALL)


def test_by_default_the_layer_never_costs_a_context_that_would_fit(pairs):
    model = pairs("DeepSeek V3").model
    tight = SMALL | {"kv_cache_memory": 8 * plan_for(model, speculate="off").ranks[0].block_bytes}
    engine, plan = engine_for(model, speculate="auto", **tight), plan_for(model, **tight)
    assert (engine.card.max_model_len, engine.runner.stage.memory.hidden) == (128, None)
    assert (plan.context, plan.ranks[0].draft, plan.drafter[:12]) == (128, 0, "not drafting")


def test_by_default_the_layer_never_takes_most_of_the_cache(tmp_path):
    """The layer is as large as DeepSeek V3's, which has 11 billion weights."""
    config = {"model_type": "deepseek_v3", "num_nextn_predict_layers": 1, "dtype": "bfloat16"}
    config |= {"num_hidden_layers": 30, "first_k_dense_replace": 30}
    config |= {"n_routed_experts": 64, "moe_intermediate_size": 4 * 2048, "n_shared_experts": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tight, roomy = (plan_for(tmp_path, "cuda", gibibytes << 30) for gibibytes in (100, 800))
    assert "% of the KV cache" in tight.drafter
    assert tight.blocks == plan_for(tmp_path, "cuda", 100 << 30, speculate="off").blocks
    assert roomy.ranks[0].weights - tight.ranks[0].weights > 2 * 11e9


def test_a_head_that_is_given_as_the_model_says_where_it_belongs(pairs):
    with pytest.raises(StartupError, match="only drafts tokens; give it as --speculate"):
        engine_for(pairs("speculators").speculate)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_hidden_size": 64}, "made for a model with a hidden size of 64, not 96"),
        ({"vocab_size": 301}, "made for a model with a vocabulary of 301, not 300"),
        ({TAPS: [2, 9]}, r"inputs of layers \[2, 9\], but the model has 7"),
        ({"speculators_model_type": "dflash"}, "'dflash'; it must be eagle3"),
        ({"draft_vocab_size": 50}, "d2t must hold a whole number for each of its 50 tokens"),
        ({"intermediate_size": 32}, r"gate_proj\.weight is \[64, 96\], not \[32, 96\]"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(pairs, tmp_path, changes, message):
    pair = pairs("EAGLE")
    edit_json(shutil.copytree(pair.speculate, tmp_path / "head") / "config.json", **changes)
    with pytest.raises(StartupError, match=f"--speculate cannot draft with the EAGLE-3 head .*{message}"):
        engine_for(pair.model, speculate=str(tmp_path / "head"), **SMALL)
