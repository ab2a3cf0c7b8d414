"""Pinning, on a made-up machine with two usable nodes."""

import os

import pytest

from tokenloom.errors import StartupError
from tokenloom.numa import deal_workers, pin_to_node


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    for node, cpus in {0: "0-3,8-11", 1: "", 2: "4-5,12", 3: "6-7"}.items():
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}/cpulist").write_text(f"{cpus}\n")
    allowed = {2, 3, 4, 5, 8, 12}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: allowed.intersection_update(cpus), raising=False)
    return tmp_path


def test_workers_are_dealt_evenly_to_the_nodes_that_have_usable_cores(nodes):
    assert deal_workers(4, nodes) == [0, 2, 0, 2]
    with pytest.raises(StartupError, match="multiple of the 2 NUMA nodes, not 3"):
        deal_workers(3, nodes)
    with pytest.raises(StartupError, match="lists no NUMA node"):
        deal_workers(1, nodes / "missing")


def test_a_pinned_process_keeps_the_allowed_cores_of_its_node(nodes):
    with pytest.raises(StartupError, match="may use only 0, 2"):
        pin_to_node(3, nodes)
    pin_to_node(0, nodes)
    assert os.sched_getaffinity(0) == {2, 3, 8}
