import pytest
import torch

from tests.support.packed_texts import RULES, check_attention, check_pooling, indices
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
