"""Sets a worker's planned peak beside its measured one, under ten times the demand that its KV cache holds.

Prompts are of the longest kind, with prompt logprobs, and with an image of the largest kind if the model takes them.
Arguments that are not its own go to the worker. Linux only.
"""

import argparse
import contextlib
import io
import json
import os
import random
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.harness.processes import Server, serve
from tokenloom.client import Client
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.sizes import format_size, parse_size

_ANSWER = 24  # tokens
_COMPARED = 4  # requests


def demand(server: Server, cache_tokens: int) -> list[dict[str, Any]]:
    model, draw = server.model, random.Random(0)
    settings = {"max_tokens": _ANSWER, "ignore_eos": True, "logprobs": 20, "prompt_logprobs": 20, "top_p": 0.9}
    requests: list[dict[str, Any]] = []
    for seed in range(-(-10 * cache_tokens // model.max_model_len)):
        own: dict[str, Any] = {"prompt_token_ids": draw.choices(range(100), k=model.max_model_len - _ANSWER)}
        requests.append(settings | own | {"seed": seed, "repetition_penalty": 1.1})
        if model.max_images and seed % 8 == 0:
            side, file = int(model.max_image_pixels**0.5), io.BytesIO()
            Image.new("RGBA", (side, side), (seed, 90, 200, 99)).save(file, "PNG")
            message = {"role": "user", "content": "What is this?", "images": [file.getvalue()]}
            requests.append(settings | {"messages": [message], "seed": seed})
    return requests


def answers(server: Server, requests: Sequence[dict[str, Any]], at_once: int) -> list[object]:
    with Client(server.address) as client, ThreadPoolExecutor(at_once) as pool:
        responses = pool.map(lambda request: client.generate(**request), requests)
        return [(list(each.choices), list(each.prompt_logprobs)) for each in responses]


@contextlib.contextmanager
def _limited(size: int) -> Iterator[None]:
    """What starts in here is born into a cgroup below this process's own, which the kernel holds to `size`."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = Path(f"/sys/fs/cgroup/memory{groups['memory']}" if "memory" in groups else f"/sys/fs/cgroup{groups['']}")
    inner = own / f"tokenloom-{os.getpid()}"
    try:
        inner.mkdir()
        (inner / ("memory.limit_in_bytes" if "memory" in groups else "memory.max")).write_text(str(size))
    except OSError as error:
        raise SystemExit(f"--limit needs the right to make a cgroup ({error}); or run in a limited container") from None
    (inner / "cgroup.procs").write_text("0")
    try:
        yield
    finally:
        (own / "cgroup.procs").write_text("0")
        with contextlib.suppress(OSError):
            inner.rmdir()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--limit", type=parse_size, help="a hard limit on client, router and worker together")
    given, flags = parser.parse_known_args()

    with _limited(given.limit) if given.limit else contextlib.nullcontext():
        command = [sys.executable, "-m", "tokenloom", "plan", given.model, "--json", "--device=cpu", *flags]
        plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        with serve(given.model, "--device=cpu", *flags) as server:
            requests = demand(server, plan["device_blocks"] * plan["block_size"])
            loaded, peak = answers(server, requests, len(requests)), server.peak_memory()["worker"]
    with serve(given.model, "--device=cpu", *flags) as server:
        same = answers(server, requests[-_COMPARED:], 1) == loaded[-_COMPARED:]
    planned = plan["ranks"][0]["peak"]
    print(f"{len(requests)} requests finished; the last are {'as' if same else 'NOT as'} on an unloaded worker")
    print(f"peak: planned {format_size(planned)}, measured {format_size(peak)}, ratio {planned / peak:.3f}")
    sys.exit(not same)
