"""Requests that wait in a router, whose workers are sessions with no connection."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support.stand_in_worker import CARD
from tokenloom.config.router import FleetOptions, RouterOptions
from tokenloom.errors import ResourceExhaustedError
from tokenloom.request import Caller, Request
from tokenloom.serving.tracing import Tracer
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.fleet.line import Claim, Line
from tokenloom_router.fleet.pool import Member, Needs, Pool
from tokenloom_router.fleet.session import Session
from tokenloom_router.keys import ANYONE, ApiKeys
from tokenloom_router.metrics import RouterMetrics
from tokenloom_router.pipeline import Pipeline
from tokenloom_router.text.model_text import ModelText


class Router:
    def __init__(self, **options):
        options = RouterOptions(**options)
        self.fleet, self.calls = Fleet(FleetOptions(), options), []
        self.fleet.settled = True
        self.pipeline = Pipeline(self.fleet, ApiKeys(None), RouterMetrics(self.fleet, False), Tracer(), options)

    def join(self, number, fingerprint):
        card, greeting = replace(CARD, fingerprint=fingerprint, max_batch_size=64), pb.Update(abilities={})
        session = Session(f"w{number}", number, None, greeting, card, ModelText(card), 15)
        self.fleet.joined(SimpleNamespace(address=session.address), session)
        return session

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


def test_a_backlog_for_the_old_version_keeps_no_request_from_the_new():
    async def scenario():
        router = Router()
        old = router.join(0, "old")
        await router.call(380)
        new = router.join(1, "new")
        await router.call(50)
        assert (old.own.total(), new.own.total()) == (80, 50)

    asyncio.run(scenario())


def test_a_backlog_for_the_only_worker_with_an_adapter_keeps_no_request_from_the_others():
    async def scenario():
        pool, placed = Pool(), []
        line, workers = Line(lambda: pool.has_room), [Member(f"w{n}", n, CARD, serves_adapters=n == 0) for n in (0, 1)]
        workers[0].own[0] = workers[0].depth
        for worker in workers:
            pool.add(worker)
        for order, adapter in enumerate(["tuned"] * 500 + [""]):
            line.enter(Claim(ANYONE, 1, (order,), pool, Needs(adapter=adapter), placed.append))
        await settle()
        assert [worker for worker, _ in placed] == workers[1:]

    asyncio.run(scenario())


def test_a_reader_that_has_stalled_gives_up_its_place_after_its_worker_is_lost():
    async def scenario():
        router = Router(reader_timeout=0.01)
        worker = router.join(0, "only")
        await router.call(1)
        worker.read(pb.Update(events=[pb.Event(key=0, token_ids=[5])]))
        await settle()
        router.fleet.left(worker)
        worker.end(True)
        with pytest.raises(ResourceExhaustedError, match="did not read its answer"):
            await asyncio.wait_for(router.calls[0], 30)
        assert router.pipeline.admission.choices == 0

    asyncio.run(scenario())
