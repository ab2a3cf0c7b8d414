"""Servers that sit idle, are pinged, are flooded again and again, or get settings at the ends of their ranges."""

import asyncio
import time

import grpc
import pytest

from benchmarks.suites.soak import Use, growth, soak
from tests.support.fleets import fleet, stand_in
from tests.support.instruction_sets import needs_kernels
from tests.support.servers import ENDLESS, eventually, joined
from tokenloom.client import AsyncClient
from tokenloom.errors import ResourceExhaustedError


@pytest.fixture(scope="module")
def pair():
    with fleet(stand_in("--step-timeout=1", "--max-batch-size=1"), flags=["--max-queue=0"]) as servers:
        yield servers


def test_idleness_fails_no_liveness_and_pings_on_an_idle_connection_do_not_end_it(pair):
    pings = [("grpc.keepalive_time_ms", 500), ("grpc.keepalive_permit_without_calls", 1)]
    pings += [("grpc.http2.max_pings_without_data", 0), ("grpc.use_local_subchannel_pool", 1)]
    channels, states = [grpc.insecure_channel(server.address, pings) for server in pair], []
    for channel in channels:
        grpc.channel_ready_future(channel).result(60)
        channel.subscribe(states.append)
    time.sleep(4)  # by default, gRPC would end a connection at its third ping
    assert set(states) == {grpc.ChannelConnectivity.READY}
    assert [server.health("liveness") for server in pair] == [True, True]
    for channel in channels:
        channel.close()


def test_a_routers_memory_stays_flat_over_floods_that_it_refuses(pair):
    router, sizes = pair[0], []

    async def flood():
        async with AsyncClient(router.address) as client:
            for _ in range(120):  # small bursts, since after large ones memory swings by over 10 MB
                calls = (client.generate("x" * 5000, max_tokens=1) for _ in range(50))
                outcomes = await asyncio.gather(*calls, return_exceptions=True)
                assert {type(outcome) for outcome in outcomes} == {ResourceExhaustedError}
                sizes.append(router.process.memory_info().rss)

    next(blocker := router.client.stream(**ENDLESS))
    asyncio.run(flood())
    blocker.close()
    eventually(router.idle)
    assert min(sizes[-20:]) - max(sizes[:20]) < 5e6  # keeping the prompts would take 20 MB


@needs_kernels
def test_settings_at_the_ends_of_their_ranges_cross_both_hops(served):
    def answer(**settings):
        return joined([served.client.generate("Hi", max_tokens=20, ignore_eos=True, seed=42, **settings)])

    assert answer(temperature=1e-40) == answer(top_p=1e-9) == answer(top_p=0) == answer(temperature=0) != answer()
    assert answer(top_k=301) == answer(top_k=2**31 - 1) == answer()


def test_the_soak_takes_steady_growth_for_a_leak_but_not_warming_up_or_one_peak():
    leaking = [Use(100 + 5 * turn, 20 + turn, 9) for turn in range(10)]
    assert list(growth("router", leaking)) == ["the router grew by 20 megabytes", "the router grew by 4 descriptors"]
    assert list(growth("router", [Use(50, 9, 1), *[Use(100, 20, 9)] * 8, Use(900, 90, 90)])) == []


@pytest.mark.slow
def test_a_short_soak_loses_no_request_and_no_block():
    assert [problem for problem in asyncio.run(soak(0.5, 4, 24)) if " grew by " not in problem] == []
