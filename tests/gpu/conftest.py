"""These tests run on a GPU where there is one, and otherwise under Triton's interpreter. They need no install."""

import os

import numpy as np
import pytest
import torch

from tests.support.simulated_gpu import mend_interpreter, simulate_gpu

if not os.environ.get("CI"):
    pytest.importorskip("triton")


@pytest.fixture
def place(monkeypatch):
    torch.manual_seed(0)
    if torch.cuda.is_available():
        yield torch.device("cuda:0")
        return
    mend_interpreter(monkeypatch)
    simulate_gpu(monkeypatch)
    with np.errstate(all="ignore"):
        yield torch.device("cpu")


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    if request.param == "bfloat16" and not torch.cuda.is_available():
        pytest.skip("needs a GPU: Triton's interpreter has no bfloat16")
    return getattr(torch, request.param)


@pytest.fixture
def kit(place, dtype):
    from tests.support.kernel_kit import Kit  # it needs Triton

    return Kit(place, dtype)
