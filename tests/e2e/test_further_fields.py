"""The request fields that vLLM adds to OpenAI's, through a real server. The oracle is the tokenizer."""

import pytest

from tests.support.fleets import fleet, stand_in
from tests.support.http import call
from tests.support.tokenizers import BOS, EOS, byte_level
from tokenloom.errors import InvalidArgumentError

TOKENIZER = byte_level()
A, B = map(TOKENIZER.token_to_id, "ab")


def text(served, **options):
    return served.client.generate("Hi", seed=1, **{"max_tokens": 40} | options).choices[0].text


def test_only_allowed_tokens_are_drawn_and_no_bad_word_is_completed(served):
    settings = {"allowed_token_ids": [A, B], "temperature": 1000}
    assert set(free := text(served, **settings)) == {"a", "b"}
    assert "bb" in free
    assert "bb" not in text(served, bad_words="bb", **settings)


def test_the_text_keeps_its_stop_string_or_stop_token_on_request(served):
    assert text(served, allowed_token_ids=[A], stop="aaa") == ""
    assert text(served, allowed_token_ids=[A], stop="aaa", include_stop_str_in_output=True) == "aaa"
    assert text(served, allowed_token_ids=[A], stop_token_ids=[A], include_stop_str_in_output=True) == "a"


def test_special_tokens_show_on_request(served):
    shown = {"skip_special_tokens": False}
    assert text(served, allowed_token_ids=[BOS], max_tokens=2) == ""
    assert text(served, allowed_token_ids=[BOS], max_tokens=2, **shown) == TOKENIZER.id_to_token(BOS) * 2
    assert text(served, allowed_token_ids=[EOS], **shown) == ""
    assert text(served, allowed_token_ids=[EOS], include_stop_str_in_output=True, **shown) == TOKENIZER.id_to_token(EOS)


def test_a_chat_is_scored_and_cut_to_its_last_tokens(served):
    messages = [{"role": "user", "content": "Tell me about the weather."}]
    whole = served.client.tokenize(messages)
    for most in (None, 5, 5000):
        answer = served.client.generate(messages=messages, max_tokens=1, prompt_logprobs=0, truncate_prompt_tokens=most)
        assert [score.token_id for score in answer.prompt_logprobs] == whole[-(most or 0) :]


def test_a_prompt_past_the_context_is_cut_to_leave_room_for_the_answer():
    with fleet(stand_in("--max-model-len=64")) as (router, _):
        for given in ({"prompt": "a b " * 5000}, {"prompt_token_ids": [A] * 20_000}):
            usage = router.client.generate(**given, max_tokens=3, truncate_prompt_tokens=-1).usage
            assert (usage.prompt_tokens, usage.completion_tokens) == (61, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids holds token id 1000000"),
        ({"allowed_token_ids": [A] * 65_537}, "at most 65536 are allowed"),
        ({"bad_words": ["a"] * 257}, "at most 256 are allowed"),
        ({"bad_words": [""]}, r"the length of bad_words\[0\] is 0"),
        ({"bad_words": ["a"], "allowed_token_ids": [A]}, "no token can come next"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused(served, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        text(served, **options)


def test_truncation_leaves_room_for_the_default_length_of_a_completion():
    body = {"prompt": [A] * 100, "truncate_prompt_tokens": -1, "ignore_eos": True}
    with fleet(stand_in("--max-model-len=64")) as (router, _):
        usage = call(router, "/v1/completions", body).json["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (48, 16)


def test_the_client_tokenizes_the_prompt_that_generate_uses(served):
    messages, options = [{"role": "user", "content": "Hi"}], {"documents": [{"text": "Rain."}]}
    usage = served.client.generate(messages=messages, max_tokens=1, **options).usage
    assert (
        len(served.client.tokenize(messages)) < len(served.client.tokenize(messages, **options)) == usage.prompt_tokens
    )
