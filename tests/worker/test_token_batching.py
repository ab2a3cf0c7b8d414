"""Which tokens a worker sends at once, and which it joins."""

import pytest

from tests.support.engines import engine_for, random_tokens, request
from tests.support.overlapping import overlap
from tokenloom.protocol.request import FinishReason
from tokenloom.protocol.tokens import TokenEvent, TokenScore
from tokenloom_worker.server.token_batching import Gatherer


def sizes(interval, step, count=8):
    gatherer = Gatherer(interval)
    return [
        len(event.token_ids) for token in range(count) for event in gatherer.take([TokenEvent(0, 0, [token])], step)
    ]


@pytest.mark.parametrize(
    ("interval", "step", "expected"),
    [(0.02, 0.011, [1] * 8), (0.02, 0.009, [2] * 4), (0.02, 0.0001, [4] * 2), (0, 0.0001, [1] * 8)],
)
def test_tokens_are_joined_only_while_the_interval_allows(interval, step, expected):
    assert sizes(interval, step) == expected


@pytest.mark.parametrize(
    "urgent",
    [
        TokenEvent(1, 0, (9,), cached_tokens=0),
        TokenEvent(1, 0, (9,), (), FinishReason.STOP),
        TokenEvent(0, 0, error="x"),
    ],
)
def test_a_first_token_a_last_one_or_an_error_goes_at_once_behind_what_was_held(urgent):
    gatherer, held = Gatherer(1), TokenEvent(0, 0, (5,))
    assert gatherer.take([held], 0) == []
    assert gatherer.take([urgent], 0) == [held, urgent]
    assert gatherer.release() == []


def test_each_choice_keeps_its_tokens_and_scores_in_order():
    gatherer, scores = Gatherer(1), [TokenScore(token, -1.0, []) for token in range(3)]
    gatherer.take([TokenEvent(0, 0, (0,), scores[:1]), TokenEvent(0, 1, (7,))], 0)
    assert gatherer.take([TokenEvent(0, 0, (1, 2), scores[1:], FinishReason.LENGTH)], 0) == [
        TokenEvent(0, 0, (0, 1, 2), tuple(scores), FinishReason.LENGTH),
        TokenEvent(0, 1, (7,)),
    ]


@pytest.mark.parametrize("depth", [1, 2])
def test_an_engine_warns_of_each_step_that_waits_for_a_prompt(tiny, monkeypatch, depth):
    overlap(monkeypatch, depth)
    engine, warned = engine_for(tiny, max_batch_tokens=65), []
    engine.add(0, request([5], 20))
    engine.step()
    assert engine.only_decodes
    engine.add(1, request(random_tokens(192), 1))
    while not warned or not any(event.key == 1 for event in engine.step()):
        warned.append(not engine.only_decodes)
    assert all(warned)
    assert engine.only_decodes
