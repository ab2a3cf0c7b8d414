"""GGUF's block types keep their values, in little more than their bytes."""

import pytest
import torch

from tests.support.ggml import random_blocks
from tokenloom_worker.ops.codes import Packing
from tokenloom_worker.ops.registry import host_ops
from tokenloom_worker.weights.formats.ggml_blocks import CODINGS, decode


@pytest.mark.parametrize("name", CODINGS)
def test_blocks_keep_their_exact_values_in_little_more_than_their_bytes(name):
    rows, weights = random_blocks(name, 5, 512)
    codes, ops = decode(name, rows), host_ops()
    matrix = ops.pack_codes(codes)
    assert torch.equal(codes.widen(), weights)
    assert torch.equal(ops.coded_embed(torch.arange(5), matrix), weights)
    assert matrix.nbytes == Packing().nbytes(5, 512, False, codes.coding) <= 1.05 * rows.nbytes
