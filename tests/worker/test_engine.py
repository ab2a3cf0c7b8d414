"""An engine keeps answering when an op, a step or a request goes wrong."""

import math
import sys

import pytest
import torch

from tests.support.checkpoints import edit_tensors, load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.tokens import FinishReason
from tokenloom_worker.ops.batch import Scores
from tokenloom_worker.runner.batch import build_step, view_batch
from tokenloom_worker.scheduling.plan import SamplingMetadata, Slice
from tokenloom_worker.server.metrics import WorkerMetrics

PROMPTS = [random_tokens(3), random_tokens(70)]


@needs_kernels
@pytest.mark.parametrize("op", ["embed", "norm", "linear", "rotary", "attention", "gather", "sample", "score"])
def test_a_wrong_kernel_is_caught_at_start_up_and_replaced_loudly(tiny, monkeypatch, caplog, op):
    from tokenloom_worker.ops.cpu.ops import CpuOps

    sound = getattr(CpuOps, op)

    def wrong(self, *arguments, **options):
        result = sound(self, *arguments, **options)
        if op in self._fallbacks:
            return result
        return Scores(result[0] + 0.01, *result[1:]) if op == "score" else result + (1 if op == "sample" else 0.01)

    monkeypatch.setattr(CpuOps, op, wrong)
    engine = engine_for(tiny, max_batch_tokens=32, weight_cache=False)  # which may hold the sound op's pass
    assert (engine.fallbacks, engine.card.reproducible) == ((op,), False)
    assert any(record.levelname == "ERROR" and f"tuned {op} op failed" in record.message for record in caplog.records)
    metrics = WorkerMetrics(engine.card.name)
    metrics.watch(engine)
    assert metrics.registry.get_sample_value("tokenloom_worker_op_fallback", {"model": str(tiny), "op": op}) == 1
    assert_matches_oracle(engine, load_oracle(tiny), PROMPTS)


def test_without_compiled_kernels_the_engine_says_so_and_uses_the_reference_ops(tiny, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tokenloom_worker.ops.cpu._native", None)
    engine = engine_for(tiny)
    assert (engine.card.kernels, engine.card.reproducible) == ("reference", False)
    assert "no compiled CPU kernels" in caplog.text
    assert_matches_oracle(engine, load_oracle(tiny), PROMPTS)


@pytest.mark.parametrize("kernels", ["", "reference"])
def test_a_request_whose_logits_are_nan_fails_alone(tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)

    def poison(tensors):
        tensors["model.embed_tokens.weight"][1] = math.nan
        return tensors

    edit_tensors(save_tiny(tmp_path, "llama"), poison)
    engine, sound = engine_for(tmp_path), request(PROMPTS[1], temperature=0)
    failed, beside = run(engine, request([5, 1, 6], logprobs=2, prompt_logprobs=2), sound)
    assert "not finite" in failed.error
    assert [beside] == run(engine_for(tmp_path), sound) == run(engine, sound)

    # Nor does it leave anything behind for those who share the sound part of its prompt.
    shared = random_tokens(50, 5)
    assert run(engine, request([*shared, 1, *random_tokens(400)]))[0].error
    assert run(engine, request(shared)) == run(engine_for(tmp_path), request(shared))


def test_a_step_that_raises_fails_its_requests_and_the_next_one_is_served(tiny, monkeypatch):
    engine, each = engine_for(tiny), request(PROMPTS[1])
    with monkeypatch.context() as patch:
        patch.setattr(engine.runner, "start", lambda plan: 1 / 0)
        assert run(engine, each)[0].error == "a step failed with ZeroDivisionError"
    [answer] = run(engine, each)
    assert (answer.finish_reason, answer.cached_tokens) == (FinishReason.LENGTH, 0)


@pytest.mark.parametrize(
    "bad", [request([]), request([300]), request([5], logit_bias={-1: 1}), request([5], 65536), request([5], 0)]
)
def test_a_request_that_would_break_a_step_is_refused_by_the_worker_too(tiny, bad):
    with pytest.raises(InvalidArgumentError):
        engine_for(tiny).add(0, bad)


def test_a_full_step_of_prompt_logprobs_holds_logits_for_few_rows_at_a_time(tiny, monkeypatch):
    engine, heights = engine_for(tiny, max_batch_tokens=1024), []
    ops = engine.runner.stage.device.ops
    score = ops.score
    monkeypatch.setattr(ops, "score", lambda logits, *rest: heights.append(len(logits)) or score(logits, *rest))
    run(engine, *(request(random_tokens(256, seed), 1, prompt_logprobs=20) for seed in range(4)))
    assert (sum(heights), max(heights)) == (4 * 255, 64)


def test_the_decoder_runs_a_range_of_layers_on_given_embeddings(tiny):
    stage, each = engine_for(tiny).runner.stage, request(PROMPTS[0])
    piece = Slice(0, each.prompt, [[0]], SamplingMetadata(each.sampling, 0, 3, 3))
    step = build_step(0, [piece], each.prompt, [0], stage.limits, [])
    batch, _ = view_batch(torch.from_numpy(step.indices), step.extent)
    halfway = stage.decoder.forward(batch, stage.caches, range(1))
    in_halves = stage.decoder.forward(batch._replace(embeddings=halfway), stage.caches, range(1, 2))
    assert torch.equal(in_halves, stage.decoder.forward(batch, stage.caches, range(2)))
