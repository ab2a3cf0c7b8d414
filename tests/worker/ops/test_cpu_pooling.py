import pytest
import torch

from tests.support.packed_texts import RULES, check_attention, check_pooling, indices
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.codes import BOUNDED, Codes, Coding
from tokenloom_worker.ops.pooling import PackedRule, PackedTexts, PooledRows
from tokenloom_worker.ops.registry import host_ops


@pytest.mark.parametrize("rule", RULES)
def test_each_text_attends_to_itself_alone_with_the_same_bits_in_any_batch(ops, rule):
    check_attention(ops, rule, (3, 1, 203, 17), heads=2, kv_heads=1, size=22)


@pytest.mark.parametrize("rule", RULES)
def test_the_reference_op_attends_within_each_text(rule):
    check_attention(host_ops(), rule, (3, 270), heads=4, kv_heads=2, size=8)


def test_pooling_follows_a_worked_example(ops):
    check_pooling(ops)
    check_pooling(host_ops())


def test_texts_outside_the_batch_or_the_biases_are_refused(ops):
    x, rule = torch.zeros(6, 24), PackedRule(1, 8, 1.0, biases=torch.zeros(1, 7))
    for start, length in ((4, 3), (0, 5), (-1, 2)):
        with pytest.raises(IndexError, match="a text's"):
            ops.packed_attention(x, None, None, PackedTexts(indices([start], "cpu"), indices([length], "cpu")), rule)
    with pytest.raises(IndexError, match="a text's row count"):
        ops.pool(x, PooledRows(*(indices([each], "cpu") for each in (4, 3, 0))), ["mean"])


def test_bounded_steps_overflow_no_sum_with_the_largest_codes(ops):
    """Each row is at one of the bounds, after rounding has pushed it out as far as it can."""
    patterns = [[1.0], [63.5, 63.5] + [0.0] * 30, [127.0] + [0.0] * 31, [15.51] * 30 + [14.35, 0], [1, -1, -1, 1]]
    x = torch.tensor([each * (64 // len(each)) for each in patterns])
    x, stored = torch.cat([x, -x]), torch.tensor([[0, 0], [255, 255], [0, 255]], dtype=torch.uint8).repeat(1, 32)
    got = ops.coded_linear(x, ops.pack_codes(Codes(Coding(8, rounding=BOUNDED), stored, torch.ones(3, 1))))
    # An overflow would be off by 65,536 steps, and rounding is off by half a step for each input.
    assert ((got - x @ (stored - 128.0).T).abs() <= 0.04 * 128 * x.abs().sum(1, keepdim=True)).all()


def test_a_matmul_with_bounded_steps_matches_its_reference_with_the_same_bits_in_any_batch(ops):
    given, reference = Inputs(Probe(torch.float32, 1, 1, 8, 0, 8), torch.device("cpu"), torch.float32), host_ops()
    for width, depth in [(7, 33), (70, 3200)]:
        codes = given.codes(Coding(8, rounding=BOUNDED), width, depth)
        x, matrix = given.rows_for(codes, 29), ops.pack_codes(codes)
        whole, wanted = ops.coded_linear(x, matrix), reference.coded_linear(x, reference.pack_codes(codes))
        torch.testing.assert_close(whole, wanted, atol=1e-3 * float(wanted.abs().max()), rtol=0)
        assert all(torch.equal(ops.coded_linear(x[9 : 9 + rows], matrix), whole[9 : 9 + rows]) for rows in (1, 2, 5))
