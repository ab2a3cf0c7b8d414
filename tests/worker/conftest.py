import pytest
import torch

from tests.support.cpu_ops import open_ops
from tests.support.instruction_sets import INSTRUCTION_SETS


@pytest.fixture(params=INSTRUCTION_SETS)
def path(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def ops(path):
    return open_ops(path, 3)
