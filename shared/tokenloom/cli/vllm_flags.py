"""What vLLM's flags and values mean here. `launch_line.py` applies this table, and the docs show it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Flags = list[tuple[str, list[str]]]  # each with its values


@dataclass(frozen=True)
class Rule:
    ours: str = ""  # the flag that takes its place. With none, it is not needed.
    takes: Literal[0, 1, "several"] = 1
    values: Mapping[str, str | None] = field(default_factory=dict)  # ours for each of vLLM's; None is not needed
    convert: Callable[[Sequence[str]], Flags] | None = None  # where a table will not do; it may raise ValueError
    remark: str = ""  # why it is not needed, or what differs
    refused: bool = False  # ignoring it would change the answers or the security, and the remark says what to do


def _length(values: Sequence[str]) -> Flags:
    if values[0] in ("-1", "auto"):
        return []
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", values[0]):
        unit = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[match[2]]
        values = [str(round(float(match[1]) * unit))]
    return [("--max-model-len", list(values))]


def _swap_space(values: Sequence[str]) -> Flags:
    is_small = re.fullmatch(r"\d{1,3}(\.\d+)?", values[0])  # so few bytes would hold no block
    return [("--swap-space", [f"{values[0]}GiB" if is_small else values[0]])]


def _names(values: Sequence[str]) -> Flags:
    first, *others = values
    return [("--served-model-name", [first]), *(("--model-alias", [f"{other}={first}"]) for other in others)]


def _adapters(values: Sequence[str]) -> Flags:
    named = ("{name}={path}".format_map(_object(each)) if each.startswith("{") else each for each in values)
    return [("--adapter", [each]) for each in named]


def _origins(values: Sequence[str]) -> Flags:
    origins = json.loads(values[0]) if values[0].startswith("[") else values
    return [("--allowed-origins", [str(each)]) for each in origins]


def _image_limit(values: Sequence[str]) -> Flags:
    pairs = (pair.split("=") for pair in values[0].split(","))
    limits = _object(values[0]) if values[0].startswith("{") else dict(pairs)
    return [("--limit-images-per-request", [str(limits["image"])])] if "image" in limits else []


def _speculation(values: Sequence[str]) -> Flags:
    config = _object(values[0])
    if (method := config.get("method", "draft_model")) not in ("ngram", "draft_model"):
        raise ValueError(f"the method {method} is not available; --speculate takes ngram or a draft model")
    return [("--speculate", ["ngram" if method == "ngram" else config["model"]])]


def _object(text: str) -> dict[str, Any]:
    if not isinstance(found := json.loads(text), dict):
        raise ValueError("expected a JSON object")
    return found


_IN_CHECKPOINT = (
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "moe_wna16", "auto-round", "compressed-tensors"),
    *("gguf", "modelopt", "modelopt_fp4", "mxfp4", "None"),
)
_QUANTIZATION = Rule(
    "--quantize",
    values={"bitsandbytes": "nf4", "experts_int8": "int8", **dict.fromkeys(_IN_CHECKPOINT)},
    remark="a quantized checkpoint's format is read from its config",
)
_FOUND = "the format is found from the chat template"

RULES: Mapping[str, Rule] = {
    "--model": Rule("MODEL"),
    "--served-model-name": Rule("--served-model-name", "several", convert=_names, remark="further names are aliases"),
    "--gpu-memory-utilization": Rule("--memory-fraction"),
    "--kv-cache-memory-bytes": Rule("--kv-cache-memory"),
    "--max-num-seqs": Rule("--max-batch-size"),
    "--max-num-batched-tokens": Rule("--max-batch-tokens"),
    "--max-model-len": Rule("--max-model-len", convert=_length, remark="4k is 4,000, and 4K is 4,096"),
    "--swap-space": Rule("--swap-space", convert=_swap_space, remark="a number under 1,000 is in GiB"),
    "-tp": Rule("--tensor-parallel-size"),
    "-pp": Rule("--pipeline-parallel-size"),
    "--dtype": Rule("--dtype", values={"half": "float16", "float": "float32"}),
    "--kv-cache-dtype": Rule("--kv-cache-dtype", values={"fp8_e4m3": "fp8"}),
    "--quantization": _QUANTIZATION,
    "-q": _QUANTIZATION,
    "--load-format": Rule(
        "--load-format",
        values=dict.fromkeys(("safetensors", "pt", "gguf", "bitsandbytes")),
        remark="the format is read from the files",
    ),
    "--task": Rule("--task", values={"embedding": "embed", "score": "rerank"}),
    "--lora-modules": Rule("--adapter", "several", convert=_adapters),
    "--max-loras": Rule("--max-loaded-adapters"),
    "--limit-mm-per-prompt": Rule("--limit-images-per-request", convert=_image_limit),
    "--speculative-config": Rule("--speculate", convert=_speculation, remark="ngram or a draft model"),
    "--enforce-eager": Rule("--no-cuda-graphs", 0),
    "--no-enable-prefix-caching": Rule("--no-prefix-cache", 0),
    "--allowed-origins": Rule("--allowed-origins", "several", convert=_origins),
    "--ssl-certfile": Rule("--tls-cert"),
    "--ssl-keyfile": Rule("--tls-key"),
    "--hf-token": Rule("--hub-token"),
    "--otlp-traces-endpoint": Rule("--otlp-endpoint"),
    "--enable-prefix-caching": Rule(takes=0, remark="the prefix cache is on"),
    "--enable-chunked-prefill": Rule(takes=0, remark="prompts are always computed in chunks"),
    "--async-scheduling": Rule(takes=0, remark="steps on a GPU always overlap"),
    "--enable-lora": Rule(takes=0, remark="--adapter and --adapter-dir turn adapters on"),
    "--max-cpu-loras": Rule(remark="--adapter-host-memory bounds the adapters in host memory"),
    "--enable-auto-tool-choice": Rule(takes=0, remark="tools always work"),
    "--tool-call-parser": Rule(remark=_FOUND),
    "--reasoning-parser": Rule(remark=_FOUND),
    "--chat-template-content-format": Rule(remark=_FOUND),
    "--guided-decoding-backend": Rule(remark="llguidance enforces every grammar"),
    "--runner": Rule(remark="the task is read from the model's files, and --task overrides that"),
    "--tokenizer-mode": Rule(remark="the tokenizer's kind is read from its files"),
    "--distributed-executor-backend": Rule(remark="ranks are child processes, or run under torchrun"),
    "--disable-custom-all-reduce": Rule(takes=0, remark="ranks always use torch.distributed"),
    "--seed": Rule(remark="each request has a seed of its own"),
    "--enable-prompt-tokens-details": Rule(takes=0, remark="usage always has the cached tokens"),
    "--disable-log-requests": Rule(takes=0, remark="requests are logged only with --log-format json"),
    "--disable-log-stats": Rule(takes=0, remark="figures go to /metrics, and never to the log"),
    "--uvicorn-log-level": Rule(remark="--log-level covers the HTTP port"),
    "--data-parallel-size": Rule(refused=True, remark="start that many workers behind one router"),
    "--ssl-ca-certs": Rule(refused=True, remark="--tls-client-ca requires client certificates from those authorities"),
    "--generation-config": Rule(refused=True, remark="the model's generation_config.json always gives the defaults"),
    "--hf-overrides": Rule(refused=True, remark="edit config.json in a copy of the model's folder"),
    "--rope-scaling": Rule(refused=True, remark="edit config.json in a copy of the model's folder"),
    "--kv-transfer-config": Rule(refused=True, remark="a worker's --role splits prefill from decode"),
}
