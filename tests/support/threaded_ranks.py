"""Two tensor-parallel ranks as threads of this process, which start far sooner than processes do."""

import contextlib
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import torch

from tokenloom.config.engine import EngineOptions
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.models.fallback import loader
from tokenloom_worker.parallel.peers import Peers
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.parallel.world import Links, World
from tokenloom_worker.runner.relay import follow
from tokenloom_worker.startup import engine as startup
from tokenloom_worker.startup.stage import load_stage


class ThreadWorld(World):
    def __init__(self, rank, inboxes, steps):
        super().__init__(Split(2, 1, rank, launched=True), lost=print, stop=print)
        self._inboxes, self._steps = inboxes, steps

    def join(self):
        pass

    def collect(self, value):
        self._inboxes[1 - self.split.rank].put(value)
        return [value, self._inboxes[self.split.rank].get(timeout=60)][:: -1 if self.split.rank else 1]

    def link(self, place, ordered):
        return Links(control=self, peers=ThreadPeers(self, 2, ordered))

    def send_arrays(self, arrays, ranks):
        self._steps.put([array.ravel() for array in arrays])

    def send(self, tensor, rank):
        self._inboxes[rank].put(tensor)

    def receive(self, into, rank):
        return lambda: into.copy_(self._inboxes[self.split.rank].get(timeout=60))

    def receive_arrays(self, dtypes, rank):
        return self._steps.get() or sys.exit()


@dataclass(frozen=True)
class ThreadPeers(Peers):
    def sum(self, x):
        return self._collect(x).sum(0)

    def broadcast(self, x):
        x.copy_(self._collect(x)[0])

    def _collect(self, x):
        return torch.stack(self.group.collect(x.clone()))


@contextlib.contextmanager
def two_ranks(model, **options):
    settings = {"device": "cpu", "kv_cache_memory": 16 << 20, "threads": 1, "tensor_parallel_size": 2}
    settings["max_image_pixels"] = 1 << 18  # as in `engine_for`
    options, inboxes, steps = (
        EngineOptions(str(model), **settings | options),
        [queue.Queue(), queue.Queue()],
        queue.Queue(),
    )
    first, second = (ThreadWorld(rank, inboxes, steps) for rank in range(2))

    def run_second():
        follow(load_stage(options, find_model(options, second.split), second, 1, lambda *_: None).stage, print)

    def read_in_turn(*arguments):  # transformers patches itself while it loads
        with lock:
            return read_module(*arguments)

    lock, read_module = threading.Lock(), loader.read_module
    with mock.patch.object(loader, "read_module", read_in_turn), ThreadPoolExecutor(1) as pool:
        pool.submit(run_second)
        try:
            yield startup._start(options, first, 1, lambda *_: None)
        finally:
            steps.put(None)
