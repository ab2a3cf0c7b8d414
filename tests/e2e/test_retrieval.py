"""Embedding and reranking through a router, from every client. The workers are stand-ins."""

import asyncio
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.e2e.test_agent_clients import NO_CALLS_HOME
from tests.support import retrieval_clients
from tests.support.fleets import fleet, stand_in
from tests.support.http import call, sdk
from tests.support.retrieval_clients import QUERY, TEXTS
from tests.support.servers import eventually
from tests.support.stand_in_worker import pooled
from tests.support.tokenizers import byte_level
from tests.support.tools import client_tool
from tokenloom.cli.main import parse
from tokenloom.client import AsyncClient, Client
from tokenloom.errors import ContextLengthExceededError, InvalidArgumentError, StartupError, TokenloomError

CONTEXT = 512
TOKENIZER = byte_level()


def pooling(task, name, step=0):
    return stand_in(f"--task={task}", f"--served-model-name={name}", f"--max-model-len={CONTEXT}", step=step)


def vector(text, dimensions=8):
    return pooled(TOKENIZER.encode(text).ids[:CONTEXT], dimensions)


def ranking(documents, top_n=None):
    scores = [pooled(TOKENIZER.encode(QUERY, each).ids, 1)[0] for each in documents]
    return sorted(([index, score] for index, score in enumerate(scores)), key=lambda each: -each[1])[:top_n]


@pytest.fixture(scope="module")
def server():
    with fleet(pooling("embed", "embedder"), pooling("rerank", "reranker"), stand_in()) as (router, *_):
        yield router


@pytest.fixture
def command(server, capsysbinary):
    """Runs one in this process, and gives the records that it printed."""

    def run(*arguments):
        known, options = parse([*map(str, arguments), f"--address={server.address}"])
        known.run(*options)
        return printed()

    def printed():
        return [json.loads(line) for line in capsysbinary.readouterr().out.splitlines()]

    run.printed = printed
    return run


def test_the_client_gets_each_texts_vector_and_the_tokens_are_counted(server):
    texts = [f"Text {index} " + "x" * (index % 90) for index in range(2048)]
    before = server.metric("tokenloom_router_prompt_tokens_total", model="embedder")
    response = server.client.embed(texts, request_id="mine")
    assert [each.values for each in response.embeddings] == [*map(vector, texts)]
    assert (response.usage.prompt_tokens, response.request_id) == (sum(len(text) + 1 for text in texts), "mine")
    counted = server.metric("tokenloom_router_prompt_tokens_total", model="embedder") - before
    assert counted == response.usage.prompt_tokens


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, vector("Hi")),
        ({"dimensions": 3}, vector("Hi", 3)),
        ({"prompt_name": "query"}, vector("query: Hi")),
        ({"prompt": "Look: "}, vector("Look: Hi")),
    ],
)
def test_a_lone_text_is_embedded_with_its_options(server, options, expected):
    assert [each.values for each in server.client.embed("Hi", **options).embeddings] == [expected]


def test_both_clients_rerank_best_first(server):
    async def ask():
        async with AsyncClient(server.address) as client:
            return await client.rerank(QUERY, TEXTS, top_n=2), await client.embed(iter(TEXTS))

    ranked, embedded = asyncio.run(ask())
    assert [[each.index, each.relevance_score] for each in ranked.results] == ranking(TEXTS, 2)
    assert [each.values for each in embedded.embeddings] == [*map(vector, TEXTS)]
    assert [[each.index, each.relevance_score] for each in server.client.rerank(QUERY, TEXTS).results] == ranking(TEXTS)


def test_a_document_that_is_still_too_long_after_its_own_limit_is_not_cut_silently(server):
    documents = ["Short", "x" * 1000]
    with pytest.raises(ContextLengthExceededError, match="has 604 tokens with the query") as refused:
        server.client.rerank(QUERY, documents, max_tokens_per_doc=600)
    assert refused.value.param == "documents[1]"
    results = server.client.rerank(QUERY, documents, max_tokens_per_doc=9).results
    assert [[each.index, each.relevance_score] for each in results] == ranking(["Short", "x" * 9])


def test_every_listing_says_what_each_model_does(server, capsys):
    models = [(each.name, each.task, each.dimensions, dict(each.prompts)) for each in server.client.list_models()]
    prompts = {"query": "query: "}
    assert models == [("embedder", "embed", 8, prompts), ("reranker", "rerank", 0, prompts), ("m", "generate", 0, {})]
    assert [each["task"] for each in call(server, "/v1/models").json["data"]] == ["embed", "rerank", "generate"]
    status, options = parse(["status", f"--address={server.address}"])
    status.run(*options)
    assert "embedder: embeds in 8 dimensions" in capsys.readouterr().out


def test_generating_needs_no_name_beside_models_that_cannot(server):
    assert server.client.generate("Hi", max_tokens=2).usage.completion_tokens == 2
    with pytest.raises(InvalidArgumentError, match="model embedder embeds, and cannot generate; use m"):
        server.client.generate("Hi", model="embedder")
    with pytest.raises(openai.BadRequestError, match="model m generates text, and cannot embed; use embedder"):
        sdk(server).embeddings.create(model="m", input="Hi")


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openais_sdk_gets_the_same_bits_in_either_encoding(server, encoding):
    response = sdk(server).embeddings.create(model="embedder", input=TEXTS, dimensions=5, user="someone", **encoding)
    assert [(each.index, each.embedding) for each in response.data] == [*enumerate(vector(text, 5) for text in TEXTS)]
    assert (response.model, response.usage.total_tokens) == ("embedder", sum(len(text) + 1 for text in TEXTS))


@pytest.mark.parametrize(
    ("setting", "kept"),
    [({"truncate": True}, 511), ({"truncate": "END"}, 511), ({"truncation": True}, 511)]
    + [({"truncate_prompt_tokens": most}, kept) for most, kept in ((-1, 511), (10, 9), (9999, 511))],
)
def test_each_dialects_way_to_truncate_keeps_the_start(server, setting, kept):
    text = "abcdefghij" * 100
    [entry] = call(server, "/v1/embeddings", {"input": text, **setting}).json["data"]
    assert entry["embedding"] == vector(text[:kept])


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": [[9906, 1917]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [99, 19]}, "input", "check_embedding_ctx_length=False"),
        ({"input": ["a", None]}, "input[1]", "not a string"),
        ({"input": []}, "input", "has 0 texts"),
        ({"input": ["a", "x" * 600]}, "input[1]", "maximum context length is 512"),
        ({"input": "a", "truncate": "START"}, "truncate", "not valid"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "not valid"),
        ({"input": "a", "input_type": "query"}, "input_type", "use prompt_name or prompt"),
        ({"input": "a", "late_chunking": True}, "late_chunking", "cannot honour"),
        ({"input": "a", "dimension": 3}, "dimension", "did you mean dimensions"),
        ({"query": "q", "documents": [{"image": "x"}]}, "documents[0]", "text"),
        ({"query": "q", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields", "cannot honour"),
    ],
)
def test_a_body_that_could_only_get_a_wrong_answer_is_refused_by_its_field(server, body, param, words):
    reply = call(server, "/v2/rerank" if "query" in body else "/v1/embeddings", body)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)
    assert words in reply.json["error"]["message"]


def test_jinas_path_returns_documents_and_its_errors_have_a_detail(server):
    body = {"model": "reranker", "query": QUERY, "documents": TEXTS, "top_n": None}
    answer = call(server, "/v1/rerank", body).json
    assert answer["results"] == [
        {"index": index, "relevance_score": score, "document": {"text": TEXTS[index]}}
        for index, score in ranking(TEXTS)
    ]
    assert answer["usage"]["total_tokens"] == sum(len(TOKENIZER.encode(QUERY, text).ids) for text in TEXTS)
    assert "document" not in call(server, "/v1/rerank", body | {"return_documents": False}).json["results"][0]
    assert (
        "'jina-reranker' is not served" in call(server, "/v1/rerank", body | {"model": "jina-reranker"}).json["detail"]
    )


def outside(client, server, home):
    """tiktoken finds OpenAI's vocabulary in LiteLLM's copy, and downloads nothing."""
    [vocabularies] = client_tool("agents/lib").glob("*/site-packages/litellm/litellm_core_utils/tokenizers")
    env = {"HOME": str(home), "TIKTOKEN_CACHE_DIR": str(vocabularies), **NO_CALLS_HOME}
    url = f"http://127.0.0.1:{server.http_port}"
    line = [client_tool("agents/bin/python"), "-I", retrieval_clients.__file__, client, url]
    result = subprocess.run(line, env=env, cwd=home, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.slow
def test_langchain_on_its_defaults_is_told_the_setting_that_gives_right_vectors(server, tmp_path):
    got = outside("langchain", server, tmp_path)
    assert "set check_embedding_ctx_length=False" in got["defaults"]
    assert (got["advised"], got["long"]) == ([*map(vector, [QUERY, *TEXTS])], vector("x" * 1000))


def test_coheres_sdk_reranks_over_both_its_versions(server, tmp_path):
    got = outside("cohere", server, tmp_path)
    assert got["v1"] == got["v2"] == [[index, score, TEXTS[index]] for index, score in ranking(TEXTS, 2)]
    assert "documents[0] has 1004 tokens with the query" in got["long"]


@pytest.mark.slow
def test_litellm_embeds_and_reranks_as_a_client_of_jina_and_of_cohere(server, tmp_path):
    got = outside("litellm", server, tmp_path)
    assert got["jina"] == got["cohere"] == [[index, score, TEXTS[index]] for index, score in ranking(TEXTS, 2)]
    assert got["vectors"] == [*map(vector, TEXTS)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_embed_prints_a_vector_for_each_line_of_a_file_however_it_was_saved(command, tmp_path, encoding):
    texts = [f"Café {index}" for index in range(600)]
    (tmp_path / "texts.txt").write_bytes("\r\n\r\n".join(texts).encode(encoding))
    rows = command("embed", "--input", tmp_path / "texts.txt")
    assert rows == [{"text": text, "embedding": vector(text)} for text in texts]


def test_embed_keeps_each_record_and_goes_on_past_one_that_is_too_long(command, tmp_path):
    records = [{"id": index, "body": text} for index, text in enumerate(["a", "x" * 600, "b"])]
    (file := tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(StartupError, match=r"line 1 of .* has no text; its keys are 'id, body', so give --text-key"):
        command("embed", "--input", file)
    with pytest.raises(TokenloomError, match=r"1 of 3 texts failed; the first: line 2 of .* 601 tokens.* --truncate"):
        command("embed", "--input", file, "--text-key=body")
    assert [(row["id"], row.get("embedding")) for row in command.printed()] == [
        (0, vector("a")),
        (1, None),
        (2, vector("b")),
    ]
    rows = command("embed", "--input", file, "--text-key=body", "--truncate", "--prefix=> ", "--dimensions=2")
    assert rows == [record | {"embedding": vector(f"> {record['body']}", 2)} for record in records]


def test_rerank_prints_the_best_of_a_file_that_takes_several_requests(command, tmp_path):
    texts = [f"Text {index}" for index in range(600)]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    rows = command("rerank", QUERY, "--input", tmp_path / "texts.txt", "--top-n=20")
    assert rows == [{"text": texts[index], "relevance_score": score} for index, score in ranking(texts, 20)]


def test_the_client_takes_its_texts_to_another_router_when_its_own_is_killed(server):
    with (
        fleet(pooling("embed", "embedder", step=600)) as (doomed, _),
        Client(f"ipv4:{doomed.address},{server.address}") as client,
        ThreadPoolExecutor(1) as thread,
    ):
        answer = thread.submit(client.embed, "Hi", timeout=60)
        eventually(lambda: answer.done() or doomed.metric("tokenloom_router_requests_queued"))
        doomed.process.kill()
        assert answer.result().embeddings[0].values == vector("Hi")


def test_a_large_request_outlives_the_worker_that_has_its_parts():
    texts = [f"Text {index} " + "x" * 300 for index in range(100)]
    workers = pooling("embed", "e", step=600), pooling("embed", "e")
    with fleet(*workers) as (router, stuck, _), ThreadPoolExecutor(1) as thread:
        answer = thread.submit(router.client.embed, texts, timeout=60)
        eventually(lambda: any(each.running + each.waiting for each in router.client.list_models()[0].workers[:1]))
        stuck.process.send_signal(signal.SIGKILL)
        assert [each.values for each in answer.result().embeddings] == [*map(vector, texts)]
        assert router.metric("tokenloom_router_failovers_total") >= 1
        assert router.metric("tokenloom_router_requests_total", model="e", outcome="ok") == 1
