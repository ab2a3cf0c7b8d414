"""Workers without a model, which speak the workers' protocol at a set pace. Many share one process.

A token is the clock's millisecond plus the prompt's first id, so a client can tell how long ago it was sent.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
import uvloop
from huggingface_hub import hf_hub_download

from benchmarks.harness.processes import Process
from tokenloom.cli.serve import free_ports
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.protocol.transport import server_options
from tokenloom.serving.health import Health
from tokenloom.v1.inference_pb2 import FINISH_REASON_LENGTH
from tokenloom.worker.v1 import worker_pb2 as pb

VOCAB_SIZE = 49152  # that of the default model, whose tokenizer they hand to routers


def stand_in_card(tokenizer: str) -> pb.ModelCard:
    return pb.ModelCard(
        name="stand-in",
        fingerprint="stand-in",
        max_model_len=1 << 16,
        vocab_size=VOCAB_SIZE,
        tokenizer=tokenizer,
        max_batch_size=128,
    )


def token_age(token: int, first_of_prompt: int) -> float:
    return (_millisecond() + first_of_prompt - token) % VOCAB_SIZE / 1000


def _millisecond() -> int:
    return time.monotonic_ns() // 1_000_000


class _StandIn:
    """Each step gives every request a token. An idle one takes its step as soon as a request comes."""

    def __init__(self, card: pb.ModelCard, step_seconds: float) -> None:
        self._card = card
        self._step_seconds = step_seconds

    async def Session(self, request_iterator: AsyncIterator[pb.Commands], context: Any) -> None:
        running: dict[int, list[int]] = {}  # by key: the prompt's first id, the tokens sent, the tokens wanted
        arrived, writing = asyncio.Event(), asyncio.Lock()

        async def write(update: pb.Update) -> None:
            update.load.running = len(running)
            async with writing:
                await context.write(update)

        await write(pb.Update(model=self._card, abilities=pb.Abilities(caches_prefixes=True)))
        steps = asyncio.create_task(self._step(running, arrived, write))
        try:
            async for commands in request_iterator:
                if commands.patience:
                    await write(pb.Update())
                for submit in commands.submit:
                    running[submit.key] = [
                        submit.prompt[0],
                        len(submit.choices[0].generated),
                        submit.sampling.max_tokens,
                    ]
                    arrived.set()
                for abort in commands.abort:
                    running.pop(abort.key, None)
        finally:
            steps.cancel()

    async def _step(
        self, running: dict[int, list[int]], arrived: asyncio.Event, write: Callable[[pb.Update], Awaitable[None]]
    ) -> None:
        while await arrived.wait():
            due = time.monotonic() + random.random() * self._step_seconds  # real workers are not in step either
            while running:
                update, now = pb.Update(), _millisecond()
                for key, state in list(running.items()):
                    event = update.events.add(key=key, token_ids=((now + state[0]) % VOCAB_SIZE,))
                    if not state[1]:
                        event.cached_tokens = 0
                    state[1] += 1
                    if state[1] == state[2]:
                        event.finish_reason = FINISH_REASON_LENGTH
                        del running[key]
                await write(update)
                if running:
                    due += self._step_seconds
                    await asyncio.sleep(max(0, due - time.monotonic()))
            arrived.clear()


@contextlib.asynccontextmanager
async def stand_ins(count: int, step_seconds: float, cores: set[int]) -> AsyncIterator[list[str]]:
    """Starts them, and gives their addresses."""
    addresses = [f"127.0.0.1:{port}" for port in free_ports(count)]
    with Process([sys.executable, "-m", __name__, str(step_seconds), *addresses], cores) as process:
        await process.serves(addresses[-1])
        yield addresses


async def _serve(step_seconds: float, addresses: list[str], tokenizer: str) -> None:
    server = grpc.aio.server(options=server_options(-1))
    service, worker = (
        pb.DESCRIPTOR.services_by_name["Worker"].full_name,
        _StandIn(stand_in_card(tokenizer), step_seconds),
    )
    session = grpc.stream_stream_rpc_method_handler(worker.Session, pb.Commands.FromString, pb.Update.SerializeToString)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {"Session": session})])
    await Health(server, service).report(ready=True)
    for address in addresses:
        server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step_seconds", type=float)
    parser.add_argument("addresses", nargs="+")
    given = parser.parse_args()
    uvloop.run(
        _serve(given.step_seconds, given.addresses, Path(hf_hub_download(DEFAULT_MODEL, "tokenizer.json")).read_text())
    )
