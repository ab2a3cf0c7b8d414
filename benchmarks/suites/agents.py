"""Agents in tool loops beside one-off requests, on two workers whose caches hold the agents but not everything.

It runs the same traffic with `--keep-turns` at its default, and at 0, which leaves plain LRU. A token is reusable if
it was in the agent's last prompt. The model is small and random, so a grammar leads it to its calls.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.processes import SMALL_MODEL, Node
from tokenloom.client import AsyncClient, Message, Tool, join_tool_calls

_WORKERS = 2
_TARGET = 0.95
_ROOM = 1.5  # the caches together hold this many times the agents' final contexts
_ONE_OFF_SHARE = 0.125  # the length of a one-off prompt, as a share of an agent's final context
_SYSTEM_SHARE = 0.0625  # of the final context; all agents have the same system prompt
_TURN_TOKENS = 60  # about what a call and the template add to a turn
_WORDS = ("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was", "on", "be", "by", "at")
_TOOL = Tool(name="read", parameters={"type": "object", "properties": {"page": {"enum": [1, 2]}}, "required": ["page"]})
_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
_HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
_BYTES_PER_TOKEN = 2 * 32 * 2  # a key and a value, of one head in one layer, in 16 bits


@dataclass(frozen=True)
class Turn:
    prompt_tokens: int
    reusable: int
    hits: int
    first_token_seconds: float


def _words(draw: random.Random, count: float) -> str:
    """Each is one token."""
    return " ".join(draw.choices(_WORDS, k=max(int(count), 1)))


async def _agent(client: AsyncClient, number: int, arguments: argparse.Namespace) -> list[Turn]:
    draw, system = random.Random(number), _SYSTEM_SHARE * arguments.context
    growth = (arguments.context - system) / arguments.turns - _TURN_TOKENS
    messages = [
        Message(role="system", content=_words(random.Random(-1), system)),
        Message(role="user", content=_words(draw, growth)),
    ]
    turns, reusable = [], 0
    for _ in range(arguments.turns):
        await asyncio.sleep(draw.uniform(*arguments.pauses))
        began, first, responses = time.perf_counter(), 0.0, []
        async for response in client.stream(
            messages=messages, tools=[_TOOL], tool_choice="read", parallel_tool_calls=False, seed=number, max_tokens=128
        ):
            first = first or time.perf_counter() - began
            responses.append(response)
        usage, [call] = responses[-1].usage, join_tool_calls(responses)
        turns.append(Turn(usage.prompt_tokens, reusable, min(usage.cached_tokens, reusable), first))
        reusable = usage.prompt_tokens
        messages.append(Message(role="assistant", content="", tool_calls=[call]))
        messages.append(Message(role="tool", content=_words(draw, growth), tool_call_id=call.id))
    return turns[1:]


async def _one_offs(client: AsyncClient, arguments: argparse.Namespace, done: asyncio.Event) -> int:
    """They arrive at a fixed rate, however slow the server is. Returns how many there were."""
    draw, length = random.Random(-2), int(_ONE_OFF_SHARE * arguments.context)
    per_pause = arguments.agents / _ONE_OFF_SHARE  # together as long as the agents' final contexts
    gap, began, count = statistics.mean(arguments.pauses) / per_pause, time.monotonic(), 0
    async with asyncio.TaskGroup() as group:
        while not done.is_set():
            group.create_task(client.generate(prompt_token_ids=draw.choices(range(100, 9000), k=length), max_tokens=1))
            count += 1
            await asyncio.sleep(began + count * gap - time.monotonic())
    return count


async def _run(name: str, model: str, arguments: argparse.Namespace, *flags: str) -> float:
    """Prints one row, and returns the share of hits."""
    tokens = int(_ROOM * arguments.agents * arguments.context / _WORKERS)
    sizes = f"--kv-cache-memory={tokens * _BYTES_PER_TOKEN}", f"--max-model-len={arguments.context + 1024}"
    line = model, *SMALL_MODEL[1:], "--device=cpu", "--threads=1", "--speculate=off", *sizes, *flags
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Node("worker", *line)) for _ in range(_WORKERS)]
        router = stack.enter_context(Node("router", "--worker", *(each.address for each in workers)))
        for worker in workers:
            await worker.serves(worker.address, None)
        await router.ready(_WORKERS)
        async with AsyncClient(router.address) as client:
            done, began = asyncio.Event(), time.monotonic()
            one_offs = asyncio.create_task(_one_offs(client, arguments, done))
            agents = await asyncio.gather(*(_agent(client, number, arguments) for number in range(arguments.agents)))
            done.set()
            count, seconds = await one_offs, time.monotonic() - began
    turns = [turn for agent in agents for turn in agent]
    share = sum(turn.hits for turn in turns) / sum(turn.reusable for turn in turns)
    waits = statistics.quantiles((1000 * turn.first_token_seconds for turn in turns), n=100, method="inclusive")
    longest = max(turn.prompt_tokens for turn in turns)
    print(
        f"| {name} | {share:.1%} | {waits[49]:.0f} | {waits[94]:.0f} | {longest} | {count} | {seconds:.0f} |",
        flush=True,
    )
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=16)
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--context", type=int, default=8192, help="tokens that a last turn has, roughly")
    parser.add_argument("--pauses", type=float, nargs=2, default=(1, 5), metavar="SECONDS", help="shortest and longest")
    arguments = parser.parse_args()
    print("| cache | hits | first token, median (ms) | 95th percentile (ms) | longest prompt | one-offs | seconds |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as model:
        config = json.loads(Path(SMALL_MODEL[0], "config.json").read_text()) | _SHAPE | _HEADS
        Path(model, "config.json").write_text(
            json.dumps(config | {"max_position_embeddings": arguments.context + 1024})
        )
        share = asyncio.run(_run("kept turns", model, arguments))
        asyncio.run(_run("plain LRU", model, arguments, "--keep-turns=0"))
    if share < _TARGET:
        raise SystemExit(f"{share:.1%} of the reusable tokens were hits; the target is {_TARGET:.0%}")
