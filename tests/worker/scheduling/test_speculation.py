"""Speculation may change how many steps an answer takes, and nothing else. The oracle is the same engine without it."""

import itertools
import math
import random
from dataclasses import replace

import pytest

from tests.support.checkpoints import edit_tensors, save_tiny
from tests.support.drafting import SteadyPace, eager
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.overlapping import overlap
from tests.support.plans import plan_for
from tests.support.threaded_ranks import two_ranks
from tests.support.tokenizers import sentencepiece
from tests.worker.scheduling.test_grammars import PHONE, matching
from tokenloom.errors import StartupError
from tokenloom_worker.scheduling.pace import Pace
from tokenloom_worker.scheduling.plan import Limits, Slice, SliceResult
from tokenloom_worker.scheduling.scheduler import Scheduler
from tokenloom_worker.speculation.policy import Speculator
from tokenloom_worker.speculation.prompt_lookup import PromptLookup

pytestmark = needs_kernels

FEW = dict.fromkeys(range(40, 43), 30.0)  # an answer of so few tokens repeats itself
REQUESTS = [
    request(random_tokens(30, 1), 70, temperature=0, logit_bias=FEW, logprobs=2, prompt_logprobs=1),
    request(random_tokens(15, 2), 65, seed=5, n=3, logit_bias=FEW, top_p=0.9, logprobs=0),
    request(random_tokens(16, 3), 60, seed=6, logit_bias=FEW, repetition_penalty=1.05, frequency_penalty=0.1),
    request(random_tokens(5, 4), 80, seed=7, logit_bias=FEW, min_tokens=40, stop_token_ids=frozenset({41})),
    request(random_tokens(33, 5), 50, seed=8, temperature=0.3),
    request(random_tokens(40, 6), 50, temperature=0),
    matching(PHONE, logprobs=1),
    matching('(\\{"key": [0-2]\\}, ){6}', 1, presence_penalty=1),
]


@pytest.fixture(scope="module")
def expected(tiny):
    return run(engine_for(tiny), *REQUESTS)


@pytest.fixture(scope="module")
def draft(tiny, tmp_path_factory):
    """The served model, a little disturbed and with a shorter context."""
    folder = save_tiny(tmp_path_factory.mktemp("draft"), "llama", max_position_embeddings=72)
    edit_tensors(folder, lambda tensors: {name: each.bfloat16().float() * 1.05 for name, each in tensors.items()})
    return str(folder)


@pytest.mark.parametrize("proposer", ["ngram", "draft"])
@pytest.mark.parametrize(("depth", "blocks"), [(0, 400), (0, 14), (2, 400), (2, 14)])
def test_draft_tokens_change_no_token_and_no_logprob(tiny, draft, expected, monkeypatch, proposer, depth, blocks):
    if depth:
        overlap(monkeypatch, depth)
    speculate = draft if proposer == "draft" else proposer
    engine = eager(engine_for(tiny, speculate=speculate, kv_cache_memory=blocks * 8192, max_batch_size=24))
    for cache in engine.runner.stage.caches.values():
        cache.keys.fill_(math.nan)
        cache.values.fill_(math.nan)
    assert run(engine, *REQUESTS) == expected
    assert [answer for each in REQUESTS for answer in run(engine, each)] == expected  # now from the prefix cache
    totals = engine.scheduler.totals
    assert 50 < totals.accepted_tokens < totals.draft_tokens
    assert (totals.preemptions > 0, engine.scheduler.load.kv_cache_usage) == (blocks == 14, 0)
    if proposer == "draft":
        pool = engine.scheduler.speculation.proposer.cache.pool
        assert pool.available == pool.size


def test_blocks_that_draft_tokens_filled_serve_later_prompts(tiny):
    engine = eager(engine_for(tiny, speculate="ngram"))
    [first] = run(engine, REQUESTS[0])
    longer = request([*REQUESTS[0].prompt, *first.tokens], 8, temperature=0, logprobs=1)
    [answer] = run(engine, longer)
    assert (answer.cached_tokens, [answer]) == (96, run(engine_for(tiny), longer))


def test_a_draft_that_is_the_model_itself_is_always_right_also_when_sampling(tiny):
    engine = eager(engine_for(tiny, speculate=str(tiny), max_model_len=1024))
    for _ in range(2):  # it has to catch up in pieces, and then finds the prompt in its cache
        run(engine, request(random_tokens(500), 100, seed=3, n=2, top_k=50))
    assert engine.scheduler.totals.accepted_tokens == engine.scheduler.totals.draft_tokens > 300


def test_draft_tokens_reach_every_rank(tiny):
    with two_ranks(tiny, speculate="off") as plain, two_ranks(tiny, speculate="ngram") as drafting:
        assert run(eager(drafting), *REQUESTS[:2]) == run(plain, *REQUESTS[:2])
    assert drafting.scheduler.totals.accepted_tokens > 20


def test_an_unfit_draft_is_refused_at_start(tiny, tmp_path):
    with pytest.raises(StartupError, match="--speculate is neither ngram, mtp, off nor a usable model"):
        engine_for(tiny, speculate=str(tmp_path))
    sentencepiece().save(str(save_tiny(tmp_path, "llama") / "tokenizer.json"))
    with pytest.raises(StartupError, match="another vocabulary"):
        engine_for(tiny, speculate=str(tmp_path))


def test_the_plan_sets_memory_aside_for_a_draft(tiny, draft):
    stage = engine_for(tiny, speculate=draft).scheduler.speculation.proposer._runner.stage
    held = stage.decoder.nbytes + sum(part.nbytes for cache in stage.caches.values() for part in cache.by_block)
    assert plan_for(tiny).ranks[0].draft == 0 < held < plan_for(tiny, speculate=draft).ranks[0].draft


def steps_for(texts, prompt_length, pace):
    """Runs a scheduler on a model that writes these texts. Returns its steps and its totals."""
    scheduler = Scheduler(Limits(4096, 16, 4096, 4096, 64), pace=pace, speculation=Speculator(PromptLookup(), pace))
    for key, text in enumerate(texts):
        scheduler.add(key, request(text[:prompt_length], len(text) - prompt_length, seed=key))
    for steps in itertools.count():
        if not (plan := scheduler.plan()):
            return steps, scheduler.totals
        results = []
        for piece in plan.slices:
            rest = texts[piece.draw.sampling.seed][piece.draw.position :]
            right = len(list(itertools.takewhile(bool, map(int.__eq__, piece.draft_tokens, rest))))
            results.append(SliceResult(rest[: right + 1]))
        scheduler.commit(plan, results)
    return None


def test_lookup_drafts_far_while_copying_and_hardly_at_all_in_new_text():
    text = random_tokens(300)
    steps, totals = steps_for([text + text[:100] + [1] + text[101:]], 300, SteadyPace(0.15))
    assert (steps < 70, totals.accepted_tokens > 0.9 * totals.draft_tokens) == (True, True)
    for alphabet in (20, 300):
        _, totals = steps_for([random.Random(0).choices(range(alphabet), k=1300)], 300, SteadyPace(0.15))
        assert 0.15 * totals.draft_tokens - totals.accepted_tokens < 0.02 * 1000  # time lost, in steps


def test_drafting_gives_way_to_load():
    texts = [random_tokens(100, seed) * 2 for seed in range(40)]
    drafts = [steps_for(texts[:count], 100, SteadyPace(0.2))[1].draft_tokens / count for count in (1, 40)]
    assert (drafts[0] > 50, drafts[1]) == (True, 0)


def simulated_steps(scheduler, arrivals, step, row):
    """Yields each step's streams and seconds on a machine with these prices. `arrivals` are by step."""
    for number in itertools.count():
        for key, each in arrivals.get(number, {}).items():
            scheduler.add(key, each)
        if not (plan := scheduler.plan()):
            return
        seconds = step + row * sum(piece.length for piece in plan.slices)
        scheduler.pace.observe(plan.slices, seconds)
        scheduler.commit(plan, [SliceResult([7] if piece.draw else ()) for piece in plan.slices])
        yield sum(piece.length == 1 for piece in plan.slices), seconds


@pytest.mark.parametrize(("step", "row"), [(10, 1), (10, 0.1)])
def test_prompts_stretch_a_streams_steps_only_as_far_as_asked_on_any_machine(step, row):
    scheduler = Scheduler(Limits(4096, 16, 4096, 384, 64), pace=Pace(2.5))
    arrivals = {0: {0: request([5] * 8, 500)}, 5: {1: request([6] * 3000, 1), 2: request([8] * 500, 1)}}
    times = [seconds for _, seconds in simulated_steps(scheduler, arrivals, step, row)]
    assert 2.3 * (step + row) < max(times[1:]) <= 2.6 * (step + row)


@pytest.mark.parametrize(("streams", "stretch"), [(4, 2.25), (8, 2.25), (32, 6)])
def test_by_default_prompts_get_more_of_a_step_beside_many_streams(streams, stretch):
    scheduler = Scheduler(Limits(4096, 16, 4096, 384, 64), pace=Pace.default(on_host=True))
    arrivals = {0: {key: request([5] * 8, 500) for key in range(streams)}, 5: {99: request([6] * 3000, 1)}}
    times = [seconds for _, seconds in simulated_steps(scheduler, arrivals, 10, 1)]
    assert max(times[1:]) == pytest.approx(stretch * (10 + streams), rel=0.1)


def test_a_prompt_that_comes_while_a_long_one_is_computed_does_not_stall_its_stream():
    pace = Pace(2.5)
    pace.observe([Slice(9, [5], [[0]])], 10)
    arrivals = {0: {0: request([5] * 384 * 4, 200)}, 2: {1: request([6] * 1000, 1)}}
    steps = simulated_steps(Scheduler(Limits(4096, 16, 4096, 384, 64), pace=pace), arrivals, 10, 1)
    assert max(seconds for streams, seconds in steps if streams) <= 2.6 * 11


def test_a_step_time_from_shorter_contexts_does_not_starve_a_prompt():
    pace = Pace(2.5)
    pace.observe([Slice(9, [5], [[0]])], 10)
    arrivals = {0: {0: request([5] * 8, 2000)}, 1: {1: request([6] * 4000, 1)}}
    steps = simulated_steps(Scheduler(Limits(4096, 16, 4096, 384, 64), pace=pace), arrivals, 100, 1)
    assert sum(seconds > 101 for _, seconds in steps) < 100  # at the least rate it would take 500


@pytest.mark.parametrize("late", [False, True])
def test_neither_a_burst_nor_an_urgent_prompt_is_held_back(late):
    pace = Pace(2.5)
    pace.observe([Slice(9, [5], [[0]])], 10)
    second = replace(request([6] * 700, 1), priority=-late)
    arrivals = {0: {0: request([5] * 8, 4)}, 1 + late: {1: second}}  # a burst comes while its first prompt is computed
    assert len(list(simulated_steps(Scheduler(Limits(4096, 16, 4096, 384, 64), pace=pace), arrivals, 10, 1))) == 4
