"""Shows how far the weights have loaded: a bar on a terminal, otherwise a log line now and then."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

log = logging.getLogger(__name__)

_LOG_EVERY = 5.0  # seconds


@contextlib.contextmanager
def loading_progress() -> Iterator[Callable[[int, int], None]]:
    if not sys.stderr.isatty():
        yield _logged()
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task("Loading weights")

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        # Shown only while tensors are read: the hub client draws its own bars before that.
        if done == total:
            bar.stop()
        elif not bar.live.is_started:
            bar.start()
            bar.console.show_cursor()  # a worker that is stopped now would leave it hidden

    try:
        yield update
    finally:
        bar.stop()


def _logged() -> Callable[[int, int], None]:
    due = 0.0

    def update(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LOG_EVERY
            log.info("loading weights: %d%%", 100 * done // total)

    return update
