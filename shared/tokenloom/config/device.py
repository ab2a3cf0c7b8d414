"""Which devices compute, in which type, and how a model is divided over them."""

import re
from dataclasses import dataclass

from tokenloom.config.flags import integer, one_of, option


def device_name(text: str) -> str:
    if not re.fullmatch(r"[a-z]+(:\d+)?", text):
        raise ValueError("expected auto, cpu, cuda, cuda:N or another torch device")
    return text


def dtype_name(text: str) -> str:
    short = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
    return one_of("auto", *short.values())(short.get(text, text))


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    device: str = option(
        "auto", "auto, cpu, cuda, cuda:N or another torch device.", device_name, "DEVICE", heading="devices"
    )
    dtype: str = option(
        "auto",
        "Type of weights and KV cache: bfloat16, float16, float32, or auto for the checkpoint's (16 bits on a GPU).",
        dtype_name,
        "TYPE",
    )
    threads: int | None = option(
        None,
        "Compute threads of each rank (a worker has one rank for each device). Unset: all the cores it may use.",
        integer(1, 1024),
        "N",
    )
    batch_invariant: bool = option(True, "On a GPU, keep answers the same under any load.")
    ordered_sums: bool = option(
        False, "Keep answers the same with tensor parallelism over more than two GPUs too, at some cost in speed."
    )
    cuda_graphs: bool = option(True, "On a GPU, run steps as CUDA graphs.")


@dataclass(frozen=True, kw_only=True)
class ParallelOptions:
    tensor_parallel_size: int = option(
        1, "Devices that each layer is divided over.", integer(1, 1024), "N", heading="devices"
    )
    pipeline_parallel_size: int = option(1, "Stages that the layers are spread over.", integer(1, 1024), "N")
