"""The kernels compile for Ampere and Hopper, with no GPU at hand."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tokenloom_worker.ops.cuda import kernels as package

ROOT = Path(__file__).parents[2]
# sm_80 has 163 KiB, but the same tiles must serve sm_86 and sm_89.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for this GPU")


@pytest.fixture(scope="module")
def compilers():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_ahead"]
    processes = {
        chip: subprocess.Popen([*command, str(chip)], cwd=ROOT, env=environment, stdout=subprocess.PIPE)
        for chip in SHARED_MEMORY
    }
    yield processes
    for process in processes.values():
        process.kill()


@pytest.fixture(scope="module", params=SHARED_MEMORY, ids="sm_{}".format)
def compiled(request, compilers):
    lines = compilers[request.param].communicate()[0].splitlines()
    assert compilers[request.param].returncode == 0
    return request.param, [json.loads(line) for line in lines]


def test_every_kernel_compiles_within_the_shared_memory(compiled):
    chip, kernels = compiled
    sources = "".join(path.read_text() for path in Path(package.__file__).parent.glob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"(?m)^ +(_[a-z_]+)\[", sources))
    assert {"torch.bfloat16", "torch.float16", "torch.float32"} <= {kernel["phase"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[chip]] == []


def test_sixteen_bit_products_use_tensor_cores_and_float32_is_never_cut_to_tf32(compiled):
    products = [kernel for kernel in compiled[1] if kernel["name"] in ("_attend", "_matmul")]
    assert all(kernel["mma"] == (kernel["phase"] != "torch.float32") and not kernel["tf32"] for kernel in products)


def test_in_real_shapes_keys_are_prefetched_and_no_register_spills(compiled):
    real = [kernel for kernel in compiled[1] if kernel["phase"].startswith("starting") and kernel["plain"]]
    assert all(kernel["cp.async"] for kernel in real if kernel["name"] == "_attend")
    assert [kernel for kernel in real if kernel["stack"]] == []


def test_all_that_serves_is_compiled_by_the_start_up_check(compiled):
    assert [kernel for kernel in compiled[1] if kernel["phase"] in ("unchecked", "serving")] == []
