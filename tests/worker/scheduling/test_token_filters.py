"""`allowed_token_ids` and `bad_words` in the engine. The oracle is transformers, and then the plain engine."""

import re
from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import load_oracle
from tests.support.drafting import eager
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.overlapping import overlap
from tests.support.tokenizers import EOS
from tests.worker.scheduling.test_grammars import TOKENIZER, matching

FEW = [40, 41, 42]
BANNED = ((40, 40), (41, 41), (42, 42), (41, 40, 41), (42, 41, 40, 42))


def bits(*tokens):
    return sum(1 << token for token in tokens).to_bytes(max(tokens) // 8 + 1, "little")


def digits(text):
    return tuple(map(TOKENIZER.token_to_id, text))


FILTERS = {"allowed_tokens": bits(*FEW, 43), "banned_sequences": BANNED}
REQUESTS = [
    request(random_tokens(20, 1), 60, temperature=0, **FILTERS),
    request(random_tokens(20, 2), 60, seed=3, temperature=5, **FILTERS),
    matching("[0-2]{40}", temperature=5, allowed_tokens=bits(*digits("019")), banned_sequences=(digits("11"),)),
    request(random_tokens(20, 4), 30, seed=4),
]


@pytest.fixture(scope="module")
def engine(tiny):
    return engine_for(tiny)


@pytest.fixture(scope="module")
def expected(engine):
    return [run(engine, each)[0] for each in REQUESTS]


def test_greedy_decoding_gives_the_tokens_of_transformers(tiny, expected):
    prompt = REQUESTS[0].prompt
    output = load_oracle(tiny).generate(
        torch.tensor([prompt]),
        max_new_tokens=60,
        do_sample=False,
        bad_words_ids=[list(each) for each in BANNED],
        prefix_allowed_tokens_fn=lambda *_: [*FEW, 43],
    )
    assert expected[0].tokens == output[0, len(prompt) :].tolist()


def test_a_grammar_and_the_filters_all_hold(expected):
    text = TOKENIZER.decode(expected[2].tokens)
    assert re.fullmatch("[01]{40}", text)
    assert "1" in text
    assert "11" not in text


def test_the_prompt_does_not_count_towards_a_bad_word(engine):
    [answer] = run(engine, request([7, 40], 1, allowed_tokens=bits(41), banned_sequences=((40, 41),)))
    assert answer.tokens == [41]


@needs_kernels
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("speculate", ["off", "ngram"])
def test_draft_tokens_and_tokens_in_flight_change_nothing(tiny, expected, monkeypatch, speculate, depth):
    if depth > 1:
        overlap(monkeypatch, depth)
    engine = engine_for(tiny, speculate=speculate)
    assert run(eager(engine) if speculate == "ngram" else engine, *REQUESTS) == expected
    assert bool(engine.scheduler.totals.accepted_tokens) == (speculate == "ngram")


@needs_kernels
def test_an_answer_that_is_resumed_inside_a_bad_word_goes_on_the_same(engine, expected):
    tokens = expected[1].tokens
    resumed = run(engine, *(replace(REQUESTS[1], choices={0: tokens[:done]}) for done in range(1, 12)))
    assert [answer.tokens for answer in resumed] == [tokens[done:] for done in range(1, 12)]


@pytest.mark.parametrize(
    "stuck",
    [
        request([5], allowed_tokens=bits(40), banned_sequences=((40, 40, 40),)),
        request([5], allowed_tokens=bits(EOS), stop_token_ids=frozenset({EOS}), min_tokens=2),
        matching("[0-9]+", allowed_tokens=bits(TOKENIZER.token_to_id("a"))),
    ],
)
def test_a_request_with_no_token_left_is_told_so_and_harms_no_other(engine, expected, stuck):
    failed, beside = run(engine, stuck, REQUESTS[3])
    assert "no token can come next: allowed_token_ids and bad_words" in failed.error
    assert beside.tokens == expected[3].tokens
