"""Which adapters are served, and how much memory they may take."""

import re
from dataclasses import dataclass

from tokenloom.config.flags import integer, option
from tokenloom.config.model import HubOptions
from tokenloom.sizes import parse_size


def _named_adapter(text: str) -> str:
    if not re.fullmatch(r"[^=]+=.+", text):
        raise ValueError("expected NAME=FOLDER or NAME=HUB_NAME")
    return text


@dataclass(frozen=True, kw_only=True)
class AdapterOptions(HubOptions):
    adapter: tuple[str, ...] = option(
        (), "Adapters to serve, each a folder or a hub name.", _named_adapter, "NAME=PATH", heading="adapters"
    )
    adapter_dir: str | None = option(
        None, "Serve each subfolder as an adapter, also one that is added later.", metavar="FOLDER"
    )
    max_loaded_adapters: int = option(64, "Most adapters on the device at once.", integer(1, 4096), "N")
    max_lora_rank: int = option(128, "Highest rank of a LoRA.", integer(1, 1024), "N")
    max_added_tokens: int = option(
        256, "Most tokens that an adapter may add to the vocabulary.", integer(0, 1 << 20), "N"
    )
    adapter_memory: int | None = option(
        None,
        "Each rank's device memory for adapters. Unset: a fifth of its weights, and at least 256MiB.",
        parse_size,
        "SIZE",
    )
    adapter_host_memory: int | None = option(
        None,
        "Host memory for adapters that were read from disk. Unset: twice --adapter-memory for each rank.",
        parse_size,
        "SIZE",
    )
    merge_adapter: str | None = option(None, "A LoRA to fold into the weights at load.", metavar="NAME|FOLDER")
