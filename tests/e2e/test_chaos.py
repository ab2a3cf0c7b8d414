"""Short forms of the fleet's benchmarks that are about losing nothing. Their times are judged there, not here."""

import asyncio

from benchmarks.fleet.chaos import FAULTS, run_chaos
from benchmarks.fleet.proxy import run_restarts
from benchmarks.harness.streams import varied_asks
from tests.support.tools import tool


def test_streams_come_through_each_kind_of_fault_unchanged(tiny):
    outcome = asyncio.run(run_chaos([str(tiny)], varied_asks(64, 600), len(FAULTS), 2, ["--worker-timeout=3"]))
    assert outcome.errors == []
    assert outcome.different == []
    assert [fault.kind for fault in outcome.faults if fault.pauses] == list(FAULTS)  # each moved a stream
    # Else a stream that went on from the wrong place could still look right.
    assert len({tuple(stream.choices[0].token_ids) for stream in outcome.undisturbed}) > 50


def test_restarting_routers_behind_a_proxy_loses_no_request(tiny):
    tool("traefik")
    outcome = asyncio.run(run_restarts([str(tiny)], "traefik", restarts=2, clients=12, tokens=300))
    assert outcome.lost == []
    assert outcome.exits == [0, 0]
    assert outcome.requests > 12
