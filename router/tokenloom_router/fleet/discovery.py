"""Follows the addresses behind a name, such as the pods of a headless Service."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator

from tokenloom.serving.ports import join_address

log = logging.getLogger(__name__)

DNS_SCHEME = "dns:///"


def split_address(target: str) -> tuple[str, int]:
    host, _, port = target.removeprefix(DNS_SCHEME).rpartition(":")
    return host.strip("[]"), int(port)


async def follow_name(target: str, interval: float) -> AsyncIterator[list[str] | None]:
    """The addresses, again and again. None is no answer: a Service with no ready pod, or a resolver that is down."""
    (host, port), failing = split_address(target), False
    while True:
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if not failing:
                log.warning("cannot resolve %s: %s", host, error)
            failing = True
            yield None
        else:
            # A pod with an address of each family is still one worker.
            found = [entry for entry in found if entry[0] == socket.AF_INET] or found
            failing = False
            yield sorted({join_address(str(entry[4][0]), port) for entry in found})
        await asyncio.sleep(interval)
