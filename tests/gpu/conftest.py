"""These tests run on a GPU where there is one, and otherwise under Triton's interpreter. They need no install."""

import os
import re
import zlib

import numpy as np
import pytest
import torch

from tests.support.simulated_gpu import mend_interpreter, simulate_gpu, skip_checks

TYPES = ("float32", "float16", "bfloat16")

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


@pytest.fixture
def unchecked(monkeypatch):
    skip_checks(monkeypatch)


@pytest.fixture(params=TYPES)
def dtype(request):
    return getattr(torch, request.param)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under the interpreter, a case runs in one type that its name picks, and in the other two only with `-m slow`."""
    for item in [] if torch.cuda.is_available() else items:
        own = getattr(item, "callspec", None) and item.callspec.params.get("dtype")
        if isinstance(own, str) and own in TYPES and item.nodeid.startswith("tests/gpu/"):
            name = re.sub(rf"\b{own}\b", "", item.name)
            if own != TYPES[zlib.crc32(name.encode()) % len(TYPES)]:
                item.add_marker(pytest.mark.slow)


@pytest.fixture
def kit(place, dtype):
    from tests.support.kernel_kit import Kit  # it needs Triton

    return Kit(place, dtype)
