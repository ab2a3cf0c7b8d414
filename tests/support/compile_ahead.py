"""Compiles the Triton kernels for a GPU that is not there: python -m tests.support.compile_ahead 90 [PART]

Triton's own launch path picks each specialization, from the arguments that the ops really pass, on meta tensors.
It prints a line of JSON for each kernel that it compiles. Triton must not be in interpreter mode.
PART is one of `PARTS`. `listed` takes folders of models, and only lists what engines on those would compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.block_codings import BLOCK_CODINGS
from tests.support.kernel_kit import CODINGS, E4M3
from tests.support.simulated_gpu import simulate_gpu, skip_checks
from tokenloom.config.engine import EngineOptions
from tokenloom.protocol.tokens import Sampling, TokenRequest
from tokenloom_worker.memory.profiler import run_largest_step
from tokenloom_worker.ops.checks import witness as witness_module
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.lone_site import Effect
from tokenloom_worker.ops.checks.pooling import packed_texts
from tokenloom_worker.ops.checks.probe import LatentSizes, Probe, Sizes
from tokenloom_worker.ops.checks.trials import TRIALS
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.matmuls import TILE_COUNTS, Method
from tokenloom_worker.ops.cuda.ops import CudaOps
from tokenloom_worker.ops.cuda.queue import CudaQueue
from tokenloom_worker.ops.interface import AttentionRule, CacheKind, Experts, ExpertWeight, RoutingRule
from tokenloom_worker.ops.pooling import PackedRule
from tokenloom_worker.ops.recurrent import ConvolutionShape, ScanShape
from tokenloom_worker.startup.engine import start_engine

META = torch.device("meta")
HEAD_SHAPES = [(9, 3, 64), (32, 32, 80), (48, 1, 128), (32, 32, 96), (16, 8, 256), (32, 4, 512)]
MODELS = {
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    | {"vocab_size": 128256, "num_hidden_layers": 2, "max_position_embeddings": 1 << 17, "dtype": "bfloat16"},
    "gpt2": {"n_embd": 768, "n_head": 12, "n_layer": 2, "vocab_size": 50257, "dtype": "float16"},
}


class Compiler:
    def __init__(self, patch, architecture):
        self.phase, self.model, self._seen = "", "", set()
        driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
        target = GPUTarget("cuda", architecture, 32)
        triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_target=lambda: target))
        run = triton.JITFunction.run

        def compile_only(function, *args, warmup, **options):
            self._report(run(function, *args, warmup=True, **options))

        patch.setattr(triton.JITFunction, "run", compile_only)

    def only_list(self):
        """From here on it compiles nothing, and lists what each phase launches."""

        def instead(key, fn, **_):
            if (self.model, self.phase, fn.name, key) not in self._seen:
                self._seen.add((self.model, self.phase, fn.name, key))
                print(json.dumps({"phase": self.phase, "name": fn.name, "key": key, "model": self.model}))
            return True

        triton.knobs.runtime.jit_cache_hook = instead

    def _report(self, kernel):
        if kernel is None or kernel.hash in self._seen:
            return
        self._seen.add(kernel.hash)
        ptx, tools = kernel.asm["ptx"], triton.knobs.nvidia
        found = {word: word in ptx for word in ("mma", "tf32", "cp.async", "cp.async.bulk", "e4m3.e4m3", "s8.s8")}
        with tempfile.TemporaryDirectory() as folder:
            (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", cubin], text=True)
            found |= {name.lower(): int(size) for name, size in re.findall(r"(REG|STACK):(\d+)", usage)}
            if found["mma"]:
                found |= read_machine_code(subprocess.check_output([tools.nvdisasm.path, "-c", cubin], text=True))
        plain = "%slopes" not in kernel.asm["ttir"]
        known = {"phase": self.phase, "plain": plain, "name": kernel.name, "shared": kernel.metadata.shared}
        print(json.dumps(known | found))


def read_machine_code(sass):
    """What the PTX does not tell. Hopper's matmul is HGMMA, QGMMA or IGMMA.

    Where ptxas warns that it had to serialize those, it waits for each one before the next.
    """
    matmuls = re.findall(r"\b[HQI]GMMA\S* R\d+, (\S+)", sass)
    return {
        "wgmma": bool(matmuls),
        "from registers": any(first.startswith("R") for first in matmuls),
        "serialized": 0 < len(matmuls) <= sass.count("WARPGROUP.DEPBAR.LE gsb0, 0x0"),
        "wide loads": bool(re.search(r"\b(LDG\S*\.128|UTMALDG)", sass)),
    }


def serve(compiler, family, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[family] | {"model_type": family}))
        serve_folder(compiler, folder, family, **options)


def serve_folder(compiler, folder, name, requests=20, **options):
    compiler.phase, compiler.model = f"starting {name}", name
    options = {"device": "cuda", "load_format": "dummy", "max_batch_size": 8, "cuda_graphs": False} | options
    engine = start_engine(EngineOptions(folder, **options))
    longest = min(700, engine.card.max_model_len - 8, engine.runner.stage.limits.max_batch_tokens - 8)
    rule = engine.runner.stage.decoder.spec.open_prompt
    ending = [rule.masks[0], rule.start] if rule else []  # that the first ChatGLM's prompts must have
    compiler.phase = "serving"
    styles = [{}, {"top_p": 0.5, "logprobs": 1}, {"presence_penalty": 1}, {"prompt_logprobs": 16}, {"logprobs": 0}]
    for key in range(requests):
        sampling = Sampling(max_tokens=1 + key % 7, **styles[key % 5])
        engine.add(key, TokenRequest([key] * (1 + key * 37 % longest) + ending, sampling))
        engine.step()
    while engine.step() is not None:
        pass


def main():
    patch = pytest.MonkeyPatch()
    compiler, chip = Compiler(patch, int(sys.argv[1])), Chip(int(sys.argv[1]), 132)
    simulate_gpu(patch, META, chip.capability)

    def run_trials(tuned, reference, inputs, tolerance, only):
        for trial in TRIALS.values() if only is None else ():
            trial(tuned, inputs)
        return []

    def witnessed(witness, reference, tolerance):
        """What compiles in the largest step is checked if the witness, or the check of matmuls, launches it too."""
        compiler.phase = "witnessed"
        witnessed_ops(witness, witness._ops, tolerance)
        for product in witness._ops.matmuls.seen.values():
            for rows in () if product.op == "linear" else (*TILE_COUNTS, product.most_rows):
                x = torch.empty((rows, product.inputs), dtype=witness._dtype, device=META)
                product.multiply(x, Method.TORCH if product.has_torch else Method.TILES, rows)
        compiler.phase = "serving"
        return set()

    def largest_step(stage):
        compiler.phase = "unchecked"
        run_largest_step(stage)

    # Meta tensors have no values to check or to read.
    watched, witnessed_ops = witness_module._WATCHED, witness_module.Witness.failing_ops
    skip_checks(patch)
    patch.setattr(witness_module, "_WATCHED", watched)
    patch.setattr(witness_module, "compare", lambda *_: None)
    patch.setattr(witness_module.Witness, "failing_ops", witnessed)
    patch.setattr("tokenloom_worker.memory.profiler.run_largest_step", largest_step)
    patch.setattr("tokenloom_worker.ops.cuda.device.failing_ops", run_trials)
    patch.setattr(CudaQueue, "download", lambda _, tensor: lambda: np.zeros(len(tensor), np.int32))
    patch.setattr("tests.support.simulated_gpu.Graph.replay", lambda _: None)
    PARTS[sys.argv[2] if sys.argv[2:] else "plain"](compiler, chip, *sys.argv[3:])


def list_served(compiler, _, *folders):
    """Which adapter a row has is data, so the base's rows launch the same binaries."""
    compiler.only_list()
    for folder in folders:
        name, adapters = Path(folder).name, {"adapter_dir": str(Path(folder).parent)} if "adapted" in folder else {}
        serve_folder(
            compiler, folder, name, requests=5, dtype="bfloat16", max_batch_size=3, max_model_len=40, **adapters
        )


def compile_adapters(compiler, chip):
    compiler.phase = "adapters"
    given = Inputs(Probe(torch.bfloat16, 1, 1, 16, 0, 1, max_lora_rank=128), META, torch.bfloat16)
    TRIALS["adapt"](CudaOps(META, CudaQueue(META), given.probe, chip), given)


def compile_experts(compiler, chip):
    """All that start-up compiles for some codings, and then a layer of Qwen3-30B-A3B in batches of every size."""
    codings = tuple(CODINGS[name] for name in ("gptq", "static w8a8", "fp8"))
    probe = Probe(torch.bfloat16, 1, 1, 16, 0, 1, Sizes(depth=816), codings=codings, experts=128, top_k=8)
    ops, given = CudaOps(META, CudaQueue(META), probe, chip), Inputs(probe, META, probe.dtype)
    compiler.phase = "starting experts"
    for name in ("route", "mix_experts"):
        TRIALS[name](ops, given)
    compiler.phase = "serving"
    for coding in (None, *codings):
        groups = []
        for width, depth, gated in ((1536, 2048, True), (2048, 768, False)):
            weight = given.codes(coding, width, depth) if coding else given.weight(width, depth)
            matrix = (ops.pack_codes if coding else ops.pack)(weight, gated=gated)
            groups.append(ops.group_experts([ExpertWeight(matrix)] * 128))
        for rows in (1, 2, 16, 17, 200, 512, 2048):
            routes = ops.route(given.rows(rows, 128), RoutingRule(8, True))
            ops.mix_experts(given.rows(rows, 2048), routes, Experts(*groups, "silu", True))


def compile_latent(compiler, chip):
    """In the shape of a rank of DeepSeek V3."""
    compiler.phase = "latent"
    shape = {"latent": LatentSizes(512, 128, 128, 64), "experts": 256, "top_k": 8, "expert_groups": (8, 4)}
    for kind in (None, CacheKind(E4M3)):
        probe = Probe(torch.bfloat16, 16, 1, 576, 64, 4096, narrow_cache=kind, **shape)
        ops, given = CudaOps(META, CudaQueue(META), probe, chip), Inputs(probe, META, probe.dtype)
        for name in ("route", "latent_rotary"):
            TRIALS[name](ops, given)
        ops.attention(
            given.rows(9, 16 * 576), given.cache(ops), given.sequences(ops, (8, 8), (1, 300)), AttentionRule(0.1)
        )


def compile_recurrent(compiler, chip, shapes=2):
    """In the shapes of Qwen3.5, of Granite 4 and of LFM2."""
    compiler.phase = "starting recurrent layers"
    delta_net, mamba = ScanShape(32, 16, 128, 128, delta=True), ScanShape(48, 1, 128, 64, delta=False)
    layers = [(ConvolutionShape(8192, 4), delta_net), (ConvolutionShape(2048, 3, gated=True), mamba)]
    for convolution, scan in layers[:shapes]:
        probe = Probe(torch.bfloat16, 1, 1, 16, 0, 1, convolution=convolution, scan=scan, gates=True)
        for name in ("convolve", "scan", "gate"):
            TRIALS[name](CudaOps(META, CudaQueue(META), probe, chip), Inputs(probe, META, probe.dtype))


def compile_quantized(compiler, chip):
    """It takes minutes: a quantized engine, every coding in every type, and the other kinds of cache."""
    serve(compiler, "llama", quantize="int4", kv_cache_dtype="int8", max_batch_size=80, requests=80)
    for name, coding in CODINGS.items():
        compiler.phase = name
        for dtype, rows in [(torch.bfloat16, 1), (torch.bfloat16, 101), (torch.float16, 23), (torch.float32, 101)]:
            given = Inputs(Probe(dtype, 1, 1, 16, 0, 1, codings=(coding,)), META, dtype)
            ops = CudaOps(META, CudaQueue(META), given.probe, chip)
            ops.coded_linear(given.rows(rows, 816), ops.pack_codes(given.codes(coding, 16, 816)))
        TRIALS["coded_embed"](ops, given)
    for kind, size in [(CacheKind(E4M3), 128), (CacheKind(torch.int8, static=True), 256), (CacheKind(E4M3, True), 80)]:
        compiler.phase = str(kind)
        probe = Probe(torch.float16, 8, 2, size, size, 4096, block_size=size // 64 * 32, narrow_cache=kind)
        for name in ("rotary", "attention"):
            TRIALS[name](CudaOps(META, CudaQueue(META), probe, chip), Inputs(probe, META, probe.dtype))


def compile_blocks(compiler, chip, *names):
    """For each block format, a prompt's tile, a decode tile for experts, and a lookup."""
    for name in names or BLOCK_CODINGS:
        compiler.phase, coding = name, BLOCK_CODINGS[name]
        given = Inputs(Probe(torch.bfloat16, 1, 1, 16, 0, 1, codings=(coding,)), META, torch.bfloat16)
        ops = CudaOps(META, CudaQueue(META), given.probe, chip)
        matrix = ops.pack_codes(given.codes(coding, 768, 768))
        ops.coded_linear(given.rows(300, 768), matrix)
        group = ops.group_experts([ExpertWeight(matrix)] * 16)
        routes = ops.route(given.rows(1, 16), RoutingRule(2, True))
        ops.mix_experts(given.rows(1, 768), routes, Experts(group, group, "relu", False))
        ops.coded_embed(given.indices(0), matrix)


def compile_plain(compiler, chip):
    """What serves Llama-3.1-8B, and one binary of each other kernel."""
    serve(compiler, "llama", requests=5)
    given = Inputs(Probe(torch.bfloat16, 32, 8, 128, 128, 4096, block_size=64), META, torch.bfloat16)
    ops = CudaOps(META, CudaQueue(META), given.probe, chip, invariant=True)
    compiler.phase = "blocks of 64"
    ops.attention(given.rows(9, 4096), given.cache(ops), given.sequences(ops, (8, 8), (1, 300)), AttentionRule(0.1))
    compiler.phase = "instead of cuBLAS"
    ops.retreat("linear")
    for rows in (1, 300):
        ops.linear(given.rows(rows, 816), ops.pack(given.weight(16, 816)))
    compile_recurrent(compiler, chip, shapes=1)

    compiler.phase = "quantized"
    ops.retreat("coded_linear")  # from torch's matmuls
    ops.coded_embed(given.indices(0), ops.pack_codes(given.codes(CODINGS["nf4"], 16, 816)))
    for name, rows in [("int4", 1), ("int4", 13_000), ("fp8", 1)]:
        ops.coded_linear(given.rows(rows, 816), ops.pack_codes(given.codes(CODINGS[name], 16, 816)))
    ops = CudaOps(META, CudaQueue(META), given.probe, chip)
    ops.coded_linear(given.rows(101, 816), ops.pack_codes(given.codes(CODINGS["bnb-int8"], 16, 816)))
    compiler.phase = "careful"
    while ops.retreat("coded_linear"):
        pass
    ops.coded_linear(given.rows(101, 816), ops.pack_codes(given.codes(CODINGS["int4"], 16, 816)))

    compiler.phase = "others"
    ops.adapt(given.rows(1, 16), given.rows(1, 16), given.indices(0), given.site((16,), Effect()))
    group = ops.group_experts([ExpertWeight(ops.pack(given.weight(16, 16)), given.remap(16))])
    routes = ops.route(given.rows(1, 16), RoutingRule(2, True))
    ops.mix_experts(given.rows(1, 16), routes, Experts(group, group, "relu", False))
    probe = Probe(torch.bfloat16, 16, 1, 576, 64, 4096, latent=LatentSizes(512, 128, 128, 64))
    TRIALS["latent_rotary"](ops, Inputs(probe, META, probe.dtype))
    qkv, rule = given.rows(9, 3 * 64), PackedRule(1, 64, 0.1)
    ops.packed_attention(qkv, None, None, packed_texts(given, [9]), rule)


def compile_shapes(compiler, chip):
    """It takes minutes: GPT-2, latent and recurrent layers, and attention in every head shape and type."""
    serve(compiler, "gpt2")
    compile_latent(compiler, chip)
    compile_recurrent(compiler, chip)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        compiler.phase = str(dtype)
        # The two 16-bit types have the same tiles, and float32 has few.
        for index, shape in enumerate(HEAD_SHAPES[:: {torch.bfloat16: 1, torch.float16: 9, torch.float32: 2}[dtype]]):
            probe = Probe(dtype, *shape, rotary_size=shape[2], context=4096, slopes=True, capped=True, pools=not index)
            ops = CudaOps(META, CudaQueue(META), probe, chip)
            ops.retreat("linear")
            for trial in [TRIALS["attention"]] if index else TRIALS.values():
                trial(ops, Inputs(probe, META, dtype))


PARTS = {
    "plain": compile_plain,
    "shapes": compile_shapes,
    "quantized": compile_quantized,
    "blocks": compile_blocks,
    "adapters": compile_adapters,
    "experts": compile_experts,
    "listed": list_served,
}

if __name__ == "__main__":
    main()
