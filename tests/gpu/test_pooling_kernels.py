import pytest
import torch

from tests.support.packed_texts import RULES, check_attention, check_pooling


def cuda_ops(place, dtype):
    from tests.support.kernel_kit import Kit  # it needs Triton

    return Kit(place, dtype).ops()


@pytest.mark.parametrize("rule", RULES)
def test_each_text_attends_to_itself_alone_with_the_same_bits_in_any_batch(place, rule):
    dtype, tolerance = (torch.float16, 1e-2) if rule == "biases" else (torch.float32, 2e-5)
    lengths = (1, 133) if rule == "window" else (66, 2)
    check_attention(cuda_ops(place, dtype), rule, lengths, 2, 1, 24, place, dtype, tolerance)


def test_pooling_follows_a_worked_example(place):
    check_pooling(cuda_ops(place, torch.float32), place)
