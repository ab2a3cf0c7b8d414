"""Convolutions, scans and gates on each instruction set and as reference ops."""

import pytest
import torch

from tests.support.cpu_ops import REFERENCE, close, open_ops
from tests.support.recurrences import SHAPES, Recurrence, assert_same_bits_in_any_chunks
from tokenloom_worker.ops.state_slots import NO_SLOT

each_kind = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@each_kind
def test_a_sequence_matches_a_formula_that_takes_it_whole(ops, shape):
    for runner in (ops, REFERENCE):
        recurrence = Recurrence(runner, shape, 150)
        close(recurrence.whole(), recurrence.expected(), 1e-4)


@each_kind
def test_a_token_gets_the_same_bits_in_any_chunks_batch_and_thread_count(ops, path, shape):
    for runner in (ops, REFERENCE):
        assert_same_bits_in_any_chunks(Recurrence(runner, shape, 150))
    assert torch.equal(*(Recurrence(each, shape, 150).whole() for each in (ops, open_ops(path, 1))))


@each_kind
@pytest.mark.parametrize("run", [([0], 6, {}), ([0], -2, {}), ([0, 1], NO_SLOT, {1: 6})])
def test_a_slot_that_does_not_exist_is_refused(ops, shape, run):
    with pytest.raises(IndexError, match="a slot to"):
        Recurrence(ops, shape, 2).step(run)


def test_a_gate_takes_some_columns_or_one_for_the_whole_row(ops):
    x, gates = torch.randn(9, 37), torch.randn(9, 50) * 4
    for runner in (ops, REFERENCE):
        close(runner.gate(x, gates, 13, "sigmoid"), x / (1 + (-gates[:, 13:]).exp()))
        close(runner.gate(x, gates, 2, "silu"), x * gates[:, 2:39] / (1 + (-gates[:, 2:39]).exp()))
        close(runner.gate(x, gates[:, 4:5], 0, "none"), x * gates[:, 4:5])
    with pytest.raises(IndexError, match="the first gate is 14"):
        ops.gate(x, gates, 14, "silu")
