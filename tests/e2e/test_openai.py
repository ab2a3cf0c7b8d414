"""The OpenAI routes, through the real SDK. What they answer is held to gRPC and to transformers."""

import json

import openai
import pytest

from tests.support.checkpoints import load_oracle, oracle_logprobs
from tests.support.engines import random_tokens
from tests.support.http import call, events, read_reply, sdk, send_raw
from tests.support.servers import ENDLESS, eventually
from tests.support.tokenizers import BOS, EOS, byte_level
from tokenloom.errors import ContextLengthExceededError

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions

HELLO = [{"role": "user", "content": "Héllo"}]
SAMPLED = {"max_tokens": 24, "seed": 5, "temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.3, "n": 2}
EXTRAS = {"top_k": 40, "min_p": 0.01, "ignore_eos": True, "min_tokens": 3, "repetition_penalty": 1.1}


@pytest.fixture(scope="module")
def client(served):
    with sdk(served) as client:
        yield client


def test_a_seeded_completion_is_the_one_that_grpc_gives_whole_or_streamed(served, client):
    expected = served.client.generate("Héllo", **SAMPLED, **EXTRAS, logit_bias={40: 2})
    request = {"model": "tiny", "prompt": "Héllo", **SAMPLED, "logit_bias": {"40": 2}, "extra_body": EXTRAS}
    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})

    for index, choice in enumerate(expected.choices):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert whole.choices[index].text == "".join(each.text for each in own) == choice.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["length"]
    assert (whole.object, whole.model, whole.seed, last.choices) == ("text_completion", "tiny", 5, [])
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (7, 48, 55)
    assert len({chunk.id for chunk in (*chunks, last)}) == 1


def test_a_seeded_chat_is_the_one_that_grpc_gives_with_its_scores(served, client):
    expected = served.client.generate(messages=[{"role": "user", "content": "a\nb"}], **SAMPLED, logprobs=2)
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    request = {"model": "tiny", "messages": parts, **SAMPLED, "logprobs": True, "top_logprobs": 2}
    request["max_completion_tokens"] = request.pop("max_tokens")
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot

    for answer in (whole, streamed):
        for choice, wanted in zip(answer.choices, expected.choices, strict=True):
            assert (choice.message.role, choice.message.content) == ("assistant", wanted.text)
    for choice, wanted in zip(whole.choices, expected.choices, strict=True):
        scores = choice.logprobs.content
        assert [each.logprob for each in scores] == [each.logprob for each in wanted.logprobs]
        assert [[top.logprob for top in each.top_logprobs] for each in scores] == [
            [top.logprob for top in each.top] for each in wanted.logprobs
        ]
        assert bytes(byte for each in scores for byte in each.bytes or ()).decode(errors="replace") == wanted.text


def test_a_list_of_prompts_gives_each_its_choices_in_order(served, client):
    prompts = [random_tokens(3 + index, index) for index in range(5)]
    expected = [
        choice.text
        for prompt in prompts
        for choice in served.client.generate(prompt_token_ids=prompt, **SAMPLED).choices
    ]
    answer = client.completions.create(model="tiny", prompt=prompts, **SAMPLED)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.prompt_tokens == sum(map(len, prompts))

    texts = [""] * 10
    for chunk in client.completions.create(model="tiny", prompt=prompts, **SAMPLED, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


@pytest.mark.parametrize("generated", [0, 1])
def test_echo_scores_each_prompt_token_as_transformers_does(client, tiny, generated):
    prompt = random_tokens(20, 3)
    options = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": generated}
    answer = client.completions.create(model="tiny", prompt=prompt, **options)
    scores, table = answer.choices[0].logprobs, oracle_logprobs(load_oracle(tiny), prompt)

    assert len(scores.tokens) == len(scores.token_logprobs) == len(scores.top_logprobs) == 20 + generated
    assert (scores.token_logprobs[0], scores.top_logprobs[0], answer.usage.completion_tokens) == (None, None, generated)
    assert scores.token_logprobs[1:20] == pytest.approx(table[range(19), prompt[1:]].tolist(), abs=1e-3)
    assert [max(top.values()) for top in scores.top_logprobs[1:20]] == pytest.approx(table.amax(-1).tolist(), abs=1e-3)


def test_echoed_tokens_are_named_and_placed_in_the_text(client):
    options = {"echo": True, "logprobs": 0, "max_tokens": 1, "logit_bias": {str(EOS): 100}}
    [choice] = client.completions.create(model="tiny", prompt="aé</s>END!", **options).choices
    assert (choice.text, choice.finish_reason) == ("aé</s>END!", "stop")
    assert choice.logprobs.tokens == ["<s>", "a", "bytes:\\xc3", "bytes:\\xa9", "</s>", "END", "!", "</s>"]
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 2, 6, 9, 10]


def test_models_and_the_tokenizer_are_described(served, client):
    assert [(model.id, model.object) for model in client.models.list()] == [("tiny", "model")]
    assert client.models.retrieve("tiny").max_model_len == 65536
    ids = byte_level().encode("ENDING é").ids
    assert call(served, "/tokenize", {"prompt": "ENDING é"}).json == {"tokens": ids, "count": 5, "max_model_len": 65536}
    assert call(served, "/tokenize", {"prompt": "ENDING é", "add_special_tokens": False}).json["tokens"] == ids[1:]
    assert call(served, "/tokenize", {"messages": HELLO}).json["tokens"] == served.client.tokenize(HELLO)
    assert call(served, "/detokenize", {"tokens": ids}).json == {"prompt": "<s>ENDING é"}
    assert call(served, "/tokenizer_info").json["eos_token"] == "</s>"
    assert call(served, "/health").status == 200

    plain = {"prompt": "a", "max_tokens": 1, "return_token_ids": True}
    for special in (True, False):
        [choice] = call(served, "/v1/completions", plain | {"add_special_tokens": special}).json["choices"]
        assert (choice["prompt_token_ids"][0] == BOS) == special


def test_nulls_neutral_values_and_unknown_fields_change_nothing(served):
    plain = {"prompt": "Hi", "seed": 1, "ignore_eos": True}
    padding = {"stop": None, "logprobs": None, "suffix": None, "best_of": 1, "top_k": -1, "presence_penalty": 0}
    padding |= {"user": "me", "metadata": {"a": 1}, "made_up": [1], "use_beam_search": False, "max_tokens": "16"}
    first, second = (call(served, "/v1/completions", body).json for body in (plain, plain | padding))
    assert first["choices"] == second["choices"]
    assert first["usage"]["completion_tokens"] == 16


def completion(served, **body):
    return call(served, "/v1/completions", {"prompt": "Hi", "ignore_eos": True, **body}).json


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"max_new_tokens": 20, "max_tokens": 20}, {"max_tokens": 20}),
        ({"repeat_penalty": 50}, {"repetition_penalty": 50}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"top_p": 0}, {"temperature": 0}),
    ],
)
def test_a_setting_counts_under_another_servers_name(served, theirs, ours):
    first, second, plain = (completion(served, seed=1, **each)["choices"] for each in (theirs, ours, {}))
    assert first == second != plain


def test_minus_one_is_a_random_seed_and_no_limit_on_length(served):
    assert len({completion(served, seed=-1, max_tokens=1)["seed"] for _ in range(3)} - {-1}) == 3
    assert completion(served, n_predict=-1, regex="a{30}")["choices"][0]["text"] == "a" * 30


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": [5] * 65_536}, "prompt"),
        ({"prompt": "x" * 100_000}, "prompt"),
        ({"messages": [{"role": "user", "content": "x" * 2_000_000}]}, "messages"),
        ({"messages": HELLO, "max_completion_tokens": 65_530}, "max_completion_tokens"),
    ],
)
def test_a_full_context_has_the_code_and_the_words_that_clients_look_for(served, body, param):
    reply = call(served, "/v1/chat/completions" if "messages" in body else "/v1/completions", body)
    error = reply.json["error"]
    assert (reply.status, error["code"], error["param"]) == (400, "context_length_exceeded", param)
    assert "This model's maximum context length is 65536 tokens" in error["message"]


def test_a_grpc_client_gets_an_errors_kind_and_field_too(served):
    with pytest.raises(ContextLengthExceededError) as raised:
        served.client.generate("Hi", max_tokens=65_536)
    assert raised.value.param == "max_tokens"


def test_an_unknown_model_is_a_fields_fault_and_an_unknown_path_is_not(served):
    assert call(served, "/v1/nothing", {}).json["error"]["param"] is None
    assert completion(served, model="other")["error"]["param"] == "model"


def test_other_servers_spellings_of_a_constraint_or_a_length_are_honoured(served):
    def text(**body):
        return call(served, "/v1/completions", {"prompt": "Hi", "max_completion_tokens": 40, **body}).json["choices"][
            0
        ]["text"]

    assert text(response_format={"type": "json_object", "schema": {"const": ["x" * 20]}}) == json.dumps(["x" * 20])
    assert text(guided_choice=["a.b|(c)\\"]) == "a.b|(c)\\"


def test_usage_can_come_with_every_chunk(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": HELLO, "max_tokens": 9, "ignore_eos": True, "stream": True, "stream_options": options}
    reply = call(served, "/v1/chat/completions", body | {"return_token_ids": True}, {"x-request-id": "mine"})
    assert (reply.headers["content-type"], reply.headers["x-request-id"]) == ("text/event-stream", "mine")
    count = 0
    for chunk in events(reply.text):
        count += sum(len(choice["token_ids"]) for choice in chunk["choices"])
        assert (chunk["object"], chunk["usage"]["completion_tokens"]) == ("chat.completion.chunk", count)
    assert count == 9


def image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"prompt": "a", "temperature": -1}, "temperature", "must be at least 0"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens", "must be at least 1"),
        ({"prompt": "a", "max_tokens": "many"}, "max_tokens", "Expected `int | null`"),
        ({"prompt": "a", "priority": 2**31}, "priority", "2147483647"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "cannot honour"),
        ({"prompt": "a", "max_completion_tokens": 0}, "max_completion_tokens", "must be at least 1"),
        ({"prompt": "a", "repeat_penalty": 0}, "repeat_penalty", "must be at least 0.01"),
        ({"prompt": "a", "repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n", "cannot honour"),
        ({"prompt": "a", "n_predict": "many"}, "n_predict", "Expected `int | null`"),
        ({"prompt": "a", "max_tokens": 3, "n_predict": 4}, "n_predict", "n_predict and max_tokens differ"),
        ({"prompt": "a", "temprature": 0}, "temprature", "did you mean temperature?"),
        ({"prompt": "a", "topP": 0.5}, "topP", "did you mean top_p?"),
        ({"prompt": "a", "messages": HELLO}, "prompt", "cannot honour"),
        ({"messages": HELLO, "system": "Be brief."}, "system", "cannot honour"),
        ({"messages": HELLO, "options": {"num_predict": 3}}, "options", "cannot honour"),
        ({"messages": HELLO, "tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name", "letters, digits"),
        (
            {"prompt": "a", "response_format": {"type": "json_object", "schema": {"type": 1}}},
            "response_format",
            "#/type",
        ),
        ({"prompt": "a", "best_of": 3}, "best_of", "does not rank"),
        ({"prompt": ["a", [5]]}, "prompt", "mixed"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [[5], [300]]}, "prompt", "from 0 to 299"),
        ({"prompt": ["a"] * 17, "n": 128}, "prompt", "at most 2048 choices"),
        ({"prompt": [5] * 1000, "n": 128, "echo": True, "logprobs": 20}, None, "more than 2097152"),
        ({"prompt": "a", "stop": [""] * 530_000}, None, "1048576 opening brackets and quotes"),
        ({"prompt": [[]] * 1_050_000}, None, "1048576 opening brackets and quotes"),
        ({"messages": HELLO * 4097}, "messages", "at most 4096"),
        ({"prompt": "a", "guided_choice": []}, None, "must not be empty"),
        ({"prompt": "a", "guided_choice": ["." * 300_000]}, None, "262144 characters"),
        ({"prompt": "a", "lora_name": "b"}, "lora_name", "cannot honour"),
        ({"prompt": "a", "tools": [{}]}, "tools", "cannot honour"),
        ({"messages": [{"role": "user", "images": ["AAAA"]}]}, "messages[0].images", "length <= 0"),
        # 2,096,640 entries for the prompt, so it is the answer's that pass the limit.
        ({"prompt": [5] * 780, "n": 128, "echo": True, "logprobs": 20}, None, "more than 2097152"),
        ({"prompt": "\ud800"}, None, "not a JSON object"),
        ({}, None, "missing required field `prompt`"),
        ({"messages": []}, "messages", "length >= 1"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content", "got `int`"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0]", "'file'"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"messages": HELLO, "verbosity": "high"}, "verbosity", "cannot honour"),
        ({"messages": HELLO, "response_format": {"type": "json_schema"}}, "response_format.json_schema", "no schema"),
        ({"messages": HELLO, "regex": "a", "guided_choice": ["a"]}, None, "2 constraints"),
        (image("https://pictures.invalid/a.png"), "messages[0].content[0].image_url", "fetches nothing"),
        (image("data:image/png;base64,!"), "messages[0].content[0].image_url", "not valid base64"),
        (image("data:image/png;base64,AAAA"), "messages[0].content", "takes text only"),
    ],
)
def test_a_bad_body_is_refused_with_its_field(served, body, param, message):
    reply = call(served, "/v1/chat/completions" if "messages" in body else "/v1/completions", body)
    assert (reply.status, reply.json["error"]["type"]) == (400, "invalid_request_error")
    assert message in reply.json["error"]["message"]
    assert reply.json["error"]["param"] == param


def test_each_fault_has_its_status_even_when_a_stream_was_asked_for(served, client):
    with pytest.raises(openai.NotFoundError, match="the models are tiny"):
        client.chat.completions.create(model="other", messages=HELLO, stream=True)
    with pytest.raises(openai.NotFoundError, match="the paths are /v1/completions"):
        client.moderations.create(model="tiny", input="a")
    assert call(served, "/v1/completions").headers["allow"] == "POST"
    assert call(served, "/v1/completions", b"[" * 100_000).status == 400
    long = b" " * (17 << 20)
    assert call(served, "/v1/completions", long).status == 413
    assert call(served, "/v1/completions", iter([long])).status == 413  # in chunks, so of no declared length


def test_a_client_that_offers_http_2_is_answered_in_http_1(served):
    head = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    with send_raw(served, {"prompt": "Hi", "max_tokens": 1}, head) as connection:
        assert json.load(read_reply(connection))["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("changes", [{}, {"stream": True}, {"prompt": ["a", "b"]}, {"padding": "x" * 300_000}])
def test_a_client_that_leaves_frees_its_request(served, changes):
    before, logged = served.metric("tokenloom_router_requests_total", outcome="cancelled"), len(served.log)
    with send_raw(served, ENDLESS | changes):
        eventually(lambda: served.metric("tokenloom_router_requests_running"))
    eventually(lambda: served.metric("tokenloom_router_requests_total", outcome="cancelled") > before)
    eventually(served.idle)
    assert "Traceback" not in served.log[logged:]
