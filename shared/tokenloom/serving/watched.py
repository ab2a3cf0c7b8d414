"""Settings in files that may change while a server runs."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from tokenloom.errors import StartupError
from tokenloom.tls import read_file

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.5


class Watched(Generic[T]):
    """`value` is what `load` last made of the files. Unusable ones stop a start, and later only set `failing`."""

    def __init__(
        self, name: str, paths: Iterable[str | None], load: Callable[[], T], salvage: Callable[[T], T] | None = None
    ) -> None:
        """When `load` fails, `salvage` makes the next value from the last one and what is usable in the files."""
        self.name = name
        self.failing = False
        self._paths = [path for path in paths if path]
        self._load = load
        self._salvage = salvage
        self._tried = self._contents()
        self.value = load()

    async def follow(self) -> None:
        """Compares contents, since Kubernetes replaces a mounted secret by swapping a link further up its path."""
        seen = self._tried
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            before, seen = seen, await asyncio.to_thread(self._contents)
            if seen != before or seen == self._tried:  # files that are still changing may be half written
                continue
            self._tried = seen
            try:
                self.value, self.failing = await asyncio.to_thread(self._load), False
                log.info("read %s again", ", ".join(self._paths))
            except StartupError as error:
                if self._salvage:
                    self.value = await asyncio.to_thread(self._salvage, self.value)
                self.failing = True
                log.error(
                    "%s; only %s is in use", error, "what can be read" if self._salvage else "the last good version"
                )

    def _contents(self) -> list[bytes] | str:
        try:
            return [read_file(path) for path in self._paths]
        except StartupError as error:
            return str(error)
