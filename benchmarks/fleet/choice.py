"""The time that a router's choice of worker takes in a large fleet, on the router's own code, in this process."""

import itertools
import random
import statistics
import time
from collections import Counter, deque

from benchmarks.fleet.stand_in import VOCAB_SIZE, stand_in_card
from tokenloom.load import random_prompts
from tokenloom.protocol import wire
from tokenloom.protocol.prefixes import prefix_marks
from tokenloom.protocol.tokens import Sampling, TokenRequest
from tokenloom_router.fleet.pool import Member, Needs, Pool

_TARGET = 100e-6
_PREFIXES, _SHARED, _OWN = 2000, 1024, 32


def _times(workers: int, fullness: float, requests: int) -> tuple[list[float], list[float]]:
    """For hashing each prompt, and for choosing its worker and booking it there. The oldest request ends first."""
    pool, card = Pool[Member](), wire.decode_card(stand_in_card(""))
    for number in range(workers):
        pool.add(Member(f"worker-{number}:50061", number, card))
    prefixes, in_flight = random_prompts(_PREFIXES, _SHARED, VOCAB_SIZE), int(fullness * pool.capacity)
    popularity = list(itertools.accumulate(1 / rank for rank in range(1, _PREFIXES + 1)))
    placed: deque[Member] = deque()
    hashing, choosing = [], []
    for tail in random_prompts(in_flight + requests, _OWN, VOCAB_SIZE):
        [prefix] = random.choices(prefixes, cum_weights=popularity)
        request, start = TokenRequest(prefix + tail, Sampling(max_tokens=32)), time.perf_counter()
        marks, hashed = prefix_marks(request), time.perf_counter()
        chosen = pool.choose(Needs(context=_SHARED + _OWN + 32, marks=marks))
        assert chosen
        placed.append(member := chosen[0])
        pool.note_prefix_hashes(member, marks, ())
        member.own[0] += 1
        pool.refresh(member)
        choosing.append(time.perf_counter() - hashed)
        hashing.append(hashed - start)
        if len(placed) > in_flight:
            member = placed.popleft()
            member.own -= Counter({0: 1})
            pool.refresh(member)
    return hashing[in_flight:], choosing[in_flight:]


async def report(workers: int = 500, requests: int = 20_000) -> bool:
    print(
        "| batches full | hashing p50, µs | choice p50, µs | both p50, µs | both p99, µs |", "|--:" * 5 + "|", sep="\n"
    )
    medians = []
    for fullness in (0, 0.5, 1.1):
        hashing, choosing = _times(workers, fullness, requests)
        both = statistics.quantiles(map(sum, zip(hashing, choosing, strict=True)), n=100)
        medians.append(both[49])
        times = (statistics.median(hashing), statistics.median(choosing), both[49], both[98])
        print(f"| {fullness:.0%} | {' | '.join(f'{each * 1e6:.0f}' for each in times)} |")
    return max(medians) < _TARGET
