"""Throughput of streams over HTTP beside those over gRPC, on one server."""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import openai
import uvloop

from benchmarks.harness.interface import Traffic
from benchmarks.harness.load import drive
from benchmarks.harness.processes import Server, serve
from benchmarks.harness.workloads import WORKLOADS, PromptSource, Shape, seconds
from tokenloom.config.model import DEFAULT_MODEL

Prompts = Sequence[Sequence[int]]


def _body(prompt: Sequence[int], tokens: int) -> dict[str, Any]:
    usage = {"include_usage": True}
    return {
        "model": "",
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": usage,
    }


async def _grpc(server: Server, prompts: Prompts, tokens: int) -> float:
    return seconds(await drive(server.address, Traffic(prompts, [tokens] * len(prompts), len(prompts))))


async def _http(server: Server, prompts: Prompts, tokens: int) -> float:
    """A lean client, since it shares the server's cores. It still parses every event."""

    async def stream(prompt: Sequence[int]) -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.http_port)
        body = json.dumps(_body(prompt, tokens) | {"ignore_eos": True}).encode()
        writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: here\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        if b" 200 " not in (head := await reader.readuntil(b"\r\n\r\n")):
            raise SystemExit(head.decode())
        event: dict[str, Any] = {}
        while (data := (await reader.readuntil(b"\n\n")).partition(b"data: ")[2]) != b"[DONE]\n\n":
            event = json.loads(data)
        writer.close()
        return int(event["usage"]["completion_tokens"])

    return await _timed(stream, prompts, tokens)


async def _sdk(server: Server, prompts: Prompts, tokens: int) -> float:
    url, direct = f"http://127.0.0.1:{server.http_port}/v1", openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=url, api_key="none", http_client=direct) as client:

        async def stream(prompt: Sequence[int]) -> int:
            chunks = await client.completions.create(**_body(prompt, tokens), extra_body={"ignore_eos": True})
            return sum([chunk.usage.completion_tokens async for chunk in chunks if chunk.usage])

        return await _timed(stream, prompts, tokens)


async def _timed(stream: Callable[[Sequence[int]], Awaitable[int]], prompts: Prompts, tokens: int) -> float:
    start = time.perf_counter()
    if (counts := set(await asyncio.gather(*map(stream, prompts)))) != {tokens}:
        raise SystemExit(f"streams had {counts} tokens, not {tokens}")
    return time.perf_counter() - start


_CLIENTS = {"gRPC": _grpc, "HTTP": _http, "HTTP, openai SDK": _sdk}


def _run(server: Server, name: str, shape: Shape) -> tuple[float, float]:
    """Tokens a second, and the router's microseconds of CPU for each. With no decoding, the prompts' tokens count."""
    router, prompts = server.child("router"), shape.traffic(PromptSource(server.model.vocab_size)).prompts
    tokens, before = shape.requests * (shape.answer if shape.answer > 1 else shape.prompt), sum(router.cpu_times()[:2])
    taken = uvloop.run(_CLIENTS[name](server, prompts, shape.answer))
    return tokens / taken, 1e6 * (sum(router.cpu_times()[:2]) - before) / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workload", choices=("solo", "batch", "prefill"), default="batch")
    parser.add_argument("--repeats", type=int, default=3)
    given, flags = parser.parse_known_args()
    shape = WORKLOADS[given.workload].full
    with serve(given.model, *flags) as server:
        run = partial(_run, server)
        for name in _CLIENTS:
            run(name, shape.scaled(1 / 4))
        rounds = [{name: run(name, shape) for name in _CLIENTS} for _ in range(given.repeats)]
    print("| client | tokens/s | range | of gRPC | router CPU for a token |\n|---|--:|--:|--:|--:|")
    grpc = statistics.median(each["gRPC"][0] for each in rounds)
    for name in _CLIENTS:
        rates, costs = zip(*(each[name] for each in rounds), strict=True)
        rate, cost = statistics.median(rates), statistics.median(costs)
        print(f"| {name} | {rate:.1f} | {min(rates):.1f} to {max(rates):.1f} | {rate / grpc:.1%} | {cost:.0f} µs |")
