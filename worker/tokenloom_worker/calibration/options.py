"""The options of `tokenloom quantize`. Every command imports this file, so it imports nothing heavy."""

from dataclasses import dataclass, field, fields, make_dataclass

from tokenloom.config.engine import EngineOptions
from tokenloom.config.flags import integer, one_of, option
from tokenloom.documents import encoding_name

SCHEMES = ("w8a8", "w8a8-static", "w8a16", "w4a16", "fp8")


def _group_size(text: str) -> int:
    if integer(8)(text) % 8:
        raise ValueError("expected a multiple of 8")
    return int(text)


@dataclass(frozen=True)
class QuantizeOptions:
    model: str = option("", "A hub name, a folder or a preset.", metavar="MODEL", positional=True)
    out: str = option("", "A new or empty folder for the result.", metavar="OUT", positional=True)
    text: str = option(
        "", "Required. Text like that which will be served: a plain or a JSON Lines file.", metavar="FILE"
    )
    text_encoding: str | None = option(
        None, "The encoding of --text. Unset: UTF-8, UTF-16 or UTF-32.", encoding_name, "NAME"
    )
    scheme: str = option(
        "w8a8", f"One of {', '.join(SCHEMES)}; w4a16 is 4-bit weights and 16-bit activations.", one_of(*SCHEMES), "NAME"
    )
    group_size: int | None = option(
        None, "Inputs that share a scale in w4a16. Unset: the first of 128, 64 and 32 that fits.", _group_size, "N"
    )
    kv_scales: str | None = option(
        None, "Also store scales for a KV cache of this type: int8 or fp8.", one_of("int8", "fp8"), "TYPE"
    )
    calibration_tokens: int = option(32768, "Tokens to calibrate on.", integer(1), "N")
    held_out_tokens: int = option(4096, "Other tokens to measure quality on.", integer(1), "N")
    window: int = option(512, "Most tokens in one sequence.", integer(16), "N")


_AS_FOR_A_WORKER = ("device", "threads", "revision", "subfolder", "variant", "download_dir", "hub_token", "offline")
LoadingOptions = make_dataclass(
    "LoadingOptions",
    [
        (each.name, each.type, field(default=each.default, repr=each.repr, metadata=each.metadata))
        for each in fields(EngineOptions)
        if each.name in (*_AS_FOR_A_WORKER, "bundled_adapter", "dtype", "tokenizer", "chat_template")
    ],
    frozen=True,
)
