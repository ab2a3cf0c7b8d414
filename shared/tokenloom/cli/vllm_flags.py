"""What vLLM's flags and values mean here. `launch_line.py` applies this table, and the docs show it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenloom.errors import StartupError

Flags = list[tuple[str, list[str]]]  # each with its values


@dataclass(frozen=True)
class Rule:
    ours: str = ""  # the flag that takes its place. With none, it is not needed.
    takes: Literal[0, 1, "several"] = 1
    values: Mapping[str, str | None] = field(default_factory=dict)  # ours for each of vLLM's; None is not needed
    convert: Callable[[Sequence[str]], Flags] | None = None  # where a table will not do; it may raise ValueError
    remark: str = ""  # why it is not needed, or what differs
    refused: bool = False  # ignoring it would change the answers or the security, and the remark says what to do


def rule_for(flag: str) -> Rule | None:
    """Each of vLLM's switches also has a form with `--no-`."""
    switch = RULES.get(flag.replace("--no-", "--", 1))
    if flag in RULES or not switch or switch.takes:
        return RULES.get(flag)
    return Rule(takes=0, remark=THE_DEFAULT if switch.ours or switch.refused else switch.remark)


def _count(text: str) -> str:
    """A small letter is a power of 1,000, and a capital one of 1,024."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)):
        return text
    unit = (1024 if match[2].isupper() else 1000) ** ("kmg".index(match[2].lower()) + 1)
    return str(round(float(match[1]) * unit))


def _counted(ours: str) -> Rule:
    return Rule(ours, convert=lambda values: [(ours, [_count(values[0])])])


def _length(values: Sequence[str]) -> Flags:
    return [] if values[0] in ("-1", "auto") else [("--max-model-len", [_count(values[0])])]


def _stream_interval(values: Sequence[str]) -> Flags:
    if values[0].isdecimal() and int(values[0]):
        raise ValueError(f"vLLM counts tokens, and tokenloom seconds; leave it out, or write {values[0]}.0 for seconds")
    return [("--stream-interval", list(values))]


def _one_key(values: Sequence[str]) -> Flags:
    if len(values) > 1:  # a ValueError would be shown with the keys
        raise StartupError("--api-key takes one key; put several in --api-keys-file, one a line")
    return [("--api-key", list(values))]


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
    limit = limits.get("image", limits.get("image.count"))
    count = limit.get("count") if isinstance(limit, dict) else limit
    return [] if count is None else [("--limit-images-per-request", [str(count)])]


def _speculation(values: Sequence[str]) -> Flags:
    config = _object(values[0])
    method = str(config.get("method", "draft_model"))
    if method == "ngram" or method.endswith("mtp"):  # such as qwen3_next_mtp
        return [("--speculate", ["ngram" if method == "ngram" else "mtp"])]
    if method not in ("draft_model", "eagle3"):
        raise ValueError(f"the method {method} is not available; ngram, mtp, eagle3 and draft_model are")
    return [("--speculate", [config["model"]])]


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
THE_DEFAULT = "that is the default"
_FOUND = "the format is found from the chat template"
_FROM_FILES = "the format is read from the files"
_KERNELS = "the worker chooses its kernels and CUDA graphs"
_LOGGED = "requests are logged only with --log-format json"
_GRAMMARS = "llguidance enforces every grammar"
_EXPERTS = Rule(takes=0, remark="tensor parallelism gives each rank whole experts")
_REPLICAS = Rule(refused=True, values={"1": None}, remark="start that many workers behind one router")
_EDIT_CONFIG = Rule(refused=True, remark="edit config.json in a copy of the model's folder")
_SPECULATION = Rule("--speculate", convert=_speculation, remark="ngram, mtp, eagle3 or a draft model")

RULES: Mapping[str, Rule] = {
    "--model": Rule("MODEL"),
    "--served-model-name": Rule("--served-model-name", "several", convert=_names, remark="further names are aliases"),
    "--gpu-memory-utilization": Rule("--memory-fraction"),
    "--device-memory-utilization": Rule("--memory-fraction"),
    "--kv-cache-memory-bytes": _counted("--kv-cache-memory"),
    "--max-num-seqs": Rule("--max-batch-size"),
    "--max-num-batched-tokens": _counted("--max-batch-tokens"),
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
        values=dict.fromkeys(
            ("safetensors", "pt", "gguf", "bitsandbytes", "hf", "mistral", "fastsafetensors", "runai_streamer")
        ),
        remark=_FROM_FILES,
    ),
    "--task": Rule("--task", values={"embedding": "embed", "score": "rerank"}),
    "--convert": Rule("--task", values={"none": "auto"}),
    "--lora-modules": Rule("--adapter", "several", convert=_adapters),
    "--max-loras": Rule("--max-loaded-adapters"),
    "--limit-mm-per-prompt": Rule("--limit-images-per-request", convert=_image_limit),
    "--language-model-only": Rule(
        "--limit-images-per-request", 0, convert=lambda _: [("--limit-images-per-request", ["0"])], remark="set to 0"
    ),
    "--speculative-config": _SPECULATION,
    "-sc": _SPECULATION,
    "--stream-interval": Rule(
        "--stream-interval", convert=_stream_interval, remark="in seconds, so a count of tokens is refused"
    ),
    "--shutdown-timeout": Rule("--drain-timeout"),
    "--log-level": Rule("--log-level", convert=lambda values: [("--log-level", [values[0].lower()])]),
    "--api-key": Rule("--api-key", "several", convert=_one_key, remark="several keys go in --api-keys-file"),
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
    "--enable-reasoning": Rule(takes=0, remark=_FOUND),
    "--chat-template-content-format": Rule(remark=_FOUND),
    "--guided-decoding-backend": Rule(remark=_GRAMMARS),
    "--structured-outputs-config": Rule(remark=_GRAMMARS),
    "--scheduling-policy": Rule(remark="a request's priority always counts"),
    "--enable-expert-parallel": _EXPERTS,
    "-ep": _EXPERTS,
    **dict.fromkeys(("--attention-backend", "--moe-backend", "--compilation-config", "-cc"), Rule(remark=_KERNELS)),
    **dict.fromkeys(("-O0", "-O1", "-O2", "-O3"), Rule(takes=0, remark=_KERNELS)),
    **dict.fromkeys(("--max-seq-len-to-capture", "--max-cudagraph-capture-size"), Rule(remark=_KERNELS)),
    "--cudagraph-capture-sizes": Rule(takes="several", remark=_KERNELS),
    "--num-scheduler-steps": Rule(remark="steps on a GPU always overlap"),
    "--disable-frontend-multiprocessing": Rule(takes=0, remark="the router is always a process of its own"),
    "--mm-encoder-tp-mode": Rule(remark="the vision tower runs on rank 0"),
    "--mm-processor-cache-gb": Rule(remark="--encoder-cache-memory sizes the cache of images"),
    "--runner": Rule(remark="the task is read from the model's files, and --task overrides that"),
    **dict.fromkeys(("--tokenizer-mode", "--config-format"), Rule(remark=_FROM_FILES)),
    "--safetensors-load-strategy": Rule(remark="the worker chooses how to read weights"),
    "--distributed-executor-backend": Rule(remark="ranks are child processes, or run under torchrun"),
    "--disable-custom-all-reduce": Rule(takes=0, remark="ranks always use torch.distributed"),
    "--seed": Rule(remark="each request has a seed of its own"),
    "--enable-prompt-tokens-details": Rule(takes=0, remark="usage always has the cached tokens"),
    "--enable-request-id-headers": Rule(takes=0, remark="every response has an x-request-id"),
    "--enable-tokenizer-info-endpoint": Rule(takes=0, remark="/tokenizer_info is always served"),
    "--enable-ssl-refresh": Rule(takes=0, remark="changed certificates are always read again"),
    "--api-server-count": Rule(remark="for more than one router, start routers and workers yourself"),
    "--enable-log-requests": Rule(takes=0, remark=_LOGGED),
    "--disable-log-requests": Rule(takes=0, remark=_LOGGED),
    "--disable-uvicorn-access-log": Rule(takes=0, remark=_LOGGED),
    "--disable-access-log-for-endpoints": Rule(remark=_LOGGED),
    "--max-log-len": Rule(remark="prompts are logged only with --log-prompts"),
    "--disable-log-stats": Rule(takes=0, remark="figures go to /metrics, and never to the log"),
    "--uvicorn-log-level": Rule(remark="--log-level covers the HTTP port"),
    "--data-parallel-size": _REPLICAS,
    "-dp": _REPLICAS,
    "--grpc-port": Rule(refused=True, remark="--port is gRPC's, and --http-port is HTTP's"),
    "--ssl-ca-certs": Rule(refused=True, remark="--tls-client-ca requires client certificates from those authorities"),
    "--generation-config": Rule(
        refused=True, values={"auto": None}, remark="the model's generation_config.json always gives the defaults"
    ),
    "--override-generation-config": Rule(
        refused=True, remark="edit generation_config.json in a copy of the model's folder"
    ),
    "--default-chat-template-kwargs": Rule(refused=True, remark="send chat_template_kwargs with each request"),
    "--hf-overrides": _EDIT_CONFIG,
    "--rope-scaling": _EDIT_CONFIG,
    "--cpu-offload-gb": Rule(refused=True, values={"0": None}, remark="the weights must fit; try --quantize"),
    "--num-gpu-blocks-override": Rule(refused=True, remark="--kv-cache-memory sizes the cache"),
    "--max-logprobs": Rule(refused=True, values={"20": None}, remark="a request may always ask for up to 20"),
    "--allowed-local-media-path": Rule(refused=True, remark="send images as data: URLs"),
    "--root-path": Rule(refused=True, remark="have the proxy strip the prefix"),
    "--kv-offloading-size": Rule(refused=True, remark="--swap-space takes the size for each rank"),
    "--kv-transfer-config": Rule(refused=True, remark="a worker's --role splits prefill from decode"),
}
