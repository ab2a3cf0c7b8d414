"""The share of allocated KV slots that hold no token, under the mixed workload. Only the scheduler decides that."""

import argparse
import math
import random

from tokenloom.protocol.tokens import Sampling, TokenRequest
from tokenloom_worker.scheduling.plan import Limits, SliceResult
from tokenloom_worker.scheduling.scheduler import Scheduler

_REQUESTS, _IN_FLIGHT = 96, 32


def unused_share(block_size: int, seed: int = 0) -> float:
    """Over all steps, at a CPU's limits. A slot that a prompt has taken but not yet reached counts as unused."""
    draw, scheduler = random.Random(seed), Scheduler(Limits(1 << 14, block_size, 2048, 384, 64))

    def length(median: int, most: int) -> int:
        return min(math.ceil(draw.lognormvariate(math.log(median), 0.8)), most)

    sent = finished = allocated = used = 0
    while finished < _REQUESTS:
        while sent < min(finished + _IN_FLIGHT, _REQUESTS):
            prompt = draw.choices(range(1000), k=length(200, 1500))
            scheduler.add(sent := sent + 1, TokenRequest(prompt, Sampling(max_tokens=length(100, 400))))
        plan = scheduler.plan()
        assert plan
        allocated += (scheduler.cache.pool.size - scheduler.cache.pool.available) * block_size
        used += sum(piece.start + piece.length for piece in plan.slices)
        events = scheduler.commit(plan, [SliceResult([0] * bool(piece.draw)) for piece in plan.slices])
        finished += sum(event.finish_reason is not None for event in events)
    return 1 - used / allocated


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for size in (16, 32, 64):
        print(f"blocks of {size}:", *(f"{unused_share(size, seed):.1%}" for seed in range(5)))
