"""Sends traffic to a router as streams, and notes when each token comes."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence

from benchmarks.harness.interface import Answer, Traffic
from tokenloom.client import AsyncClient


async def ask(
    client: AsyncClient,
    prompt: Sequence[int],
    length: int,
    salt: str = "",
    adapter: str = "",
    progress: Callable[[Answer], None] | None = None,
) -> Answer:
    answer = Answer(time.perf_counter())
    async for response in client.stream(
        prompt_token_ids=prompt, max_tokens=length, temperature=0, ignore_eos=True, cache_salt=salt, adapter=adapter
    ):
        answer.note(sum(len(choice.token_ids) for choice in response.choices))
        if progress:
            progress(answer)
    if len(answer.tokens) != length:
        raise RuntimeError(f"a stream had {len(answer.tokens)} tokens, not {length}")
    answer.cached = response.usage.cached_tokens
    return answer


async def drive(address: str, traffic: Traffic, adapters: Sequence[str] = ()) -> list[Answer]:
    """`adapters` has a name for each request, or none. No earlier call's prefixes are found in the cache."""
    slots, salt = asyncio.Semaphore(traffic.in_flight), uuid.uuid4().hex

    async def send(index: int) -> Answer:
        if traffic.arrivals:
            await asyncio.sleep(traffic.arrivals[index])
        async with slots:
            adapter = adapters[index] if adapters else ""
            return await ask(client, traffic.prompts[index], traffic.lengths[index], salt, adapter)

    async with AsyncClient(address) as client:
        await client.list_models()  # connects
        return await asyncio.gather(*map(send, range(len(traffic.prompts))))
