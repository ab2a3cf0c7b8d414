"""Images through real routers and workers."""

import base64

import pytest

from tests.support.http import call, sdk
from tests.support.qwen_and_gemma import save_model
from tests.support.servers import Server, error_line, joined, run_command
from tests.support.vision import IMAGE_ID, ask, picture
from tokenloom.errors import InvalidArgumentError

TALK = ask(picture(90, 40, format="JPEG", orientation=6), picture(mode="RGBA", format="WEBP"))
GREEDY = {"temperature": 0, "ignore_eos": True, "logit_bias": {IMAGE_ID: -100}}
SMALL = ("--device=cpu", "--threads=1", "--kv-cache-memory=16MiB", "--max-image-pixels=10000")


@pytest.fixture(scope="module")
def seeing(idefics):
    with Server("serve", idefics.folder, *SMALL, "--limit-images-per-request=2") as server:
        yield server.ready()


def assert_matches(oracle, server):
    response = server.client.generate(messages=TALK, max_tokens=8, n=2, logprobs=0, prompt_logprobs=0, **GREEDY)
    for choice in response.choices:
        assert oracle.worst_error(TALK, response.prompt_logprobs, choice.logprobs) < 1e-3


def test_an_image_request_matches_transformers_and_shows_in_the_metrics(idefics, seeing):
    assert_matches(idefics, seeing)
    assert seeing.client.tokenize(TALK) == idefics.inputs(TALK)["input_ids"][0].tolist()
    [model] = seeing.client.list_models()
    assert (model.max_images, model.max_image_pixels, model.max_image_tokens) == (2, 10_000, 90)
    names = ("encoded_tiles_total", "encoder_cache_hit_tiles_total", "encoder_cache_capacity_tiles")
    before = [seeing.metric(f"tokenloom_worker_{name}") for name in names]
    seeing.client.generate(messages=ask(picture(40, 40, seed=9), picture(40, 40, seed=9)), max_tokens=1)
    assert [seeing.metric(f"tokenloom_worker_{name}") for name in names] == [before[0] + 10, before[1] + 10, 160]


def test_images_in_data_urls_give_the_answer_that_grpc_does(seeing):
    [message], options = TALK, {"max_tokens": 8, "temperature": 0, "logit_bias": GREEDY["logit_bias"]}
    urls = [f"data:image/png;base64,{base64.b64encode(data).decode()}" for data in message["images"]]
    parts = [
        *({"type": "image_url", "image_url": {"url": url}} for url in urls),
        {"type": "text", "text": message["content"]},
    ]
    with sdk(seeing) as client:
        answer = client.chat.completions.create(
            model="", messages=[{"role": "user", "content": parts}], logprobs=True, **options
        )
    [expected] = seeing.client.generate(messages=TALK, logprobs=0, **options).choices
    assert [each.logprob for each in answer.choices[0].logprobs.content] == [each.logprob for each in expected.logprobs]


def test_texts_and_images_keep_their_order_over_grpc_and_http(idefics, seeing):
    content = ["Is", picture(), "like", picture(seed=1), "?"]
    messages, options = ask(content=content), {"max_tokens": 4, "temperature": 0, "logit_bias": {IMAGE_ID: -100}}
    response = seeing.client.generate(messages=messages, logprobs=0, prompt_logprobs=0, **options)
    assert idefics.worst_error(messages, response.prompt_logprobs, response.choices[0].logprobs) < 1e-3
    parts = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(part).decode()}"}}
        for part in content
    ]
    with sdk(seeing) as client:
        answer = client.chat.completions.create(
            model="", messages=[{"role": "user", "content": parts}], logprobs=True, **options
        )
    scores = [each.logprob for each in answer.choices[0].logprobs.content]
    assert scores == [each.logprob for each in response.choices[0].logprobs]


def test_responses_and_messages_take_images_in_their_order(seeing):
    options = {"temperature": 1.0, "seed": 1, "logit_bias": {IMAGE_ID: -100}}
    expected = seeing.client.generate(messages=ask(content=["Is", picture(), "it?"]), max_tokens=12, **options)
    data = base64.b64encode(picture()).decode()

    def turn(text, image):
        return [{"role": "user", "content": [{"type": text, "text": "Is"}, image, {"type": text, "text": "it?"}]}]

    items = turn("input_text", {"type": "input_image", "image_url": f"data:image/png;base64,{data}"})
    response = call(seeing, "/v1/responses", {"input": items, "max_output_tokens": 12, **options}).json
    turns = turn("text", {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}})
    message = call(seeing, "/v1/messages", {"messages": turns, "max_tokens": 12, **options}).json
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == expected.choices[0].text
    assert response["usage"]["input_tokens"] == expected.usage.prompt_tokens


def test_a_message_that_spells_the_image_token_is_served_as_text(seeing):
    ids = seeing.client.tokenize(ask(picture(), content="<image> is this?"))
    assert ids.count(IMAGE_ID) == seeing.client.tokenize(ask(picture())).count(IMAGE_ID)
    assert seeing.client.detokenize(ids).endswith("<image> is this?;assistant:")


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        (ask(picture(), picture()[:300]), r"messages\[0\].images\[1\] is damaged"),
        (ask(picture(101, 100)), "--max-image-pixels"),
        (ask(picture()) * 3, "has 3 images; at most 2"),
        (ask(content=["Hi", picture()[:300]]), r"messages\[0\].content\[1\] is damaged"),
        (ask(picture(), content="x" * 8100), "maximum context length is 8192"),
    ],
)
def test_a_bad_image_request_is_refused(seeing, messages, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        seeing.client.generate(messages=messages)


def test_the_image_token_without_an_image_is_an_ordinary_token(seeing):
    for prompt in ({"prompt": "<image>"}, {"prompt_token_ids": [IMAGE_ID] * 9}):
        assert seeing.client.generate(**prompt, max_tokens=2, **GREEDY).usage.completion_tokens == 2


def test_generate_and_chat_send_image_files(seeing, tmp_path):
    (path := tmp_path / "my picture.png").write_bytes(data := picture())

    def reply(messages):
        return seeing.client.generate(messages=messages, max_tokens=9, temperature=0).choices[0].text

    first = reply(asked := ask(data, content="Hi"))
    second = reply([*asked, {"role": "assistant", "content": first}, *ask(content="More")])
    assert first != reply(ask(content="Hi"))
    flags = ("--address", seeing.address, "--max-tokens=9", "--temperature=0", "--image")
    assert run_command("generate", *flags, path, "Hi").stdout.splitlines() == f"{first}\n".splitlines()
    printed = run_command("chat", *flags, path, input="Hi\nMore\n").stdout
    assert printed.splitlines() == f"{first}\n{second}\n".splitlines()
    placed = reply(ask(content=["Is ", data, " red?"]))
    assert placed != reply(ask(data, content="Is  red?"))
    assert run_command("generate", *flags, path, f"Is [{path}] red?").stdout.splitlines() == f"{placed}\n".splitlines()
    assert "cannot be read" in error_line(run_command("generate", "Hi", *flags, tmp_path / "absent.png"))


def test_a_stream_with_images_outlives_its_worker(idefics, seeing):
    settings = {"messages": TALK, "max_tokens": 2500, **GREEDY}
    spare = seeing.client.list_models()[0].workers[0].address
    with (
        Server("worker", idefics.folder, *SMALL) as doomed,
        Server("router", "--worker", doomed.address, spare, "--routing=least-loaded") as router,
    ):
        stream = router.ready(workers=2).client.stream(**settings)
        responses = [next(stream)]
        doomed.process.kill()
        responses += stream
        assert router.metric("tokenloom_router_failovers_total") == 1
    assert joined(responses) == joined([seeing.client.generate(**settings)])


@pytest.mark.slow
def test_images_match_transformers_on_two_stages_of_two_ranks(idefics):
    split = ("--tensor-parallel-size=2", "--pipeline-parallel-size=2", "--max-batch-tokens=40")
    with Server("serve", idefics.folder, *SMALL, *split) as server:
        assert_matches(idefics, server.ready())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_moe", "gemma3", "gemma4 causal", "gemma4"])
def test_qwen_and_gemma_match_transformers_through_the_chat_api_on_two_stages(tmp_path, name):
    oracle, [message] = save_model(tmp_path, name), TALK
    urls = [f"data:image/png;base64,{base64.b64encode(data).decode()}" for data in message["images"]]
    parts = [
        *({"type": "image_url", "image_url": {"url": url}} for url in urls),
        {"type": "text", "text": "What is this?"},
    ]
    options = {"max_tokens": 8, "temperature": 0, "logit_bias": GREEDY["logit_bias"]}
    with Server("serve", tmp_path, *SMALL, "--pipeline-parallel-size=2") as server, sdk(server.ready()) as client:
        answer = client.chat.completions.create(
            model="", messages=[{"role": "user", "content": parts}], logprobs=True, **options
        )
        response = server.client.generate(messages=TALK, logprobs=0, prompt_logprobs=0, **options)
    scores = response.choices[0].logprobs
    assert oracle.worst_error(TALK, response.prompt_logprobs, scores) < 1e-3
    assert [each.logprob for each in answer.choices[0].logprobs.content] == [each.logprob for each in scores]
