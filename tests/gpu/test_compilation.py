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
SHARED_MEMORY = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10}
CHIPS = [90, pytest.param(80, marks=pytest.mark.slow)]

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for this GPU")


def start_compiler(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_ahead", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE)


def kernels_of(compiler):
    lines = compiler.communicate()[0].splitlines()
    assert compiler.returncode == 0
    return [json.loads(line) for line in lines]


@pytest.fixture(scope="module", params=CHIPS, ids="sm_{}".format)
def compiled(request):
    return request.param, kernels_of(start_compiler(request.param))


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


def test_rounded_products_use_the_8_bit_tensor_cores_that_the_chip_has(compiled):
    chip, kernels = compiled
    products = [(each["mma"], each["e4m3.e4m3"], each["s8.s8"]) for each in kernels if each["name"] == "_coded_matmul"]
    assert products == [(True, False, False), (True, chip == 90, False), (True, False, True)]  # nf4, fp8, bnb-int8


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("chip", SHARED_MEMORY, ids="sm_{}".format)
def test_every_coding_and_cache_compiles_within_the_shared_memory_and_before_serving(chip):
    kernels = kernels_of(start_compiler(chip, "quantized"))
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[chip] or kernel["tf32"]] == []
    assert [kernel for kernel in kernels if kernel["phase"] in ("unchecked", "serving")] == []
    assert any(kernel["e4m3.e4m3"] for kernel in kernels) == (chip >= 89)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("chip", [80, 90], ids="sm_{}".format)
def test_experts_compile_before_serving_for_tensor_cores_and_within_the_shared_memory(chip):
    kernels = kernels_of(start_compiler(chip, "experts"))
    assert [
        kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[chip] or kernel["phase"] == "serving"
    ] == []
    products = [kernel for kernel in kernels if kernel["name"] == "_grouped_matmul"]
    assert products
    assert all(kernel["mma"] and kernel["cp.async"] for kernel in products)
    assert chip < 90 or not any(kernel["stack"] for kernel in products)
