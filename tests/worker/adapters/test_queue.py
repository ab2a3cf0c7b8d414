"""Which adapters are on the device, without a model."""

import random

import pytest

from tests.support.engines import request
from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.tokens import AdapterVersion
from tokenloom_worker.scheduling.adapter_queue import AdapterQueue, Held, Packed
from tokenloom_worker.scheduling.plan import AdapterTraits

STEP = 1 << 18  # lines that one step uploads


class Harness:
    """An adapter's name ends in its number of lines. Those in `slow` are still being read."""

    def __init__(self, slots, lines=100):
        self.queue, self.slow, self.keys, self.uploads = AdapterQueue(slots, lines, self), set(), 0, []

    def prepare(self, wanted):
        return {each: self._read(each.name) for each in wanted if each.name not in self.slow}

    def _read(self, name):
        return InvalidArgumentError(name) if name == "broken" else Packed(AdapterTraits(9), int(name[1:]), 0, ())

    def ask(self, name, priority=0, n=1):
        self.keys += 1
        self.queue.add(Held((priority, self.keys), self.keys, AdapterVersion(name, name), request([1], n=n)))
        return self.keys

    def step(self):
        left = self.queue.advance()
        self.uploads += self.queue.uploads
        return {held.key: outcome for held, outcome in left}

    def serve(self, name):
        key = self.ask(name)
        assert key in self.step()
        self.queue.release(key)


def test_the_least_recently_used_goes_first_and_one_in_use_never():
    harness = Harness(slots=3)
    harness.ask("a1")
    for name in ("b1", "c1", "b1", "d1"):
        harness.serve(name)
    assert harness.queue.use.loaded == {"a1", "b1", "d1"}
    assert (harness.queue.use.loads, harness.queue.use.evictions) == (4, 1)


def test_a_slow_or_broken_adapter_holds_up_no_other():
    harness = Harness(slots=2)
    harness.slow.add("a1")
    slow, broken, quick = map(harness.ask, ("a1", "broken", "b1"))
    left = harness.step()
    assert left.keys() == {broken, quick}
    assert isinstance(left[broken], InvalidArgumentError)
    assert (harness.queue.use.waiting, harness.queue.choices) == ({"a1"}, 1)
    harness.slow.clear()
    assert harness.step().keys() == {slow}


@pytest.mark.parametrize(("slots", "rare"), [(2, "r1"), (9, "r90")])
def test_an_adapter_is_not_starved_by_busy_ones(slots, rare):
    harness = Harness(slots)
    running = [harness.ask(name) for name in ("a40", "b40")]
    harness.step()
    waiting = harness.ask(rare)
    for _ in range(4):  # each gets a new request before its last one ends
        harness.ask("a40"), harness.ask("b40")
        if waiting in (left := harness.step()):
            return
        for key in running:
            harness.queue.release(key)
        running = list(left)
    pytest.fail("it still waits")


def test_a_large_adapter_is_uploaded_over_several_steps():
    harness = Harness(slots=2, lines=4 * STEP)
    key = harness.ask(f"a{2 * STEP + 5}")
    assert [key in harness.step() for _ in range(3)] == [False, False, True]
    assert [upload.lines for upload in harness.uploads] == [
        range(STEP),
        range(STEP, 2 * STEP),
        range(2 * STEP, 2 * STEP + 5),
    ]


@pytest.mark.parametrize("when", ["reading", "uploading", "running"])
def test_cancelling_frees_the_only_slot(when):
    harness = Harness(slots=1, lines=4 * STEP)
    name = f"a{2 * STEP}"
    harness.slow = {name} if when == "reading" else set()
    key = harness.ask(name, n=2)
    for _ in range(2 if when == "running" else 1):
        harness.step()
    harness.queue.abort(key, 0)
    assert harness.queue.choices == (when != "running")
    harness.queue.abort(key, None), harness.queue.release(key), harness.queue.release(key)
    harness.serve("b1")
    assert (harness.queue.use.loaded, harness.queue.choices) == ({"b1"}, 0)


@pytest.mark.parametrize("seed", range(20))
def test_adapters_in_use_never_share_a_slot_or_a_line_and_every_request_leaves(seed):
    draw, harness = random.Random(seed), Harness(slots=4)
    names, running, waiting = [f"{letter}{draw.randint(1, 100)}" for letter in "abcdefghij"], {}, set()
    for step in range(2000):
        if step < 300:
            waiting.update(harness.ask(draw.choice(names), draw.randint(0, 1)) for _ in range(draw.randint(0, 2)))
            harness.slow = set(draw.sample(names, 2))
        else:
            harness.slow = set()
        if waiting and draw.random() < 0.1:
            harness.queue.abort(cancelled := draw.choice(sorted(waiting)), None)
            waiting.remove(cancelled)
        before, left = set(running.values()), harness.step()
        assert not {each.slot for each in before} & {upload.slot for upload in harness.queue.uploads}
        running, waiting = running | left, waiting - left.keys()
        placed = {upload.slot: range(upload.base, upload.base + upload.packed.lines) for upload in harness.uploads}
        lines = [line for each in set(running.values()) for line in placed[each.slot]]
        assert len(lines) == len(set(lines)) == sum(int(each.version.name[1:]) for each in set(running.values()))
        assert max(lines, default=0) < 100
        for key in [key for key in running if draw.random() < 0.4]:
            harness.queue.release(key)
            del running[key]
        if step >= 300 and not waiting:
            break
    assert (waiting, harness.queue.choices) == (set(), 0)
