"""Workers of several ranks: real processes on gloo, behind a real router."""

import contextlib
import json
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.architectures import FAMILIES, GEMMA_4_SHARING
from tests.support.checkpoints import save_tiny, save_windowed
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.ports import free_ports
from tests.support.servers import ENDLESS, Server, error_line, eventually, gone, joined, run_command

ROOT = Path(__file__).parents[2]
PROMPTS = [random_tokens(length, length) for length in (1, 3, 17, 40, 150)]
SAMPLED = {"seed": 7, "temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.3, "logprobs": 2}
ODD_HEADS = {"num_attention_heads": 3, "num_key_value_heads": 3, "tie_word_embeddings": True}
TENSOR, PIPELINE = "--tensor-parallel-size", "--pipeline-parallel-size"
# `tokenloom`, where after SIGUSR1 a rank is given up in a second.
IMPATIENT = """
import signal, sys
from tokenloom.cli.main import main
def hurry(*_):
    sys.modules["tokenloom_worker.parallel.heartbeat"]._SILENCE = 1.0
    print("impatient", file=sys.stderr)
signal.signal(signal.SIGUSR1, hurry)
main()
"""


def answer(server, prompt, **settings):
    return server.client.generate(prompt_token_ids=prompt, max_tokens=12, ignore_eos=True, **settings)


def assert_matches_one_process(server, model):
    """All at once, so that several batches are in flight and the long prompt comes in chunks."""
    cases = [(prompt, {"temperature": 0, "logprobs": 1, "prompt_logprobs": 0}) for prompt in PROMPTS]
    cases += [(PROMPTS[3], SAMPLED), (PROMPTS[4][::-1], {"temperature": 0})]
    expected = run(engine_for(model), *(request(prompt, 12, **settings) for prompt, settings in cases))
    with ThreadPoolExecutor(len(cases)) as pool:
        responses = list(pool.map(lambda case: answer(server, case[0], **case[1]), cases))
    for response, single in zip(responses, expected, strict=True):
        assert list(response.choices[0].token_ids) == single.tokens
        scores = [*response.prompt_logprobs[1:], *response.choices[0].logprobs]
        wanted = [score.logprob for score in single.prompt_logprobs[1:] + single.logprobs]
        assert [score.logprob for score in scores] == pytest.approx(wanted, abs=1e-3)
    if server.client.list_models()[0].reproducible:
        assert answer(server, PROMPTS[3], **SAMPLED, cache_salt="alone").choices == responses[5].choices


@pytest.mark.parametrize(
    ("family", "shape", "shards", "stages"),
    [
        pytest.param("llama", {}, 2, 1, marks=pytest.mark.slow),
        pytest.param("llama", ODD_HEADS, 1, 2, marks=pytest.mark.slow),
        ("gpt_neox", {}, 2, 2),
        pytest.param("gpt2", {"n_inner": 101}, 2, 1, marks=pytest.mark.slow),
        ("llama", {"num_attention_heads": 8, "attention_bias": True, "mlp_bias": True}, 4, 1),
        ("gpt2", {}, 1, 3),
    ],
    ids=["tp2", "pp2 with odd heads", "tp2 pp2", "tp2 with an odd MLP", "tp4 on two KV heads", "pp3"],
)
def test_ranks_give_the_answers_of_one_process(tmp_path, family, shape, shards, stages):
    model = save_tiny(tmp_path, family, **shape)
    with Server("serve", model, TENSOR, shards, PIPELINE, stages, "--max-batch-tokens=64", "--device=cpu") as server:
        assert_matches_one_process(server.ready(), model)
        processes = server.process.children(recursive=True)
        assert len(processes) == 1 + shards * stages
        listening = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}
        server.process.terminate()
        assert (server.process.wait(30), "ERROR" in server.log) == (0, False)
        eventually(lambda: all(map(gone, processes)), 10)


def test_pipeline_stages_free_the_blocks_of_their_sliding_windows(tmp_path):
    model, block = save_windowed(tmp_path, "wwfwwf"), 4096  # bytes, of one layer
    cache = f"--kv-cache-memory={56 * block}"  # for each stage; 512 tokens of its three layers would take 96 blocks
    with Server("serve", model, PIPELINE, 2, "--max-batch-tokens=64", cache, "--device=cpu") as server:
        assert server.ready().client.list_models()[0].max_model_len == 512
        assert_matches_one_process(server, model)


def test_pipeline_stages_carry_per_layer_embeddings_and_keep_shared_kv_together(tmp_path):
    model = save_tiny(tmp_path, "gemma4_text", **GEMMA_4_SHARING)
    with Server("serve", model, PIPELINE, 2, "--max-batch-tokens=64", "--device=cpu") as server:
        assert_matches_one_process(server.ready(), model)


def test_a_pipeline_stage_may_have_recurrent_layers_alone(tmp_path):
    FAMILIES["qwen3_5"](tmp_path)  # the first stage gets a delta net, and the second attention and another
    with Server("serve", tmp_path, PIPELINE, 2, "--max-batch-tokens=64", "--device=cpu") as server:
        assert_matches_one_process(server.ready(), tmp_path)
        assert "ERROR" not in server.log


@pytest.mark.slow
def test_each_of_four_ranks_holds_a_quarter_of_the_weights(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6, "vocab_size": 8000}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "llama", "num_attention_heads": 8}))
    whole = 4 * (2 * 8000 * 1024 + 6 * (4 * 1024 + 3 * 4096) * 1024)
    with Server("worker", tmp_path, TENSOR, 2, PIPELINE, 2, "--load-format=dummy", "--device=cpu") as server:
        shares = [server.ready().metric("tokenloom_worker_weight_bytes", rank=str(rank)) / whole for rank in range(4)]
        assert shares == pytest.approx([0.25] * 4, rel=0.02)


@contextlib.contextmanager
def torchrun(node_arguments, program=("-m", "tokenloom")):
    """One node for each list of arguments, with one rank each."""
    with contextlib.ExitStack() as stack:
        nodes, [port], loopback = [], free_ports(1), {"GLOO_SOCKET_IFNAME": "lo"}
        for index, arguments in enumerate(node_arguments):
            meeting = [f"--nnodes={len(node_arguments)}", f"--node-rank={index}", "--master-addr=127.0.0.1"]
            launcher = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--master-port={port}", *program]
            nodes.append(Server("worker", *arguments, program=launcher, env=loopback, cwd=ROOT))
            stack.enter_context(nodes[-1])
        yield nodes


def test_two_torchrun_nodes_serve_overlapped_steps_and_drain_when_either_is_stopped(tiny):
    arguments = [tiny, TENSOR, 2, "--device=cpu", "--max-batch-tokens=64"]
    with torchrun([arguments] * 2, ("-m", "tests.support.overlapping")) as (first, second):
        with Server("router", "--worker", first.ready().address) as router:
            assert_matches_one_process(router.ready(), tiny)
            ranks = [node.process.children()[0] for node in (first, second)]
            stream = iter(router.client.stream(**ENDLESS | {"max_tokens": 150}))
            responses = [next(stream)]
            ranks[1].terminate()
            assert len(joined([*responses, *stream])[1]) == 150
        assert [node.process.wait(30) for node in (first, second)] == [0, 0]


@pytest.mark.slow
def test_a_node_that_dies_ends_the_other(tiny):
    with torchrun([[tiny, PIPELINE, 2, "--device=cpu"]] * 2) as (first, second):
        first.ready()
        second.process.children()[0].kill()
        assert first.process.wait(30) != 0
        assert "rank 1 has ended or does not answer, so this worker exits" in first.log


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (["--dtype=float16"], "ranks 0 and 1 differ in --dtype"),
        pytest.param(["--kv-cache-memory=1"], "rank 1: a KV cache of 1 B", marks=pytest.mark.slow),
    ],
)
def test_what_is_wrong_on_one_node_is_told_on_the_first(tiny, other, complaint):
    arguments = [tiny, TENSOR, 2, "--device=cpu"]
    with torchrun([arguments, arguments + other]) as nodes:
        assert all(node.process.wait(90) for node in nodes)
        assert re.search(f"tokenloom: error: .*{complaint}", nodes[0].log)


@pytest.mark.parametrize(("victim", "busy"), [(0, False), (1, True), pytest.param(2, False, marks=pytest.mark.slow)])
def test_a_dead_rank_ends_them_all(tmp_path, victim, busy):
    model = save_tiny(tmp_path, "llama", num_hidden_layers=3, max_position_embeddings=65536)
    with (
        Server("worker", model, PIPELINE, 3, "--device=cpu") as worker,
        Server("router", "--worker", worker.address) as router,
    ):
        router.ready()
        ranks = [worker.process, *sorted(worker.process.children(), key=lambda child: child.environ()["RANK"])]
        stream = iter(router.client.stream(**ENDLESS | {"max_tokens": 60_000 if busy else 2}))
        next(stream)
        ranks[victim].kill()
        if victim:
            eventually(lambda: worker.health("liveness") is False, 10)
            assert (worker.process.wait(10), f"rank {victim} " in worker.log) == (1, True)
        eventually(lambda: all(map(gone, ranks)), 10)


@pytest.mark.slow
def test_a_stream_outlives_a_rank(tiny):
    settings = ENDLESS | SAMPLED | {"max_tokens": 300}
    with Server("serve", tiny, TENSOR, 2, "--device=cpu", "--worker-wait=90") as server:
        expected = joined([server.ready().client.generate(**settings)])
        [rank], stream = server.child("worker").children(), iter(server.client.stream(**settings))
        responses = [next(stream)]
        rank.kill()
        assert joined([*responses, *stream]) == expected
        assert server.metric("tokenloom_router_failovers_total") == 1


def test_a_frozen_rank_ends_an_idle_worker(tiny):
    program = (sys.executable, "-c", IMPATIENT)
    with Server("worker", tiny, TENSOR, 2, "--device=cpu", program=program) as worker:
        [rank] = worker.ready().process.children()
        worker.process.send_signal(signal.SIGUSR1)
        eventually(lambda: "impatient" in worker.log)
        rank.send_signal(signal.SIGSTOP)
        assert worker.process.wait(60) == 1
        eventually(lambda: gone(rank), 10)


def test_a_rank_that_dies_before_the_ranks_meet_ends_the_start(tiny):
    with Server("worker", tiny, TENSOR, 2, "--device=cpu") as worker:
        eventually(worker.process.children)[0].kill()
        assert worker.process.wait(30) == 2
        assert "tokenloom: error: rank 1 was killed by SIGKILL" in worker.log


def test_a_collective_that_hangs_at_its_first_use_ends_the_start(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import time, tokenloom_worker.parallel.world as world\n"
        "world.FIRST_STEPS_SECONDS, world.dist.all_reduce = 0, lambda *_, **__: time.sleep(999)"
    )
    arguments = (tiny, TENSOR, 2, "--device=cpu", "--step-timeout=1", "--port=0", "--http-port=0")
    assert "have not ended after 1 s" in error_line(
        run_command("worker", *arguments, env={"PYTHONPATH": str(tmp_path)})
    )


def test_an_impossible_split_is_one_line(tiny):
    assert "can be 1, 2, 6" in error_line(run_command("serve", tiny, TENSOR, 4, "--port=0", "--http-port=0"))


def test_a_quantized_pipeline_answers_as_one_process_and_says_what_it_holds(tmp_path):
    model = save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    [single] = run(engine_for(model, quantize="int4", kv_cache_dtype="int8"), request(PROMPTS[3], 12, temperature=0))
    with Server("serve", model, PIPELINE, 2, "--quantize", "int4", "--kv-cache-dtype", "int8") as server:
        [listed] = server.ready().client.list_models()
        assert (listed.quantization, listed.kv_cache_dtype) == ("int4", "int8")
        assert list(answer(server, PROMPTS[3], temperature=0).choices[0].token_ids) == single.tokens
