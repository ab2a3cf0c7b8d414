"""Several workers, and workers that die, drain or hang."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from tests.support.adapters import disturbed, lora
from tests.support.checkpoints import save_tiny
from tests.support.fleets import fleet, running, stand_in
from tests.support.instruction_sets import needs_kernels
from tests.support.servers import ENDLESS, Server, eventually, joined
from tests.support.vision import IMAGE_ID, ask, picture
from tokenloom.errors import InvalidArgumentError, UnavailableError

SAMPLED = {
    "prompt": "Hi",
    "seed": 9,
    "n": 2,
    "max_tokens": 2000,
    "ignore_eos": True,
    "frequency_penalty": 0.1,
    "logprobs": 0,
}


def worker(model, *arguments, **options):
    return Server("worker", model, "--device=cpu", "--threads=1", *arguments, **options)


def scored(responses):
    """Each choice's text, tokens and logprobs."""
    choices = [choice for response in responses for choice in response.choices]
    return [
        (
            *joined(responses, index),
            [score.logprob for each in choices if each.index == index for score in each.logprobs],
        )
        for index in range(SAMPLED["n"])
    ]


def faulty(fault):
    """`tokenloom`, with `fault` run in every step. It sees the step's first `token`."""
    code = f"""
import time
from tokenloom.cli.main import main
from tokenloom_worker.scheduling.scheduler import Scheduler
commit = Scheduler.commit
def patched(self, plan, results):
    token = plan.slices[0].tokens[0]
    {fault}
    return commit(self, plan, results)
Scheduler.commit = patched
main()
"""
    return sys.executable, "-c", code


def test_requests_go_to_the_least_loaded_worker_counting_other_routers_too():
    with (
        fleet(stand_in(), stand_in()) as (router, first, second),
        Server("router", "--worker", first.address) as other,
    ):
        streams = [other.ready().client.stream(**ENDLESS, n=3)]
        next(streams[0])
        eventually(lambda: sum(each.running for each in router.client.list_models()[0].workers) == 3)
        loads = []
        for _ in range(5):
            streams.append(router.client.stream(**ENDLESS))
            next(streams[-1])
            loads.append((running(first), running(second)))
        assert loads == [(3, 1), (3, 2), (3, 3), (4, 3), (4, 4)]


@needs_kernels
@pytest.mark.parametrize(
    "sign", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)], ids=lambda sign: sign.name
)
def test_a_stream_outlives_its_worker_and_is_unchanged(tiny, sign):
    with fleet(worker(tiny, "--drain-timeout=0"), worker(tiny)) as (router, first, _):
        stream = router.client.stream(**SAMPLED, prompt_logprobs=0)
        responses = [next(stream)]
        first.process.send_signal(sign)
        responses += stream
        assert router.metric("tokenloom_router_failovers_total") == 1

        undisturbed = router.client.generate(**SAMPLED, prompt_logprobs=0)
        for choice in undisturbed.choices:
            assert joined(responses, choice.index) == (choice.text, choice.token_ids)
            deltas = [delta for response in responses for delta in response.choices if delta.index == choice.index]
            assert [score for delta in deltas for score in delta.logprobs] == list(choice.logprobs)
        assert [score for response in responses for score in response.prompt_logprobs] == list(
            undisturbed.prompt_logprobs
        )
        assert responses[-1].usage == undisturbed.usage


@needs_kernels
@pytest.mark.slow
def test_streams_with_adapters_images_penalties_and_several_choices_outlive_their_worker_unchanged(idefics, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(idefics.folder)
    targets = r".*text_model.*\.(q|v)_proj"
    disturbed(model, lora(targets, task_type=None)).save_pretrained(tmp_path / "lora")
    talk = ask(picture(90, 40))
    common = SAMPLED | {"prompt": None, "max_tokens": 1000, "repetition_penalty": 1.1, "logit_bias": {IMAGE_ID: -100}}
    asks = [common | {"messages": talk, "adapter": adapter} for adapter in ("", "lora")]
    flags = ("--adapter-dir", tmp_path, "--kv-cache-memory=32MiB", "--max-image-pixels=10000")
    workers = [worker(idefics.folder, *flags) for _ in range(2)]
    with fleet(*workers, flags=["--routing=round-robin"]) as (router, first, _):
        # In turns, so the first worker gets one of each.
        streams = [router.client.stream(**each) for each in asks for _ in range(2)]
        responses = [[next(stream)] for stream in streams]
        first.process.kill()
        answers = [scored([*begun, *stream]) for begun, stream in zip(responses, streams, strict=True)]
        assert router.metric("tokenloom_router_failovers_total") == 2
        plain, tuned = (scored([router.client.generate(**each)]) for each in asks)
        assert answers == [plain, plain, tuned, tuned]
        assert plain != tuned


def test_a_stream_never_goes_on_with_other_weights(tiny, tmp_path):
    other = save_tiny(tmp_path, "llama", seed=1, max_position_embeddings=65536)
    workers = worker(tiny, "--served-model-name=m"), worker(other, "--served-model-name=m")
    with fleet(*workers, flags=["--worker-wait=1"]) as (router, first, _):
        stream = router.client.stream(**ENDLESS)
        next(stream)
        first.process.kill()
        with pytest.raises(UnavailableError, match="no worker for this model was ready within 1 s"):
            list(stream)
        assert router.client.generate("Hi", max_tokens=1).usage.completion_tokens == 1


def test_with_two_models_a_request_must_name_one():
    with fleet(stand_in("--served-model-name=a"), stand_in("--served-model-name=b")) as (router, _, second):
        with pytest.raises(InvalidArgumentError, match="model is empty; it must be one of a, b"):
            router.client.generate("Hi")
        router.client.generate("Hi", model="b", max_tokens=1)
        assert second.metric("tokenloom_worker_generation_tokens_total") == 1


def test_on_sigterm_a_worker_takes_nothing_new_finishes_its_streams_and_exits(tiny):
    with fleet(worker(tiny)) as (router, only):
        stream = router.client.stream(**ENDLESS | {"max_tokens": 4000})
        responses = [next(stream)]
        only.process.send_signal(signal.SIGTERM)
        eventually(lambda: router.health() is False, 10)
        assert len(joined([*responses, *stream])[1]) == 4000
        assert only.process.wait(20) == 0


def test_a_step_that_raises_ends_its_worker(tiny):
    with fleet(worker(tiny, program=faulty("assert token != 7")), flags=["--worker-wait=0"]) as (router, only):
        with pytest.raises(UnavailableError):
            router.client.generate(prompt_token_ids=[7])
        assert only.process.wait(20) == 1


def test_a_stuck_worker_fails_liveness_and_tells_its_router_but_loading_and_long_prefills_are_not_stuck(tiny):
    # Each chunk of the long prompt is quick, and together they take twice the timeout.
    slow = faulty("time.sleep({7: 600, 8: 0.2}.get(token, 0))")
    with worker(tiny, "--step-timeout=2", "--max-batch-tokens=10", program=slow) as stuck, worker(tiny) as sound:
        eventually(lambda: stuck.health("liveness") is not None)
        eventually(lambda: not stuck.health("liveness") or stuck.health())
        first_listed = ("--worker", stuck.address, sound.address, "--routing=least-loaded")  # or a hash would choose
        with Server("router", *first_listed, "--worker-wait=1") as router, ThreadPoolExecutor() as pool:
            assert router.ready(2).client.generate(prompt_token_ids=[8] * 200, max_tokens=1).choices
            assert (stuck.health("liveness"), stuck.metric("tokenloom_worker_prompt_tokens_total")) == (True, 200)
            culprit = pool.submit(router.client.generate, prompt_token_ids=[7], max_tokens=1, timeout=60)
            eventually(lambda: stuck.health("liveness") is False, 10)
            assert "does not get the last one" in str(culprit.exception())
            assert router.metric("tokenloom_router_workers_lost_total", reason="failed") == 1
            assert stuck.process.wait(20) == 1


@pytest.mark.slow
def test_a_request_that_keeps_killing_workers_is_failed(tiny):
    workers = [worker(tiny, program=faulty("assert token != 7")) for _ in range(4)]
    with fleet(*workers) as (router, *_):
        with pytest.raises(UnavailableError, match="3 workers in a row were lost"):
            router.client.generate(prompt_token_ids=[7])
        assert [each.process.wait(20) for each in workers[:3]] == [1, 1, 1]
        assert router.client.generate("Hi", max_tokens=1).choices


@needs_kernels
@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_serve_replaces_a_worker_and_the_stream_goes_on(served, sign):
    expected = joined([served.client.generate(**SAMPLED)])
    victim, stream = served.child("worker"), served.client.stream(**SAMPLED)
    responses = [next(stream)]
    victim.send_signal(sign)
    assert joined([*responses, *stream]) == expected
    assert served.child("worker").pid != victim.pid
