"""Times answers under JSON schemas beside free ones of the same lengths. See docs/guides/structured-output.md."""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jsonschema
import uvloop

from benchmarks.harness.processes import serve
from benchmarks.suites.schemas import SCHEMAS
from tokenloom.client import AsyncClient
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.v1.inference_pb2 import FINISH_REASON_STOP, Choice

_AT_ONCE = 32


async def answer_all(address: str, requests: Sequence[dict[str, Any]]) -> tuple[list[Choice], float]:
    """The answers, and their tokens per second."""
    slots = asyncio.Semaphore(_AT_ONCE)

    async def answer(fields: dict[str, Any]) -> Choice:
        async with slots:
            return (await client.generate("Some JSON:", temperature=1, **fields)).choices[0]

    async with AsyncClient(address) as client:
        await client.list_models()  # connects
        start = time.perf_counter()
        choices = await asyncio.gather(*map(answer, requests))
        return choices, sum(len(choice.token_ids) for choice in choices) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--samples", type=int, default=10, help="for each schema")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    schemas, ratios = list(SCHEMAS.values()) * given.samples, []
    with serve(given.model, "--speculate=off") as server:
        uvloop.run(answer_all(server.address, [{"regex": "warm"}] * _AT_ONCE))
        for repeat in range(given.repeats):
            seeds = enumerate(schemas, repeat * len(schemas))
            asked = [{"json_schema": json.dumps(schema), "seed": seed, "max_tokens": 1000} for seed, schema in seeds]
            choices, rate = uvloop.run(answer_all(server.address, asked))
            for choice, schema in zip(choices, schemas, strict=True):
                if choice.finish_reason != FINISH_REASON_STOP:
                    raise SystemExit(f"an answer did not end: {choice.text!r}")
                jsonschema.validate(json.loads(choice.text), schema, format_checker=jsonschema.FormatChecker())
            free = [{"max_tokens": len(choice.token_ids), "ignore_eos": True} for choice in choices]
            _, free_rate = uvloop.run(answer_all(server.address, free))
            ratios.append(rate / free_rate)
            print(f"{len(choices)} valid answers at {rate:.1f} tokens/s; free ones at {free_rate:.1f}", flush=True)
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
