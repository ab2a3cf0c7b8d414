"""Scheduling for a device that computes an answer's tokens in another order than a prompt's."""

from dataclasses import replace

import pytest
import torch

from tests.support.engines import request
from tests.support.scheduling import Bench, expected_tokens
from tokenloom_worker.ops.decoded_rows import EXTRA_DECODED_ROWS
from tokenloom_worker.runner.batch import build_step, view_batch
from tokenloom_worker.scheduling.scheduler import Scheduler


def bench_for(answers_differ):
    bench = Bench(blocks=400, tokens=512)
    bench.limits = replace(bench.limits, answers_differ=answers_differ)
    bench.scheduler = Scheduler(bench.limits)
    return bench


@pytest.mark.parametrize(("answers_differ", "cached"), [(False, 16), (True, 8)])
def test_an_answers_blocks_serve_its_own_request_but_no_prompt(answers_differ, cached):
    bench, first = bench_for(answers_differ), request(list(range(1, 11)), 9)
    answer = expected_tokens(first, 0)
    later = [replace(first, choices={0: answer[:8]}), request([*first.prompt, *answer], 1)]
    for key, each in enumerate([first, *later]):
        before = bench.computed
        bench.scheduler.add(key, each)
        bench.finish()
        assert key != 1 or bench.computed - before == 2  # of its 18 tokens
    assert bench.answers[2, 0].cached_tokens == cached


def test_recomputed_answers_share_a_bounded_number_of_rows_and_each_is_marked_as_decoded():
    bench, asked, decoded = bench_for(True), [request([1, 2, last], 202) for last in (3, 4)], []
    for key, each in enumerate(asked):
        bench.scheduler.add(key, replace(each, choices={0: expected_tokens(each, 0)[:200]}))
    for _ in range(2):
        slices = bench.plan().slices
        step = build_step(0, slices, [token for piece in slices for token in piece.tokens], [], bench.limits, [1, 2])
        sequences = view_batch(torch.from_numpy(step.indices), step.extent)[0].sequences
        decoded.append(
            ((sequences.query_counts - sequences.decoded_counts).tolist(), int(sequences.decoded_counts.sum()))
        )
        bench.commit()
    assert decoded == [([3, 3], 2 + EXTRA_DECODED_ROWS), ([0, 0], 2 + EXTRA_DECODED_ROWS)]
    bench.finish()
    assert [bench.answers[key, 0].tokens for key in range(2)] == [expected_tokens(each, 0)[200:] for each in asked]
