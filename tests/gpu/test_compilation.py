"""The kernels compile for every architecture from Ampere on, with no GPU at hand."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.architectures import FAMILIES
from tokenloom_worker.ops.cuda import kernels as package

ROOT = Path(__file__).parents[2]
# sm_80 has 163 KiB, but the same tiles must serve sm_86 and sm_89.
SHARED_MEMORY = {80: 99 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
CHIPS = [90, *(pytest.param(chip, marks=pytest.mark.slow) for chip in (80, 86, 100, 120))]
# Between them they have every layer kind and every option of attention.
LISTED = ["bloom", "gpt_oss", "gemma4 with shared KV", "deepseek_v3", "qwen3_5", "mistral, adapted"]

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
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[chip]] == []


def test_in_real_shapes_products_have_tensor_cores_and_wide_prefetched_loads_and_no_register_spills(compiled):
    real = [kernel for kernel in compiled[1] if kernel["phase"] != "others" and kernel["plain"]]
    products = [kernel for kernel in real if kernel["name"] in ("_attend", "_matmul", "_coded_matmul")]
    assert [kernel for kernel in products if not (kernel["mma"] and kernel["cp.async"] and kernel["wide loads"])] == []
    assert all(kernel["cp.async"] for kernel in real if kernel["name"] in ("_scan", "_convolve"))
    assert compiled[0] != 90 or [kernel for kernel in real if kernel["stack"]] == []


def test_on_hopper_products_take_its_matmul_unserialized_and_only_the_careful_kernel_does_without(compiled):
    chip, kernels = compiled
    products = [each for each in kernels if each["name"] in ("_matmul", "_coded_matmul")]
    assert [each["wgmma"] for each in products] == [chip == 90 and each["phase"] != "careful" for each in products]
    prompts = [each for each in kernels if each["name"] == "_attend" and each["wgmma"]]
    assert [each["phase"] for each in prompts] == ["starting llama", "blocks of 64"] * (chip == 90)
    assert [each for each in kernels if each.get("serialized")] == []
    copied = [each["phase"] for each in kernels if each["cp.async.bulk"]]
    assert copied == ["blocks of 64"] * (chip in (90, 100))


def test_the_kernels_that_feed_hoppers_matmul_from_registers_are_those_checked_for_races(compiled):
    chip, kernels = compiled
    fed = {each["name"] for each in kernels if each.get("from registers")}
    assert fed == ({"_attend", "_attend_packed", "_coded_matmul"} if chip == 90 else set())


def test_rounded_products_use_the_8_bit_tensor_cores_that_the_chip_has(compiled):
    chip, kernels = compiled
    _, _, fp8, int8, _ = [each for each in kernels if each["name"] == "_coded_matmul"]
    assert chip == 100 or (fp8["e4m3.e4m3"], int8["s8.s8"]) == (chip >= 89, True)  # sm_100 names types elsewhere


@pytest.mark.parametrize("names", [LISTED, pytest.param(FAMILIES, marks=pytest.mark.slow)], ids=["some", "all"])
def test_every_binary_that_serves_is_one_that_start_up_has_checked(tmp_path, names):
    for name in names:
        FAMILIES[name.partition(", adapted")[0]](tmp_path / name)
    kernels = kernels_of(start_compiler(90, "listed", *(tmp_path / name for name in names)))
    assert {"_attend", "_scan", "_grouped_matmul"} <= {kernel["name"] for kernel in kernels}
    served, checked = set(), set()
    for each in kernels:
        (served if each["phase"] in ("unchecked", "serving") else checked).add(
            (each["model"], each["name"], each["key"])
        )
    assert len(served) > 8 * len(names)
    assert not served - checked, "\n".join(f"{model} {name} {key[:600]}" for model, name, key in served - checked)


def test_so_is_every_one_in_llamas_real_shape(compiled):
    assert [kernel for kernel in compiled[1] if kernel["phase"] in ("unchecked", "serving")] == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("chip", [80, 90], ids="sm_{}".format)
def test_every_head_shape_and_type_fits_and_float32_is_never_cut_to_tf32(chip):
    kernels = kernels_of(start_compiler(chip, "shapes"))
    assert [
        kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[chip] or kernel["phase"] == "serving"
    ] == []
    products = [kernel for kernel in kernels if kernel["name"] in ("_attend", "_matmul")]
    assert {"torch.bfloat16", "torch.float16", "torch.float32"} <= {kernel["phase"] for kernel in products}
    assert all(kernel["mma"] == (kernel["phase"] != "torch.float32") and not kernel["tf32"] for kernel in products)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("chip", [80, 89, 90], ids="sm_{}".format)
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


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("chip", [80, 90], ids="sm_{}".format)
def test_block_formats_compile_for_tensor_cores_and_within_the_shared_memory(chip):
    kernels = kernels_of(start_compiler(chip, "blocks"))
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[chip]] == []
    products = [kernel for kernel in kernels if kernel["name"] in ("_coded_matmul", "_grouped_matmul")]
    assert {"Q4_K", "Q6_K", "mxfp4", "nvfp4", "fp8 in blocks"} <= {kernel["phase"] for kernel in products}
    assert all(kernel["mma"] for kernel in products)
    assert {kernel["phase"] for kernel in products if kernel["e4m3.e4m3"]} == (
        {"fp8 in blocks"} if chip == 90 else set()
    )
