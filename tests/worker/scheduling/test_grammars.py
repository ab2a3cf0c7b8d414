"""Grammars in the engine. The oracles are `re` and transformers."""

import re
import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tests.support.checkpoints import VOCAB_SIZE, edit_json, load_oracle, oracle_logprobs, save_tiny
from tests.support.engines import Answer, engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.overlapping import overlap
from tests.support.threaded_ranks import two_ranks
from tests.support.tokenizers import BOS, EOS, byte_level, sentencepiece
from tokenloom.protocol.tokens import FinishReason
from tokenloom_worker.grammars import compiler
from tokenloom_worker.grammars.budget import MaskBudget
from tokenloom_worker.grammars.guide import GrammarGuide

TOKENIZER = byte_level()
PHONE = r"\([0-9]{3}\) [a-zé世]{20,40}( ENDING)?"


def matching(regex, seed=0, tokens=200, stop=(EOS,), **sampling):
    plain = request(random_tokens(20, seed), tokens, seed=seed, stop_token_ids=frozenset(stop), **sampling)
    return replace(plain, grammar=LLMatcher.grammar_from_regex(regex))


@pytest.fixture(scope="module")
def engine(tiny):
    return engine_for(tiny)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 1e6},
        {"top_k": 1, "top_p": 1e-9, "min_p": 1},
        {"repetition_penalty": 100, "frequency_penalty": 2},
        {"logit_bias": {EOS: 100, VOCAB_SIZE - 1: 100, TOKENIZER.token_to_id("("): -100}},
        {"min_tokens": 200},
        {"n": 5},
    ],
    ids=lambda sampling: next(iter(sampling)),
)
def test_an_answer_conforms_whatever_the_sampling(engine, sampling):
    for answer in run(engine, *(matching(PHONE, seed, **sampling) for seed in range(4))):
        assert answer.finish_reason == FinishReason.STOP
        assert re.fullmatch(PHONE, TOKENIZER.decode(answer.tokens))


def test_greedy_takes_the_best_allowed_token_and_reports_the_models_own_logprobs(engine, tiny):
    asked = matching("[0-9]{12}", temperature=0, logprobs=1)
    [answer], digits = run(engine, asked), torch.tensor([TOKENIZER.token_to_id(str(digit)) for digit in range(10)])
    expected = oracle_logprobs(load_oracle(tiny), asked.prompt + answer.tokens)[-12:]
    assert answer.tokens == digits[expected[:, digits].argmax(1)].tolist()
    assert [score.logprob for score in answer.logprobs] == pytest.approx(expected[range(12), answer.tokens], abs=1e-3)
    assert [score.top[0][0] for score in answer.logprobs] == expected.argmax(1).tolist()


def test_min_tokens_holds_the_end_back_only_while_the_grammar_can_go_on(engine):
    eager = {"logit_bias": {EOS: 100}, "min_tokens": 20}
    longer, shorter = run(engine, matching("a+", **eager), matching("true|false", **eager))
    assert TOKENIZER.decode(longer.tokens) == "a" * 20
    assert TOKENIZER.decode(shorter.tokens) in ("true", "false")
    assert longer.finish_reason == shorter.finish_reason == FinishReason.STOP


def test_every_end_of_sequence_id_stays_masked_until_the_grammar_may_end(tmp_path):
    second = TOKENIZER.token_to_id("~")  # an ordinary token, which the grammar would take as text
    edit_json(save_tiny(tmp_path, "llama") / "generation_config.json", eos_token_id=[EOS, second])
    [answer] = run(engine_for(tmp_path), matching('"[ -~]{5}" *', stop=(EOS, second), logit_bias={second: 100}))
    assert re.fullmatch('"[ -}]{5}"~', TOKENIZER.decode(answer.tokens))


def test_forced_text_gains_no_space_from_a_sentencepiece_tokenizer(tmp_path):
    tokenizer = sentencepiece()
    save_tiny(tmp_path, "llama")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    [answer] = run(engine_for(tmp_path), matching("A a世 Hello"))
    assert tokenizer.decode([tokenizer.token_to_id("a"), *answer.tokens]) == "aA a世 Hello"


@needs_kernels
@pytest.mark.parametrize("depth", [1, 2])
def test_preemption_neighbours_and_running_ahead_change_no_answer(engine, tiny, monkeypatch, depth):
    requests = [matching(PHONE, seed, logprobs=1, presence_penalty=seed % 2) for seed in range(6)]
    requests += [request(random_tokens(30, seed), 60, seed=seed) for seed in range(4)]
    alone = [answer for each in requests for answer in run(engine, each)]
    overlap(monkeypatch, depth)
    crowded = engine_for(tiny, kv_cache_memory=16 * 8192, max_batch_tokens=24)
    assert run(crowded, *requests) == alone
    assert (crowded.scheduler.totals.preemptions > 0, crowded.scheduler.load.kv_cache_usage) == (True, 0)


@needs_kernels
def test_an_answer_resumes_from_its_tokens_at_any_point(engine):
    asked = matching(PHONE, 3)
    [whole] = run(engine, asked)
    cuts = range(1, len(whole.tokens))
    rests = run(engine, *(replace(asked, choices={0: whole.tokens[:cut]}) for cut in cuts))
    assert [rest.tokens for rest in rests] == [whole.tokens[cut:] for cut in cuts]


def test_a_wrong_draft_token_leaves_no_trace_in_later_masks():
    words = [*(bytes([byte]) for byte in range(256)), b"</s>", b"ab", b"bc"]
    end, ab, bc = 256, 257, 258

    class Words:
        tokens, special_token_ids, eos_token_id, bos_token_id = words, (end,), end, None

        def __call__(self, text):
            return list(text)

    grammar, job = 'start: "b" W "c" | "a" W "b"\nW: /[bc]*a/', Future()
    job.set_result(compiler._compile(grammar, LLTokenizer(TokenizerWrapper(Words()))))
    drafting, plain = (GrammarGuide(job, [], frozenset([end]), MaskBudget()) for _ in range(2))
    assert drafting.mask([ab], True)
    drafting.accept(bc), plain.accept(bc)
    assert drafting.mask([], True) == plain.mask([], True)


def test_masks_reach_every_rank(tiny):
    with two_ranks(tiny) as engine:
        _, answer = run(engine, request([5], 60), matching(PHONE))
    assert re.fullmatch(PHONE, TOKENIZER.decode(answer.tokens))


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ("start: <[999]>", "999"),
        ("start: <nowhere>", "nowhere"),
        ('start: start "a"', "no text can go on"),
        ('start: a\na[stop="x"]: /.*/', "stop="),
        (f'start: "a" <[{BOS}]> "b"', "needs a token that stops"),
        ('start: "a" endless\nendless: "b" endless2\nendless2: endless2 "c"', "no text can go on"),
    ],
)
def test_a_grammar_that_cannot_be_followed_fails_only_its_request(engine, grammar, reason):
    bad, good = run(engine, replace(matching("", stop=(BOS, EOS)), grammar=grammar), matching("[ab]{30}"))
    assert reason in bad.error
    assert len(good.tokens) == 30
    assert engine.scheduler.load.kv_cache_usage == 0


def test_others_go_on_while_a_grammar_compiles_and_it_compiles_once(engine, monkeypatch):
    compile_now, go, compiled = compiler._compile, threading.Event(), []
    monkeypatch.setattr(compiler, "_compile", lambda *given: go.wait() and (compiled.append(1) or compile_now(*given)))
    answers = {-1: Answer(), -2: Answer(), -3: Answer(), -4: Answer()}
    for key, each in zip(answers, [*[matching("slow{9}")] * 3, request([5], 10)], strict=True):
        engine.add(key, each)
    while (events := engine.step()) is not None:
        for event in events:
            answers[event.key].add(event)
        if answers[-4].finish_reason and not go.is_set():
            assert not answers[-1].tokens
            engine.abort(-3)
            go.set()
    assert [TOKENIZER.decode(answers[key].tokens) for key in (-1, -2, -3)] == ["slo" + "w" * 9] * 2 + [""]
    assert (compiled, engine.scheduler.load.running) == ([1], 0)
