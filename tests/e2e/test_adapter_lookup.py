"""How a router finds adapters, and what it does when workers differ in them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.fleets import fleet, requests_seen, stand_in
from tests.support.servers import Server, eventually, joined, run_command
from tests.support.stand_in_worker import answer
from tests.support.tokenizers import byte_level
from tokenloom.errors import InvalidArgumentError, NotFoundError, UnavailableError
from tokenloom.worker.v1 import worker_pb2, worker_pb2_grpc

ASK = {"prompt_token_ids": [20], "seed": 0, "max_tokens": 4}


def save(folder, name, **card):
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / name / "card.json").write_text(text := json.dumps({"weights": name} | card))
    return text


def tokens(router, **fields):
    return joined([router.client.generate(**ASK | fields, timeout=20)])[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def servers(folder):
    with fleet(*(stand_in("--adapter-dir", folder) for _ in range(2))) as servers:
        yield servers


@pytest.fixture
def router(servers, folder):
    yield servers[0]
    for adapter in folder.iterdir():
        shutil.rmtree(adapter)


def test_an_adapter_serves_under_either_field_once_it_is_copied_in_and_anew_once_it_is_replaced(router, folder):
    with pytest.raises(NotFoundError, match="adapter 'new' does not exist; m has no adapters"):
        tokens(router, adapter="new")
    for weights in ("first", "second"):
        expected = answer("m", [20], 4, save(folder, "new", weights=weights))
        for fields in ({"adapter": "new"}, {"model": "new"}, {"model": "m", "adapter": "new"}):
            assert tokens(router, **fields) == expected != tokens(router)
    shutil.rmtree(folder / "new")
    with pytest.raises(NotFoundError):
        tokens(router, adapter="new")


def test_an_adapters_own_tokenizer_template_and_limits_apply_to_its_requests_alone(servers, router, folder):
    grown = byte_level()
    grown.add_tokens([f"<{number}>" for number in range(100)])
    last = grown.token_to_id("<99>")
    save(folder, "own", tokenizer=grown.to_str(), chat_template="<99>", vocab_size=last + 1, max_model_len=65536 - 36)
    assert router.client.tokenize([{"role": "user", "content": "Hi"}], adapter="own") == [last]
    assert router.client.detokenize([last], model="own") == "<99>"
    assert tokens(router, adapter="own", prompt_token_ids=[last])
    with pytest.raises(InvalidArgumentError, match="ids go from 0 to 299"):
        tokens(router, prompt_token_ids=[last])
    with pytest.raises(InvalidArgumentError, match="maximum context length is 65500"):
        tokens(router, adapter="own", max_tokens=65500)

    with grpc.insecure_channel(servers[1].address) as channel:
        card = worker_pb2_grpc.WorkerStub(channel).DescribeAdapter(worker_pb2.DescribeAdapterRequest(name="own"))
    assert card.text_digest
    assert card.ByteSize() < 500


def test_thousands_are_all_listed_but_errors_and_metrics_stay_small(servers, router, folder):
    names = [f"a{number:04}" for number in range(2000)]
    for name in names:
        save(folder, name)
    tokens(router, adapter=names[0])
    before = [len(server.samples()) for server in servers]
    for name in names[1:40]:
        tokens(router, adapter=name)
    assert [len(server.samples()) for server in servers] == before
    assert sum(worker.metric("tokenloom_worker_lora_requests_info", max_lora="8") > 1e9 for worker in servers[1:]) == 2

    [model] = router.client.list_models()
    assert model.adapters == names
    assert {name for worker in model.workers for name in worker.loaded_adapters} >= set(names[:40])
    for field in ("model", "adapter"):
        with pytest.raises(NotFoundError, match=r"are a0000, a0001, .*a0019 and 1980 more$"):
            tokens(router, **{field: "x" * 100_000})
    assert "a0019 and 1980 more" in run_command("status", "--address", router.address).stdout


def test_the_command_line_takes_an_adapter(router, folder):
    save(folder, "cli")
    flags = ("--address", router.address, "--seed=1", "--max-tokens=30")
    plain, tuned = (run_command("generate", "Hi", *flags, *more).stdout for more in ((), ("--adapter=cli",)))
    text = router.client.generate("Hi", adapter="cli", seed=1, max_tokens=30).choices[0].text
    assert plain != tuned == f"{text}\n".replace("\r\n", "\n").replace("\r", "\n")


def test_a_slow_or_broken_adapter_holds_up_only_its_own_requests(router, folder):
    slow, sound = save(folder, "slow"), save(folder, "sound")
    (folder / "slow" / "slow").touch()
    (folder / "half").mkdir()
    with ThreadPoolExecutor(80) as pool:
        waiting = [pool.submit(tokens, router, adapter="slow") for _ in range(80)]
        eventually(lambda: router.metric("tokenloom_router_requests_queued") == 80)
        with pytest.raises(InvalidArgumentError, match="'half' has no readable card"):
            tokens(router, adapter="half")
        assert tokens(router, adapter="sound") == answer("m", [20], 4, sound)
        (folder / "slow" / "slow").unlink()
        assert all(each.result() == answer("m", [20], 4, slow) for each in waiting)


def test_an_adapters_requests_go_where_it_is_loaded_even_past_a_busier_worker(servers, router, folder):
    save(folder, "warm")
    stream = router.client.stream("Go", adapter="warm", max_tokens=60_000)
    next(stream)
    before = router.metric("tokenloom_router_routing_decisions_total", reason="adapter")
    for _ in range(5):
        tokens(router, adapter="warm")
    assert router.metric("tokenloom_router_routing_decisions_total", reason="adapter") == before + 5
    assert sum("warm" in worker.loaded_adapters for worker in router.client.list_models()[0].workers) == 1
    stream.close()


def test_workers_that_lack_an_adapter_are_passed_over_and_a_stream_goes_on_only_with_the_same_version(tmp_path):
    folders = [tmp_path / name for name in "abc"]
    for each in folders:
        each.mkdir()
    workers = [stand_in("--adapter-dir", each) for each in folders]
    with fleet(stand_in(), *workers, flags=["--worker-wait=3"]) as (router, plain, *_):
        for number, each in enumerate(folders):
            text = save(each, f"only-{number}")
            assert tokens(router, model=f"only-{number}") == answer("m", [20], 4, text)
        assert router.client.list_models()[0].adapters == ["only-0", "only-1", "only-2"]
        assert requests_seen(plain) == [0]

        text = save(folders[0], "x")
        streams = [router.client.stream(**ASK | {"max_tokens": count}, adapter="x") for count in (400, 60_000)]
        responses = [next(stream) for stream in streams][:1]
        save(folders[1], "x", weights="other")
        workers[0].process.kill()
        eventually(lambda: router.metric("tokenloom_router_failovers_total") == 2)
        save(folders[2], "x")  # it arrives late
        assert joined([*responses, *streams[0]])[1] == answer("m", [20], 400, text)
        workers[2].process.kill()
        with pytest.raises(UnavailableError, match="this version of adapter 'x'"):
            list(streams[1])


def test_among_several_models_an_adapters_name_finds_its_model_unless_two_have_it(servers, router, folder, tmp_path):
    text = save(tmp_path, "theirs")
    for each in (folder, tmp_path):
        save(each, "both")
    with (
        stand_in("--served-model-name=other", "--adapter-dir", tmp_path, weights="other") as other,
        Server("router", "--worker", servers[1].address, other.address) as wide,
    ):
        assert tokens(wide.ready(2), model="theirs") == answer("other", [20], 4, text)
        with pytest.raises(InvalidArgumentError, match="is an adapter of m and other"):
            tokens(wide, model="both")
        with pytest.raises(NotFoundError, match="the adapters of m are both"):
            tokens(wide, model="m", adapter="theirs")
