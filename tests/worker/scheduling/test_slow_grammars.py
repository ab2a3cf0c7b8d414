"""A slow grammar delays only its own request, and changes no answer. The oracle is the same engine at full speed."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import llguidance
import pytest

from tests.support.drafting import eager
from tests.support.engines import Answer, engine_for, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.overlapping import overlap
from tests.worker.scheduling.test_grammars import PHONE, matching
from tokenloom_worker.grammars import budget, guide
from tokenloom_worker.grammars.budget import MaskBudget
from tokenloom_worker.grammars.guide import GrammarGuide
from tokenloom_worker.runner import masks

pytestmark = needs_kernels

REQUESTS = [
    matching(PHONE, 1, n=2, logprobs=1, prompt_logprobs=0),
    matching('(\\{"key": [0-2]\\}, ){3}', 2, presence_penalty=1),
    matching("a+", 3, logit_bias={1: 100}, min_tokens=5, tokens=12),
    request([5, 6], 60, seed=4),
]


@pytest.fixture(scope="module")
def expected(tiny):
    return run(engine_for(tiny), *REQUESTS)


@pytest.mark.parametrize(("depth", "stuck_at"), [(1, 0), (1, 7), (2, 7)])
def test_others_finish_while_a_mask_is_stuck(tiny, expected, monkeypatch, depth, stuck_at):
    overlap(monkeypatch, depth)
    engine, go, bits_after = engine_for(tiny), threading.Event(), GrammarGuide._bits_after
    stuck = []

    def held_up(self, ahead):
        if self.budget is stuck[0].budget and len(self._answer) + len(ahead) >= stuck_at:
            assert go.wait(120)
        return bits_after(self, ahead)

    monkeypatch.setattr(GrammarGuide, "_bits_after", held_up)
    answers = {(key, choice): Answer() for key, each in enumerate(REQUESTS) for choice in each.choices}
    for key, each in enumerate(REQUESTS):
        engine.add(key, each)
    stuck.append(engine.scheduler.queue.waiting[0][0].guide)
    while (events := engine.step()) is not None:
        for event in events:
            answers[event.key, event.choice].add(event)
        if answers[3, 0].finish_reason and not go.is_set():
            assert len(answers[0, 0].tokens) <= stuck_at
            go.set()
    assert list(answers.values()) == expected


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("disturbance", ["every mask is slow", "no step waits"])
def test_postponed_draws_change_no_answer(tiny, expected, monkeypatch, depth, disturbance):
    overlap(monkeypatch, depth)
    engine, steps = eager(engine_for(tiny, speculate="ngram", kv_cache_memory=16 * 8192)), []
    if disturbance == "no step waits":
        result = masks.MaskJob.result
        monkeypatch.setattr(
            masks.MaskJob, "result", lambda job: steps.append(len(steps) % 3 or job.end()) or result(job)
        )
    else:
        monkeypatch.setattr(guide, "SLOW", -1)
    assert run(engine, *REQUESTS) == expected
    [resumed] = run(engine, replace(REQUESTS[1], choices={0: expected[2].tokens[:9]}))
    assert (resumed.tokens, engine.scheduler.load.kv_cache_usage) == (expected[2].tokens[9:], 0)


def test_an_ambiguous_grammar_that_passes_its_cpu_time_ends_with_the_reason(tiny, expected, monkeypatch):
    monkeypatch.setattr(budget, "_LIMIT", 0.05)
    monkeypatch.setattr(budget, "_LIMIT_PER_TOKEN", 0)
    ambiguous = replace(matching("", tokens=400, min_tokens=400, n=8), grammar="start: s\ns: s s | s s s | /[a-z ]/")
    *choices, beside = run(engine_for(tiny), ambiguous, REQUESTS[3])
    assert "the grammar is too slow to enforce" in choices[0].error
    assert beside == expected[-1]


@pytest.mark.parametrize(("seconds", "contended", "share"), [(0.2, True, 0.25), (0.2, False, 1), (0.0004, True, 1)])
def test_slow_masks_get_a_quarter_of_a_core_while_others_run(monkeypatch, seconds, contended, share):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(budget, "time", clock)
    account = MaskBudget()
    for _ in range(20_000):
        account.refill(contended)
        if account.overdrawn:
            clock.now += 0.01
        else:
            account.charge(seconds)
            clock.now += seconds
    assert account.used / clock.now == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("slow", [1, -1], ids=["quick", "slow"])
def test_a_mask_that_fails_in_mid_answer_ends_its_request_with_an_error_and_never_as_a_whole_answer(
    tiny, monkeypatch, slow
):
    monkeypatch.setattr(guide, "SLOW", slow)
    limits = llguidance.LLParserLimits
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **given: limits(**given, step_max_items=300))
    ambiguous = replace(matching("", logit_bias={1: -100}), grammar="start: s\ns: s s | s s s | /[a-z ]/")
    [answer] = run(engine_for(tiny), ambiguous)
    assert (answer.finish_reason, "Too many items" in answer.error, len(answer.tokens) > 2) == (None, True, True)
