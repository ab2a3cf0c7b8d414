"""A whole engine on the CUDA back end."""

import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from tests.support.architectures import ARCHITECTURES, prompts_for
from tests.support.checkpoints import load_oracle, save_tiny, save_windowed
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.simulated_gpu import failing
from tokenloom_worker.memory import profiler
from tokenloom_worker.memory.profiler import run_largest_step
from tokenloom_worker.ops.batch import Scores
from tokenloom_worker.ops.checks import trials
from tokenloom_worker.ops.cuda.kernels import matmul
from tokenloom_worker.ops.cuda.matmuls import Matmuls
from tokenloom_worker.ops.cuda.ops import CudaOps
from tokenloom_worker.ops.device import Claim, DeviceLostError
from tokenloom_worker.ops.registry import default_dtype
from tokenloom_worker.runner.runner import Runner
from tokenloom_worker.runner.stage import Stage

PROMPTS = [random_tokens(3), random_tokens(37), random_tokens(20, 1)]
SAMPLED = request(
    PROMPTS[1], 5, seed=3, top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.2, logit_bias={4: 1}, logprobs=2
)
REPLAYS_RIGHTLY, CHECK_MATMULS = Stage.replays_rightly, Matmuls.check  # which `unchecked` takes away
SMALL = {"max_batch_size": 4, "max_batch_tokens": 32, "kv_cache_memory": 1 << 19}


@pytest.fixture
def on_gpu(place):
    return lambda model, **options: engine_for(model, **{"device": "cuda", "dtype": "float32"} | SMALL | options)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("family", ["llama", *slow("gpt_neox", "gpt2")])
def test_it_generates_what_transformers_and_the_cpu_do(tmp_path, on_gpu, family):
    engine = on_gpu(save_tiny(tmp_path, family))
    stage = engine.runner.stage
    assert (stage.device.kernels, engine.fallbacks, sorted(stage.graphs)) == ("triton", (), [1, 2, 4])
    for cache in stage.caches.values():
        cache.keys.fill_(math.nan)
        cache.values.fill_(math.nan)
    assert_matches_oracle(engine, load_oracle(tmp_path), PROMPTS, new_tokens=4)
    assert run(engine, SAMPLED)[0].tokens == run(engine_for(tmp_path), SAMPLED)[0].tokens


@pytest.mark.parametrize(
    "name",
    [
        *("baichuan 13b", "chatglm1", "gpt_oss", "deepseek_v3", "vaultgemma"),
        *slow("opt 350m", "qwen3", "qwen", "falcon 7b", "granitemoe", "gemma4 with shared KV"),
    ],
)
def test_what_other_architectures_add_runs_here_too(tmp_path, on_gpu, unchecked, name):
    oracle = ARCHITECTURES[name](tmp_path)
    sizes = {"max_batch_tokens": 300 if name == "chatglm1" else 24, "block_size": 32 if name == "vaultgemma" else 16}
    engine = on_gpu(tmp_path, max_batch_size=2, kv_cache_memory=1 << 20, **sizes)
    assert (engine.fallbacks, bool(engine.runner.stage.graphs)) == ((), name != "vaultgemma")
    assert_matches_oracle(engine, oracle, prompts_for(name, [random_tokens(22)]), new_tokens=3)


def test_cache_groups_run_in_graphs_and_read_no_block_that_a_window_has_freed(tmp_path, on_gpu, unchecked, monkeypatch):
    engine = on_gpu(save_windowed(tmp_path, "wf", window=8), max_batch_size=1, max_batch_tokens=80, swap_space=0)
    stage, cache, spoiled = engine.runner.stage, engine.scheduler.cache, []
    release = cache.pool.release

    def spoil(blocks):
        spoiled.append(len(blocks))
        for part in (part for each in stage.cache_tensors for part in each.by_block):
            part[list(blocks)] = math.nan
        release(blocks)

    monkeypatch.setattr(cache.pool, "release", spoil)
    assert_matches_oracle(engine, load_oracle(tmp_path), [random_tokens(78)], new_tokens=5)
    assert (stage.limits.groups.windows, list(stage.graphs), spoiled[0]) == ((None, 8), [1], 4)


def prompt_scores(engine):
    [answer] = run(engine, request(PROMPTS[2][:8], 2, temperature=0, prompt_logprobs=0))
    return answer.tokens, torch.tensor([score.logprob for score in answer.prompt_logprobs[1:]])


@pytest.mark.parametrize(
    ("quantize", "cache"),
    [("int4", "int8"), *(pytest.param(*each, marks=pytest.mark.slow) for each in [("nf4", "fp8"), ("w8a8", "auto")])],
)
def test_a_quantized_model_answers_as_on_the_references(tiny, on_gpu, unchecked, monkeypatch, quantize, cache):
    options = {"quantize": quantize, "kv_cache_dtype": cache, "max_batch_size": 1}
    engine = on_gpu(tiny, **options)
    assert (engine.fallbacks, bool(engine.runner.stage.graphs)) == ((), True)
    monkeypatch.setenv("TOKENLOOM_CUDA_KERNELS", "reference")
    (tokens, scores), (reference_tokens, reference_scores) = (
        prompt_scores(engine),
        prompt_scores(on_gpu(tiny, **options)),
    )
    assert tokens == reference_tokens
    assert (
        scores - reference_scores
    ).abs().median() < 5e-3  # after a value has rounded the other way, some differ more


def test_if_one_coded_op_fails_both_references_answer_without_graphs(tiny, on_gpu, unchecked, monkeypatch):
    monkeypatch.setattr("tokenloom_worker.ops.cuda.device.failing_ops", failing("coded_embed"))
    engine = on_gpu(tiny, quantize="int4")
    assert (engine.fallbacks, engine.runner.stage.graphs) == (("coded_embed",), {})
    expected = prompt_scores(engine_for(tiny, quantize="int4", activation_rounding="off", dtype="float32"))
    torch.testing.assert_close(prompt_scores(engine), expected, rtol=0, atol=1e-3)


def test_the_largest_step_runs_before_and_after_capture_and_spoils_no_answer(tiny, on_gpu, unchecked, monkeypatch):
    captured = []
    for module in ("startup.stage", "memory.profiler"):
        monkeypatch.setattr(
            f"tokenloom_worker.{module}.run_largest_step",
            lambda stage: captured.append(bool(stage.graphs)) or run_largest_step(stage),
        )
    engine = on_gpu(tiny, max_batch_size=2, max_batch_tokens=8, max_model_len=40)
    assert (captured, engine.fallbacks) == ([False, True], ())
    assert_matches_oracle(engine, load_oracle(tiny), PROMPTS[:1], new_tokens=2)


def test_a_prompt_comes_back_from_host_memory_with_its_answer(tiny, on_gpu, unchecked):
    engine = on_gpu(tiny, kv_cache_memory=2 * 8192, swap_space=1 << 16, cuda_graphs=False)
    asked, other = (request(random_tokens(18, seed), 1, temperature=0, logprobs=0) for seed in range(2))
    [first], _, [again] = (run(engine, each) for each in (asked, other, asked))
    assert (again.tokens, again.cached_tokens, engine.scheduler.cache.host.loaded) == (first.tokens, 16, 1)
    assert again.logprobs[0].logprob == pytest.approx(first.logprobs[0].logprob, abs=1e-4)


@pytest.mark.parametrize("wrong", [0, 2], ids=["for prompts", "for two streams"])
def test_if_any_graph_is_off_by_a_bit_in_one_row_none_is_used(tiny, on_gpu, unchecked, monkeypatch, caplog, wrong):
    def capture(graphs, functions):
        replays = [function.run for function in functions]
        replays[wrong] = lambda: (rows := functions[wrong].run()) * (1 + 2e-7 * (rows == rows[wrong // 2]))
        return replays

    monkeypatch.setattr("tokenloom_worker.ops.cuda.graphs.Graphs.capture", capture)
    monkeypatch.setattr(Stage, "replays_rightly", REPLAYS_RIGHTLY)
    engine = on_gpu(tiny, max_batch_tokens=4)
    assert (engine.fallbacks, engine.runner.stage.graphs, engine.runner.stage.prompt_graphs) == (("graph",), {}, {})
    assert f"the graph for {4 - wrong} tokens does not give what an eager step does" in caplog.text


@pytest.mark.parametrize(
    ("stored", "generation", "chosen"),
    [("float32", 9, "bfloat16"), ("float16", 9, "float16"), ("bfloat16", 8, "bfloat16"), ("bfloat16", 7, "float16")],
)
def test_the_default_type_follows_checkpoint_and_chip(monkeypatch, stored, generation, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=generation))
    assert default_dtype(Claim("cuda"), getattr(torch, stored)) == getattr(torch, chosen)
    assert default_dtype(Claim("cpu"), getattr(torch, stored)) == getattr(torch, stored)


@pytest.mark.slow
def test_a_graph_serves_contexts_that_grow_past_a_split(tiny, on_gpu, unchecked):
    assert_matches_oracle(on_gpu(tiny, max_batch_tokens=256), load_oracle(tiny), [random_tokens(255)], new_tokens=4)


@pytest.mark.slow
def test_every_type_passes_its_check_and_stays_close_to_float32(tiny, on_gpu, dtype):
    engine = on_gpu(tiny, dtype=str(dtype).removeprefix("torch."))
    assert engine.fallbacks == ()
    tolerance = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.8}[dtype]
    assert_matches_oracle(engine, load_oracle(tiny), PROMPTS[:2], new_tokens=3, tolerance=tolerance)


@pytest.fixture
def with_cublas(tiny, on_gpu, unchecked, monkeypatch):
    """Starts an engine that checks its matmuls. The argument gives what cuBLAS is off by, for a number of rows."""

    def start(error, **options):
        def linear(x, weight, bias):
            exact = functional.linear(x.double(), weight.double()) if x.is_cpu else functional.linear(x, weight)
            return (exact * (1 + error(len(x)))).to(x.dtype)

        monkeypatch.setattr("tokenloom_worker.ops.cuda.ops.functional", SimpleNamespace(linear=linear, pad=None))
        monkeypatch.setattr(Matmuls, "check", CHECK_MATMULS)
        monkeypatch.setattr(profiler, "run_largest_step", lambda stage: Runner(stage).warm_up())
        return on_gpu(tiny, **options)

    return start


def test_by_default_load_chunks_cache_hits_and_resuming_change_no_bit(with_cublas, dtype):
    engine = with_cublas(lambda rows: 0.01 * (rows == 1), dtype=str(dtype).removeprefix("torch."), max_batch_size=2)
    asked = replace(SAMPLED, prompt=PROMPTS[2][:14])
    assert engine.card.reproducible
    [alone] = run(engine, asked)
    assert run(engine, request(PROMPTS[1][:25], 3), asked)[1] == alone
    [rest] = run(engine, replace(asked, choices={0: alone.tokens[:3]}, cache_salt="as on another worker"))
    assert rest.logprobs == alone.logprobs[3:]
    next_turn = request([*asked.prompt, *alone.tokens], 1, logprobs=0)
    assert run(engine, next_turn) == run(engine, replace(next_turn, cache_salt="unseen"))


def test_where_cublas_depends_on_the_batch_triton_keeps_the_promise_and_the_card_differs(with_cublas, monkeypatch):
    def rows_alike(x, weight, bias, chip, careful):  # the kernel itself has tests of its own
        used.append(careful)
        return (x.double() @ weight.double().T).to(x.dtype)

    used, options = [], {"cuda_graphs": False, "max_batch_tokens": 4}
    monkeypatch.setattr(matmul, "matmul", rows_alike)
    steady = with_cublas(lambda rows: 0, **options).card
    assert (steady.reproducible, used, "on Simulated GPU" in steady.kernels or torch.cuda.is_available()) == (
        True,
        [],
        True,
    )
    unsteady = with_cublas(lambda rows: 1e-7 * rows, **options).card
    assert (unsteady.reproducible, {*used}, unsteady.kernels != steady.kernels) == (True, {False}, True)


def test_invariance_that_the_device_does_not_give_is_not_claimed(tiny, on_gpu, unchecked, monkeypatch, caplog):
    assert not on_gpu(tiny, cuda_graphs=False, batch_invariant=False).card.reproducible
    monkeypatch.setattr("tokenloom_worker.ops.cuda.device.ignores_batch", trials.ignores_batch)
    monkeypatch.setattr(CudaOps, "attention", lambda ops, queries, *_: queries * (1 + 1e-7 * len(queries)))
    assert not on_gpu(tiny, cuda_graphs=False).card.reproducible
    assert "can depend on the load" in caplog.text


def test_wrong_kernels_are_caught_at_start_up_and_their_references_answer(tiny, on_gpu, monkeypatch, caplog):
    def spoil(method, change):
        sound = getattr(CudaOps, method)
        monkeypatch.setattr(CudaOps, method, lambda *arguments: change(sound(*arguments)), raising=False)

    for method in ("embed", "add", "linear", "rotary", "attention", "gather"):
        spoil(method, lambda result: result * 1.01)
    spoil("add_norm", lambda results: (results[0], results[1] * math.nan))
    spoil("sample", lambda tokens: 1 / 0)
    spoil("score", lambda scores: Scores(scores[0], scores[1].flip(1), scores[2]))
    engine = on_gpu(tiny)
    assert engine.fallbacks == ("add", "attention", "embed", "gather", "linear", "norm", "rotary", "sample", "score")
    assert "tuned norm op failed its check" in caplog.text
    assert_matches_oracle(engine, load_oracle(tiny), PROMPTS)


def test_a_kernel_that_is_wrong_only_as_this_model_calls_it_is_caught_too(tmp_path, on_gpu, monkeypatch):
    def wrong_on_some_heads(ops, x, norm):
        return sound(ops, x, norm) * (1.01 if norm.head_size and norm.bias is None and norm.center else 1)

    oracle, sound = ARCHITECTURES["stablelm 2"](tmp_path), CudaOps.norm
    monkeypatch.setattr(CudaOps, "norm", wrong_on_some_heads)
    monkeypatch.setattr(trials, "TRIALS", {})
    monkeypatch.setattr(profiler, "run_largest_step", lambda stage: Runner(stage).warm_up())
    engine = on_gpu(tmp_path, cuda_graphs=False, batch_invariant=False)
    assert engine.fallbacks == ("norm",)
    assert_matches_oracle(engine, oracle, PROMPTS[:1], new_tokens=1)


def test_after_a_failed_capture_steps_run_eagerly(tiny, on_gpu, unchecked, monkeypatch, caplog):
    ended, capture_end = [], torch.cuda.CUDAGraph.capture_end

    def fail_second(graph):
        ended.append(capture_end(graph))
        if len(ended) == 2:
            raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", fail_second)
    engine = on_gpu(tiny)
    assert (engine.fallbacks, engine.runner.stage.graphs) == (("graph",), {})
    assert "not permitted when stream is capturing" in caplog.text
    assert_matches_oracle(engine, load_oracle(tiny), PROMPTS[:1], new_tokens=3)


@pytest.mark.parametrize("shows_at", ["launch", "copy"])
def test_a_fatal_error_ends_the_engine_and_fails_no_request(tiny, on_gpu, unchecked, monkeypatch, shows_at):
    class Broken:
        def __init__(self, *_, **__):
            pass

        record = __init__

        def synchronize(*_):
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nCompile with...")

    engine = on_gpu(tiny, cuda_graphs=False)
    monkeypatch.setattr(torch.cuda, "Event", Broken)
    monkeypatch.setattr(torch.cuda, "synchronize", Broken.synchronize)
    if shows_at == "launch":
        monkeypatch.setattr(CudaOps, "rotary", Broken.synchronize)
    engine.add(0, request(PROMPTS[0]))
    with pytest.raises(DeviceLostError, match=r"illegal memory access was encountered$"):
        engine.step()


def test_without_triton_the_references_serve_and_say_so(tiny, on_gpu, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "triton", None)
        engine = on_gpu(tiny)
    assert (engine.card.kernels, engine.card.reproducible) == ("reference", False)
    assert "Triton is not installed" in caplog.text
    assert_matches_oracle(engine, load_oracle(tiny), PROMPTS)
    assert run(engine, SAMPLED)[0].tokens == run(engine_for(tiny), SAMPLED)[0].tokens


def test_images_match_transformers_here_too(tmp_path, on_gpu, unchecked):
    vision = pytest.importorskip("tests.support.vision", exc_type=ImportError)  # needs Pillow and the router
    oracle, messages = vision.save_vision(tmp_path, "llava"), vision.ask(vision.picture(), content="?")
    engine = on_gpu(tmp_path)
    [answer] = run(engine, vision.image_request(engine, messages, 3, prompt_logprobs=0))
    assert engine.runner.stage.graphs
    assert oracle.worst_error(messages, answer.prompt_logprobs, answer.logprobs) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_images_that_the_decoder_treats_apart_match_transformers_here_too(tmp_path, on_gpu, unchecked, name):
    vision = pytest.importorskip("tests.support.vision", exc_type=ImportError)
    models = pytest.importorskip("tests.support.qwen_and_gemma", exc_type=ImportError)
    oracle, messages = models.save_model(tmp_path, name), vision.ask(vision.picture(), content="?")
    engine = on_gpu(tmp_path, max_batch_size=1, max_batch_tokens=71, max_model_len=128, max_image_pixels=10_000)
    [answer] = run(engine, vision.image_request(engine, messages, 2, prompt_logprobs=0))
    assert engine.runner.stage.graphs
    assert oracle.worst_error(messages, answer.prompt_logprobs, answer.logprobs) < 1e-3
