"""Chat completions: reasoning, the template's arguments, and the shape of a stream."""

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.http import call, events
from tests.support.scripted_worker import ECHO, THOUGHT, say
from tests.support.tokenizers import BOS, byte_level

PATH = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
WEATHER = {"type": "function", "function": {"name": "weather"}}


def whole(server, **body):
    reply = call(server, PATH, {"messages": HI} | body)
    assert reply.status == 200, reply.text
    ChatCompletion.model_validate(reply.json, strict=True)
    return reply.json


def streamed(server, **body):
    chunks = events(call(server, PATH, {"messages": HI, "stream": True} | body).text)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    return chunks


def prompt_of(server, **body):
    return bytes.fromhex(whole(server, **body)["choices"][0]["message"]["content"]).decode()


@pytest.mark.parametrize("said", ["", "Hi", "A longer answer, in several steps."])
def test_the_role_and_the_finish_reason_come_without_text(actor, said):
    chunks = streamed(actor, messages=[{"role": "user", "content": say(said)}], n=2)
    for index in range(2):
        first, *middle, last = (each["choices"][0] for each in chunks if each["choices"][0]["index"] == index)
        assert (first["delta"], first["finish_reason"]) == ({"role": "assistant", "content": ""}, None)
        assert (last["delta"], last["finish_reason"]) == ({}, "stop")
        assert "".join(each["delta"]["content"] for each in middle) == said


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_goes_both_ways_under_both_names(actor, name):
    answer = whole(actor)
    message = answer["choices"][0]["message"]
    assert (message[name], message["content"]) == (THOUGHT, "Hello.")
    assert "".join(chunk["choices"][0]["delta"].get(name, "") for chunk in streamed(actor)) == THOUGHT
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == len(f"<think>\n{THOUGHT}\n</think>")

    history = [*HI, {"role": "assistant", "content": "So.", name: "Hm."}, {"role": "user", "content": ECHO}]
    assert "[assistant]\n<think>\nHm.\n</think>\n\nSo." in prompt_of(actor, messages=history)


@pytest.mark.parametrize(
    ("fields", "before", "after"),
    [
        ({"reasoning_effort": "none"}, "", "</s>[assistant]\n<think>\n\n</think>\n\n"),
        ({"chat_template_kwargs": {"mood": "calm"}}, "[mood]\ncalm</s>", "</s>[assistant]\n"),
        ({"documents": [{"text": "Owls"}]}, '[documents]\n[{"text": "Owls"}]</s>', "</s>[assistant]\n"),
        ({"add_generation_prompt": False}, "", "</s>"),
        ({"continue_final_message": True}, "", ""),
    ],
)
def test_the_templates_arguments_reach_it_in_a_chat_and_in_tokenize(actor, fields, before, after):
    body = {"messages": [{"role": "user", "content": ECHO}, {"role": "assistant", "content": "So"}], **fields}
    expected = f"{before}[user]\n{ECHO}</s>[assistant]\nSo{after}"
    assert prompt_of(actor, **body) == expected
    assert call(actor, "/detokenize", call(actor, "/tokenize", body).json).json["prompt"] == expected


def test_only_an_allowed_tool_is_called_and_a_custom_one_gets_its_text(served):
    form = {"type": "grammar", "grammar": {"syntax": "lark", "definition": 'start: "+a" | "-a"'}}
    patch = {"type": "custom", "custom": {"name": "patch", "format": form}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [patch]}}
    body = {"tools": [WEATHER, patch], "tool_choice": choice, "parallel_tool_calls": False, "n": 4, "seed": 1}
    messages = [each["message"] for each in whole(served, **body)["choices"]]
    assert {each["tool_calls"][0]["custom"]["input"] for each in messages} <= {"+a", "-a"}
    result = {"role": "tool", "tool_call_id": messages[0]["tool_calls"][0]["id"], "content": "Done"}
    assert whole(served, **body, messages=[*HI, messages[0], result])["choices"][0]["finish_reason"] == "tool_calls"


def test_prompt_logprobs_are_those_of_grpc_in_vllms_shape(served):
    _, *expected = served.client.generate(messages=HI, max_tokens=1, prompt_logprobs=2).prompt_logprobs
    fields = {"max_tokens": 1, "prompt_logprobs": 2}
    completion = call(served, "/v1/completions", {"prompt": served.client.tokenize(HI), **fields}).json
    for holder in (whole(served, **fields), streamed(served, **fields)[0], completion["choices"][0]):
        first, *scores = holder["prompt_logprobs"]
        assert first is None
        for score, wanted in zip(scores, expected, strict=True):
            assert score[str(wanted.token_id)]["logprob"] == wanted.logprob
            assert [score[str(top.token_id)]["rank"] for top in wanted.top] == [1, 2]


A, B = (byte_level().token_to_id(letter) for letter in "ab")


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"allowed_token_ids": [A]}, "aaa"),
        ({"allowed_token_ids": [A, B], "bad_words": ["a"]}, "bbb"),
        ({"allowed_token_ids": [A], "stop": "aa", "include_stop_str_in_output": True}, "aa"),
        ({"allowed_token_ids": [BOS], "skip_special_tokens": False}, "<s>" * 3),
    ],
)
def test_vllms_fields_for_tokens_and_their_text_are_honoured(served, fields, text):
    assert whole(served, max_tokens=3, **fields)["choices"][0]["message"]["content"] == text


def test_a_prompt_is_cut_to_its_last_tokens_and_echoed_as_cut(served):
    body = {"prompt": "abcdef", "truncate_prompt_tokens": 2, "echo": True, "max_tokens": 0}
    assert call(served, "/v1/completions", body).json["choices"][0]["text"] == "ef"
    assert whole(served, truncate_prompt_tokens=2, max_tokens=1)["usage"]["prompt_tokens"] == 2
