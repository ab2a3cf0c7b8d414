"""Sends traffic to a router as streams, and notes when each token comes."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence

from benchmarks.harness.interface import Answer, Timetable, Traffic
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
    salt, sent, running = uuid.uuid4().hex, [], set[asyncio.Task[Answer]]()
    async with AsyncClient(address) as client:
        await client.list_models()  # connects
        timetable = Timetable(traffic)
        while not timetable.is_over:
            for index, _ in timetable.due(len(running)):
                adapter = adapters[index] if adapters else ""
                sent.append(
                    asyncio.create_task(ask(client, traffic.prompts[index], traffic.lengths[index], salt, adapter))
                )
                running.add(sent[-1])
            if running and not timetable.is_over:
                wait = timetable.seconds_to_next()
                _, running = await asyncio.wait(running, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
        return await asyncio.gather(*sent)
