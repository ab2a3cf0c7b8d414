"""Drives a router with token-id prompts and times what comes back."""

import asyncio
import itertools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokenloom.client import AsyncClient
from tokenloom.errors import InternalError
from tokenloom.tls import ClientTls


@dataclass(frozen=True)
class Timings:
    seconds: float  # for the whole run
    prompt_tokens: int
    output_tokens: int
    first_token: Sequence[float]  # for each request
    inter_token: Sequence[float]  # for each gap between two messages of a stream
    whole: Sequence[float] = ()  # for each request, to its last token


def random_prompts(count: int, length: int, vocab_size: int) -> list[list[int]]:
    """New ones each time, so that no cache helps."""
    return [random.choices(range(vocab_size), k=length) for _ in range(count)]


async def drive(
    address: str,
    prompts: Sequence[Sequence[int]],
    output_tokens: int,
    concurrency: int,
    model: str = "",
    *,
    api_key: str | None = None,
    tls: ClientTls | None = None,
) -> Timings:
    """Greedy, with end-of-sequence ignored, so that every request has the same length."""
    first_token: list[float] = []
    inter_token: list[float] = []
    whole: list[float] = []

    async def work_through(client: AsyncClient, queue: Iterator[Sequence[int]]) -> None:
        for prompt in queue:
            times, received = [time.perf_counter()], 0
            async for response in client.stream(
                model=model, prompt_token_ids=prompt, max_tokens=output_tokens, temperature=0, ignore_eos=True
            ):
                times.append(time.perf_counter())
                received += sum(len(choice.token_ids) for choice in response.choices)
            if received != output_tokens:
                raise InternalError(f"a stream had {received} tokens, not {output_tokens}")
            first, *gaps = (later - earlier for earlier, later in itertools.pairwise(times))
            first_token.append(first)
            inter_token.extend(gaps)
            whole.append(times[-1] - times[0])

    async with AsyncClient(address, api_key=api_key, tls=tls) as client:
        await client.list_models()  # connects
        queue, start = iter(prompts), time.perf_counter()
        await asyncio.gather(*(work_through(client, queue) for _ in range(concurrency)))
        seconds = time.perf_counter() - start
    return Timings(seconds, sum(map(len, prompts)), len(prompts) * output_tokens, first_token, inter_token, whole)
