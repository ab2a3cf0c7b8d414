"""Bounds the work that a router takes on, so that overload is refused at once and memory stays flat."""

import contextlib
from collections.abc import Iterator

from tokenloom.errors import ResourceExhaustedError, UnavailableError
from tokenloom.sizes import format_size
from tokenloom_router.fleet.fleet import Fleet

_RETRY_SECONDS = 1.0
_IMAGE_BYTES = 512 << 20


class Admission:
    """Admitted choices wait in their worker's queue, where priorities and the prefix cache are known."""

    def __init__(self, fleet: Fleet, max_queue: int, max_image_bytes: int | None = None) -> None:
        self.choices = 0
        self.closed = False
        self._fleet = fleet
        self._max_queue = max_queue
        self._image_bytes = 0
        self._max_image_bytes = _IMAGE_BYTES if max_image_bytes is None else max_image_bytes

    @contextlib.contextmanager
    def admit(self, choices: int, image_bytes: int = 0) -> Iterator[None]:
        if self.closed:
            raise UnavailableError("this router is shutting down")
        capacity = self._max_queue + sum(model.card.max_batch_size for model in self._fleet.ready.values())
        # An idle router takes any request, or one with a large `n` could never run.
        if self.choices and self.choices + choices > capacity:
            raise ResourceExhaustedError(
                f"the queue is full ({self.choices} of {capacity} choices in progress); retry in {_RETRY_SECONDS:g} s",
                _RETRY_SECONDS,
            )
        if image_bytes and self._image_bytes and self._image_bytes + image_bytes > self._max_image_bytes:
            raise ResourceExhaustedError(
                f"the queue is full of images ({format_size(self._image_bytes)} of "
                f"{format_size(self._max_image_bytes)} in progress); retry in {_RETRY_SECONDS:g} s",
                _RETRY_SECONDS,
            )
        self.choices += choices
        self._image_bytes += image_bytes
        try:
            yield
        finally:
            self.choices -= choices
            self._image_bytes -= image_bytes
