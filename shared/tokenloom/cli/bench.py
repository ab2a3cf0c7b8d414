"""`tokenloom bench`: throughput and latency of a running router."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.cli.calls import Target, connect
from tokenloom.errors import UnavailableError
from tokenloom.flags import Command, integer, option

_positive = integer(1, 2**31 - 1)


@dataclass(frozen=True)
class Workload:
    model: str = option("", "A model or an adapter. Needed only if the router has several models.", metavar="NAME")
    requests: int = option(32, "Requests to send.", _positive, "N")
    concurrency: int = option(32, "Requests in flight at once.", _positive, "N")
    input_tokens: int = option(128, "Random tokens in each prompt.", _positive, "N")
    output_tokens: int = option(128, "Tokens in each answer.", _positive, "N")
    json: bool = option(False, "Print the figures as JSON.")


def _percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def _bench(target: Target, workload: Workload) -> None:
    import uvloop

    from tokenloom.load import drive, random_prompts

    with connect(target) as client:
        sizes = [model.vocab_size for model in client.list_models()]
    if not sizes:
        raise UnavailableError(f"the router at {target.address} has no ready worker")
    prompts = random_prompts(workload.requests, workload.input_tokens, min(sizes))
    load = prompts, workload.output_tokens, workload.concurrency, workload.model
    timings = uvloop.run(drive(target.address, *load, api_key=target.api_key, tls=target.client_tls()))

    figures = {
        "seconds": timings.seconds,
        "requests_per_second": workload.requests / timings.seconds,
        "prompt_tokens_per_second": timings.prompt_tokens / timings.seconds,
        "output_tokens_per_second": timings.output_tokens / timings.seconds,
    }
    for name, values in (("first_token", timings.first_token), ("inter_token", timings.inter_token)):
        figures |= {f"{name}_p{rank}_ms": 1000 * _percentile(values, rank / 100) for rank in (50, 99) if values}
    if workload.json:
        print(json.dumps(figures))
    else:
        print(*(f"{name.replace('_', ' '):<26}{value:>10.2f}" for name, value in figures.items()), sep="\n")


COMMAND = Command("Load a router with random prompts; report throughput and latency.", (Target, Workload), _bench)
