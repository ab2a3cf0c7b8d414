"""`tokenloom serve` with several models."""

import re

import pytest
import transformers

from tests.support.pooling import LONGEST, save_reranker, save_transformer
from tests.support.servers import Server, error_line, eventually, gone, run_command
from tokenloom.cli.main import parse
from tokenloom.cli.several_models import allot, plan_models
from tokenloom.errors import StartupError
from tokenloom_worker.ops.registry import memory_sizes
from tokenloom_worker.startup.engine import start_engine

MEMORY = memory_sizes("cpu")[1]


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    embedder = save_transformer(tmp_path_factory.mktemp("embedder"), "bert")
    return [*map(str, (tiny, embedder, save_reranker(tmp_path_factory.mktemp("reranker"), "bert")))]


def planned(*arguments, by=plan_models):
    _, (engine, serve, *_) = parse(["serve", "--device=cpu", *map(str, arguments)])
    return by(engine, (engine.model, *serve.more_models), serve.workers)


def test_the_model_that_generates_gets_the_memory_that_the_others_do_not_need(models):
    writer, *others = allotments = planned(*models)
    assert [each.task for each in allotments] == ["generate", "embed", "rerank"]
    assert sum(each.options.memory_share for each in allotments) == pytest.approx(1)
    assert sum(each.most for each in allotments) == pytest.approx(0.9 * MEMORY)
    assert all(each.least < each.most < 1 << 30 for each in others)
    assert writer.most > 0.9 * MEMORY - (2 << 30)


def test_a_worker_keeps_to_its_share(models):
    _, (options, *_) = parse(["serve", models[0], "--device=cpu", "--memory-share=0.001"])
    with pytest.raises(StartupError, match="there is no room for a KV cache"):
        start_engine(options)


def test_flags_go_to_the_models_that_they_suit(models, tmp_path):
    flags = "--quantize=int8", "--kv-cache-dtype=int8", f"--adapter-dir={tmp_path}", "--max-model-len=4096"
    chosen = [each.options for each in planned(*models[:2], *flags)]
    assert [(each.quantize, each.kv_cache_dtype, each.adapter_dir, each.max_model_len) for each in chosen] == [
        ("int8", "int8", str(tmp_path), 4096),
        ("int8", "auto", None, LONGEST),
    ]
    assert [each.options.max_batch_tokens for each in planned(*models[1:], "--max-batch-tokens=99")] == [99, 99]


def test_models_that_cannot_start_together_are_refused_before_any_is_loaded(models, tmp_path):
    writer, embedder, reranker = models
    transformers.BertConfig(hidden_size=8192, num_attention_heads=64, num_hidden_layers=900).save_pretrained(tmp_path)
    for arguments, message in [
        ((writer, embedder, writer), "MODEL names .* twice; for more workers of it, give --workers"),
        ((writer, embedder, "--served-model-name=x"), "is for one model, and there are 2; --model-alias"),
        ((writer, embedder, "--revision=x"), "give --revision to a `tokenloom worker`"),
    ]:
        with pytest.raises(StartupError, match=message):
            planned(*arguments, by=allot)
    with pytest.raises(StartupError, match="--chat-template is for the one model that generates, and 0 do"):
        planned(embedder, reranker, "--chat-template=chatml")
    with pytest.raises(StartupError, match=rf"the models need .*{re.escape(writer)} \d.*{re.escape(str(tmp_path))} \d"):
        planned(writer, tmp_path)


def test_one_command_serves_two_tasks_and_replaces_only_the_worker_that_dies(models):
    writer, embedder, _ = models
    with Server("serve", writer, embedder, "--device=cpu") as server:
        eventually(lambda: server.health() or server.process.poll() is not None, seconds=300)
        assert [each.task for each in server.ready().client.list_models()] == ["generate", "embed"]
        assert re.search(rf"{re.escape(embedder)} +embed +needs \d.*, may take \d", server.log)
        before, kept = server.client.embed("Hi").embeddings, server.child(writer)
        (doomed := server.child(embedder)).kill()
        assert server.client.generate("Hi", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
        assert server.client.embed("Hi").embeddings == before
        assert gone(doomed)
        assert server.child(writer) == kept
        assert f"{embedder}: the worker was killed by SIGKILL; starting the worker again" in server.log


@pytest.mark.slow
def test_a_model_that_is_missing_stops_the_start_by_its_name(models, tmp_path):
    assert str(tmp_path / "none") in error_line(run_command("serve", models[0], tmp_path / "none", "--offline"))
