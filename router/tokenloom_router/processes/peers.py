"""The processes of one router, as one of them sees the others.

Each serves its own share of the connections, and has its own sessions with the workers. The first, the leader, has a
channel to each of the others, its followers, and passes on what they have to say to each other.
"""

import asyncio
import inspect
import socket
from functools import partial
from typing import Any

from tokenloom_router.processes.channel import Channel, Handler

PATIENCE = 20.0  # seconds, after which a silent process counts as frozen


class Peers:
    def __init__(self, number: int = 0, count: int = 1) -> None:
        """The leader's `number` is 0. By default there is no other."""
        self.number, self.count = number, count
        self._channels: list[Channel] = []
        self._handlers: dict[str, Handler] = {"gather": self.gather, "broadcast": self._pass_on}

    @property
    def is_leader(self) -> bool:
        return self.number == 0

    @property
    def leader(self) -> Channel:
        """For a follower."""
        return self._channels[0]

    def provide(self, topic: str, handler: Handler) -> None:
        """Before `connect`."""
        self._handlers[topic] = handler

    async def connect(self, other: socket.socket) -> Channel:
        """A follower connects to the leader, and the leader to each follower in the order of their numbers."""
        _, channel = await asyncio.get_running_loop().create_unix_connection(
            partial(Channel, self._handlers), sock=other
        )
        self._channels.append(channel)
        return channel

    async def gather(self, topic: str, *arguments: object) -> list[Any]:
        """Each process's answer, the leader's first."""
        if not self.is_leader:
            answers: list[Any] = await self.leader.ask("gather", topic, *arguments)
            return answers
        own = self._handlers[topic](*arguments)
        own = await own if inspect.isawaitable(own) else own
        return [own, *await asyncio.gather(*(channel.ask(topic, *arguments) for channel in self._channels))]

    def broadcast(self, topic: str, *arguments: object) -> None:
        """Calls the topic's handler in every other process."""
        for channel in self._channels:
            channel.tell("broadcast", self.number, topic, arguments)

    def _pass_on(self, sender: int, topic: str, arguments: tuple[object, ...]) -> None:
        for number, channel in enumerate(self._channels if self.is_leader else (), 1):
            if number != sender:
                channel.tell("broadcast", sender, topic, arguments)
        self._handlers[topic](*arguments)


class Consensus:
    """Something that holds for the router once it holds for each of its processes."""

    def __init__(self, peers: Peers, topic: str) -> None:
        self.change = asyncio.Event()  # set, and replaced, at each vote
        self._peers, self._topic = peers, topic
        self._votes = [False] * peers.count
        peers.provide(topic, self._count)

    @property
    def holds(self) -> bool:
        return all(self._votes)

    def vote(self, holds: bool) -> None:
        if holds != self._votes[self._peers.number]:
            self._peers.broadcast(self._topic, self._peers.number, holds)
            self._count(self._peers.number, holds)

    def _count(self, number: int, holds: bool) -> None:
        self._votes[number] = holds
        self.change.set()
        self.change = asyncio.Event()
