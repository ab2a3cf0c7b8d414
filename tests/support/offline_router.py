"""A router's pipeline in this process, whose workers are sessions with no connection."""

import asyncio
import functools
from dataclasses import replace
from types import SimpleNamespace

from tests.support.stand_in_worker import CARD
from tokenloom.config.router import FleetOptions, RouterOptions
from tokenloom.protocol.request import Caller, Request
from tokenloom.serving.tracing import Tracer
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.fleet.quarantine import Loss
from tokenloom_router.fleet.session import Session
from tokenloom_router.keys import ApiKeys
from tokenloom_router.metrics import RouterMetrics
from tokenloom_router.pipeline.pipeline import Pipeline
from tokenloom_router.processes.peers import Peers
from tokenloom_router.text.model_text import ModelText


class Router:
    def __init__(self, expect_model=(), **options):
        options = RouterOptions(**options)
        self.fleet, self.calls = Fleet(FleetOptions(expect_model=expect_model), options), []
        self.fleet.settled = not expect_model
        keys, peers = ApiKeys(options.api_keys_file), Peers()
        self.pipeline = Pipeline(self.fleet, keys, RouterMetrics(self.fleet, False, peers), Tracer(), options, peers)

    def join(self, number, fingerprint="m", **limits):
        card, greeting = replace(CARD, fingerprint=fingerprint, **limits), pb.Update(abilities={})
        session = Session(f"w{number}", number, None, greeting, card, ModelText(card), 15)
        self.fleet.joined(SimpleNamespace(address=session.address), session)
        return session

    async def lose(self, session, loss=Loss.CRASH):
        self.fleet.left(session)
        session.end(loss)
        await settle()

    async def ask(self, key="", **fields):
        """A task that gives the whole answer."""

        async def answer():
            request = Request(**{"prompt_token_ids": [20], "max_tokens": 50} | fields)
            async with self.pipeline.generate(request, Caller(api_key=key)) as generation:
                return await generation.whole()

        self.calls.append(asyncio.create_task(answer()))
        await settle()
        return self.calls[-1]

    async def call(self, count):
        async def read_once(token):
            async with self.pipeline.generate(Request(prompt_token_ids=[token], max_tokens=50), Caller()) as answer:
                await answer.next_delta()
                await asyncio.Event().wait()

        self.calls += [asyncio.create_task(read_once(index % 200)) for index in range(count)]
        await settle()


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def in_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), 60))

    return run
