"""One table: on every kind of layer, nothing that goes on in a worker changes a bit of an answer."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from tests.support.architectures import FAMILIES, FULL, GEMMA_4_SHARING, SLIDING, native
from tests.support.drafting import eager
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.overlapping import overlap
from tests.support.plans import assert_as_planned, plan_for
from tests.support.tokenizers import EOS
from tests.support.transfers import run_split
from tests.worker.scheduling.test_grammars import PHONE, matching
from tokenloom_worker.grammars import guide
from tokenloom_worker.memory import cache_size

pytestmark = needs_kernels

# Two window layers lie side by side in the room of a full one, and the last two read others' keys.
GEMMA = {"global_head_dim": 32, "num_hidden_layers": 7, "layer_types": [*[SLIDING] * 4, FULL, SLIDING, FULL]}
KINDS = {
    "full attention": FAMILIES["llama"],
    "windows and sinks": FAMILIES["gpt_oss"],
    "shared KV and unequal heads": native("gemma4_text", **GEMMA_4_SHARING | GEMMA),
    "latent attention": FAMILIES["deepseek_v3"],
    "gated delta net": FAMILIES["qwen3_5"],
    "Mamba-2": FAMILIES["granitemoehybrid"],
    "short convolutions": FAMILIES["lfm2"],
}
CONTEXT = 256
FEW = dict.fromkeys(range(40, 43), 30.0)  # an answer of so few tokens repeats itself, so that lookups draft
REQUESTS = [
    request(random_tokens(150, 1), 40, seed=1, logit_bias=FEW, logprobs=2),
    request(random_tokens(48, 2), 30, seed=2, n=2, logit_bias=FEW, presence_penalty=0.2, logprobs=1),
    request(random_tokens(1, 3), 70, temperature=0, logprobs=1),
    request(random_tokens(150, 1)[:100], 20, seed=4, logprobs=0, prompt_logprobs=0),
    matching(PHONE, 5, tokens=25, logprobs=1),
]


def start(model, **options):
    """An engine whose caches are full of NaN, so that reading what was never written shows."""
    engine = engine_for(model, **{"max_model_len": CONTEXT, "kv_cache_memory": 16 << 20, "threads": 1} | options)
    memory = engine.runner.stage.memory
    for part in (*memory.by_block, *memory.by_slot):
        part.fill_(math.nan)
    return engine


def cold(each, salt):
    return replace(each, cache_salt=salt)


@dataclass
class Served:
    model: Path
    engine: object
    alone: list  # the answer to each choice of `REQUESTS`, computed by itself and from nothing


@pytest.fixture(scope="module", params=KINDS)
def served(request, tmp_path_factory):
    KINDS[request.param](model := tmp_path_factory.mktemp("kind"))
    engine = start(model)
    assert bool(engine.scheduler.limits.groups.strides) == ("unequal" in request.param)
    choices = [replace(each, choices={choice: ()}) for each in REQUESTS for choice in each.choices]
    alone = [run(engine, cold(each, f"alone {index}"))[0] for index, each in enumerate(choices)]
    assert [(answer.error, answer.cached_tokens) for answer in alone] == [(None, 0)] * len(alone)
    return Served(model, engine, alone)


def test_the_plan_knows_the_caches(served):
    assert_as_planned(served.engine, served.model, max_model_len=CONTEXT)


def test_under_load(served):
    crowd = [request(random_tokens(1 + 7 * seed, seed), 3 + seed, seed=seed) for seed in range(12)]
    assert run(served.engine, *crowd[:6], *(cold(each, "load") for each in REQUESTS), *crowd[6:])[6:-6] == served.alone


def test_from_the_cache(served):
    [again] = run(served.engine, cold(REQUESTS[0], "alone 0"))
    assert (again, again.cached_tokens) == (served.alone[0], 144)


def test_in_the_next_turn_of_a_chat_whose_template_rewrites_the_end(served):
    history = [*random_tokens(200, 6), EOS]
    first, second = (
        request([*history, *random_tokens(length, length)], 8, seed=7, stop_token_ids=frozenset({EOS}), logprobs=1)
        for length in (20, 40)
    )
    run(served.engine, first)
    [answer] = run(served.engine, second)
    assert ([answer], answer.cached_tokens) == (run(served.engine, cold(second, "turn")), 192)


def test_across_a_failover(served):
    whole = served.alone[0]
    [rest] = run(served.engine, replace(cold(REQUESTS[0], "another worker"), choices={0: whole.tokens[:17]}))
    assert (rest.tokens, rest.logprobs, rest.cached_tokens) == (whole.tokens[17:], whole.logprobs[17:], 0)


def test_with_blocks_from_another_worker(served):
    """The sender has small chunks, so its windows slide on before the end. A second request extends a cached one."""
    sender, receiver = start(served.model, max_batch_tokens=24), served.engine
    longer = request([*REQUESTS[0].prompt, *random_tokens(83, 9)], 8, n=2, seed=9, logprobs=1)
    begun = replace(REQUESTS[0], choices={0: served.alone[0].tokens[:27]}, cache_salt="handed over")
    for each, moved in ((cold(REQUESTS[0], "split"), 144), (cold(longer, "split"), 224 - 144), (begun, 176)):
        before = receiver.scheduler.transfers.totals.received_tokens
        assert run_split(sender, receiver, each) == run(sender, cold(each, f"alone {moved}"))
        assert receiver.scheduler.transfers.totals.received_tokens - before == moved
    assert sender.scheduler.cache.usage == receiver.scheduler.cache.usage == 0


def test_in_small_chunks_on_more_threads_and_after_preemption_and_swap(served, monkeypatch):
    monkeypatch.setattr(cache_size, "_count_states", lambda rank, *_: 7 if rank.recurrent_layers else 0)
    plan = plan_for(served.model, max_model_len=CONTEXT)
    needs, blocks = plan.ranks[0], plan.groups.most_blocks(CONTEXT, 16, chunk=13)
    tight = {"kv_cache_memory": blocks * needs.block_bytes + 7 * needs.state_bytes, "swap_space": 8 << 20}
    engine = start(served.model, max_batch_tokens=13, threads=3, **tight)
    older = request(random_tokens(30, 8), 220, seed=8)  # grows until it needs nearly every block
    assert run(engine, older, *REQUESTS)[1:] == served.alone
    assert engine.scheduler.totals.preemptions > 0 < engine.scheduler.cache.host.loaded
    states = engine.scheduler.cache.states
    assert not states or states.host.loaded > 0


def test_with_prompt_lookup_in_graphs_that_run_ahead_while_masks_come_late(served, monkeypatch):
    replayed = overlap(monkeypatch)
    monkeypatch.setattr(guide, "SLOW", -1)
    engine = eager(start(served.model, speculate="ngram", max_batch_size=16))
    assert run(engine, *REQUESTS) == served.alone
    assert replayed
    assert 0 < engine.scheduler.totals.accepted_tokens < engine.scheduler.totals.draft_tokens


def test_with_a_draft_model_of_the_same_kind(served):
    """The draft is the model itself. It knows nothing of biases, so it errs, but only in requests that have them."""
    engine = eager(start(served.model, speculate=str(served.model)))
    totals = engine.scheduler.totals
    assert run(engine, REQUESTS[2]) == served.alone[3:4]
    assert 30 < totals.accepted_tokens == totals.draft_tokens
    assert run(engine, *REQUESTS) == served.alone
    assert totals.accepted_tokens < totals.draft_tokens
