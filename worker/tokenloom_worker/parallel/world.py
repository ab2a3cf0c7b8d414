"""Joins a worker's ranks through torch.distributed, and ends them all when one is lost."""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from tokenloom.errors import StartupError
from tokenloom.protocol.transport import LOOPBACK
from tokenloom_worker.parallel.channel import Channel
from tokenloom_worker.parallel.children import Children
from tokenloom_worker.parallel.heartbeat import STOP, Heartbeat
from tokenloom_worker.parallel.peers import Peers
from tokenloom_worker.parallel.split import Split

T = TypeVar("T")

FIRST_STEPS_SECONDS = 120.0  # at least
_JOIN_TIMEOUT = timedelta(minutes=3)
_NO_TIMEOUT = timedelta(days=3650)  # an idle worker's ranks wait for the next step; the heartbeat finds the dead
_DEVICE_TIMEOUT = timedelta(days=1)  # --step-timeout ends a stuck worker in better order than NCCL does


@dataclass(frozen=True)
class Links:
    """What a rank computes with. Each is None where the split has no use for it."""

    control: Channel | None = None  # between hosts: steps from rank 0, and results to it
    pipe: Channel | None = None  # between devices: activations to the next stage
    peers: Peers | None = None


class World:
    """With one rank it does nothing, and torch.distributed stays unused."""

    def __init__(self, split: Split, lost: Callable[[str], None], stop: Callable[[], None]) -> None:
        """Other threads call `lost` with the reason why the worker cannot go on, and `stop` to have it end in order."""
        self.split = split
        self._lost, self._stop = lost, stop
        self._children: Children | None = None
        self._heartbeat: Heartbeat | None = None
        self._control: Channel | None = None
        self._first_end = threading.Lock()  # never released
        self._explained = threading.Event()
        self._reason = ""
        self._stopping = False

    def start(self, children: Children) -> None:
        """Starts the other ranks on this machine, and joins them. They listen on loopback alone."""
        interface = socket.if_nameindex()[0][1]
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, interface)
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            *(LOOPBACK, port, self.split.ranks, True, _JOIN_TIMEOUT),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._children = children
        children.start(self.split.ranks, port, self._hear)
        self.join(store)

    def join(self, store: dist.Store | None = None) -> None:
        """Without a store, torchrun's variables say where to meet."""
        try:
            store = store or next(dist.rendezvous("env://", timeout=_JOIN_TIMEOUT))[0]
            # torchrun keeps its store when it restarts the ranks.
            store = dist.PrefixStore(f"tokenloom{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)
            split = self.split
            dist.init_process_group("gloo", None, _JOIN_TIMEOUT, split.ranks, split.rank, store)
            self._heartbeat = Heartbeat(split, self._hear)
            # A step is four tensors, and the pipeline holds a step for each stage.
            self._control = Channel(dist.new_group(timeout=_NO_TIMEOUT), 4 * (split.stages + 1))
        except (RuntimeError, ValueError) as error:
            raise StartupError(f"the ranks could not meet: {str(error).splitlines()[0]}") from None

    def collect(self, value: T) -> list[T]:
        """Every rank's value, in order of rank. It travels as JSON."""
        if self._control is None:
            return [value]
        control, others = self._control, range(1, self.split.ranks)

        def send(content: object, ranks: range) -> None:
            control.send_arrays([np.frombuffer(json.dumps(content).encode(), np.uint8)], ranks)

        def receive(rank: int) -> Any:
            return json.loads(control.receive_arrays([np.uint8], rank)[0].tobytes())

        if self.split.rank:
            send(value, range(1))
            return list(receive(0))
        values = [value, *map(receive, others)]
        send(values, others)
        return values

    def link(self, place: torch.device, ordered: bool) -> Links:
        split = self.split
        if split.ranks == 1:
            return Links()

        def group(ranks: range) -> Any:
            return dist.new_group(list(ranks), _DEVICE_TIMEOUT, dist.get_default_backend_for_device(place))

        # Every rank takes part in making every group.
        groups = [group(split.members(stage)) for stage in range(split.stages)] if split.shards > 1 else None
        pipe = Channel(group(range(split.ranks)), split.stages) if split.stages > 1 else None
        return Links(self._control, pipe, Peers(groups[split.stage], split.shards, ordered) if groups else None)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Tells the other ranks of a failure here. One that only follows from a lost rank gives way to its cause."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            reason = f"{str(error).partition(' GPU ')[0]} Lower --kv-cache-memory or --max-batch-tokens"
            self.leave(reason)
            raise StartupError(reason) from None
        except Exception as error:
            if isinstance(error, RuntimeError) and self._heartbeat and self._explained.wait(1.0):
                raise StartupError(self._reason) from None
            self.leave(str(error) or repr(error))
            raise

    @contextlib.contextmanager
    def first_steps(self, step_timeout: float) -> Iterator[None]:
        """They are the first use of the links between devices, and no step loop watches them yet."""
        seconds = max(step_timeout, FIRST_STEPS_SECONDS)
        advice = "; if ranks cannot reach each other, NCCL_DEBUG=INFO shows why" if self.split.ranks > 1 else ""
        timer = threading.Timer(seconds, self._hear, [f"the first steps have not ended after {seconds:g} s{advice}"])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def ask_to_stop(self) -> bool:
        """Has rank 0 drain the worker. False if the ranks have not met."""
        if self._heartbeat:
            self._heartbeat.say(STOP)
        return self._heartbeat is not None

    def leave(self, failure: str | None = None) -> None:
        """Tells the other ranks that this one is about to end, and why."""
        if self._first_end.acquire(blocking=False) and self._heartbeat:
            self._heartbeat.say_last(f"rank {self.split.rank}: {failure}" if failure else STOP)
        if self._children:
            self._children.kill()

    def _hear(self, note: str) -> None:
        if note == STOP:
            if not self._stopping:
                self._stopping = True
                self._stop()
        elif self._first_end.acquire(blocking=False):
            self._reason = note
            self._explained.set()
            self._lost(note)
            if self._children:
                self._children.kill()
