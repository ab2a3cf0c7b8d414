"""A pinned worker's threads, on a made-up machine with two nodes."""

import pytest

from tokenloom_worker.ops import pinning


@pytest.mark.parametrize(
    ("cores", "quota", "workers", "ranks", "threads"),
    [
        ((16, 16), 32, 2, 1, 16),
        ((8, 24), 32, 4, 1, 4),
        ((16, 16), 32, 1, 2, 8),
        ((16, 16), 6, 2, 1, 3),
    ],
    ids=["a node each", "two workers on the small node", "two ranks on one node", "a quota"],
)
def test_the_threads_on_a_node_exceed_neither_its_cores_nor_the_quota(
    monkeypatch, cores, quota, workers, ranks, threads
):
    allowed = [sum(cores)]
    monkeypatch.setattr(pinning, "usable_nodes", lambda: cores)
    monkeypatch.setattr(pinning, "usable_threads", lambda: min(*allowed, quota))
    monkeypatch.setattr(pinning, "pin_to_node", lambda node: allowed.append(cores[node]))
    assert pinning.pin_worker(0, workers, ranks) == threads
