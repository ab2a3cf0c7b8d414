"""The `--output` of `tokenloom generate --input`, which a run that was interrupted goes on with."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tokenloom.errors import StartupError

Row = dict[str, Any]


def stored_rows(file: str | None) -> list[Row]:
    """Without a last line that was cut off."""
    if not file or not Path(file).is_file():
        return []
    *lines, cut = Path(file).read_bytes().split(b"\n")
    with contextlib.suppress(ValueError):
        rows = [*map(json.loads, lines)]
        if all(isinstance(row, dict) for row in rows) and cut[:1] in (b"", b"{"):
            return rows
    raise foreign(file)


def foreign(file: str | None) -> StartupError:
    return StartupError(f"--output is {file!r}, which holds other things than answers to --input; name a new file")


class AnswerFile:
    """Prints rows as JSON Lines, to the file's end or to standard output, under a progress bar on a terminal."""

    def __init__(self, file: str | None, total: int, done: int) -> None:
        self._file, self._console = file, Console(stderr=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._bar = Progress(
            *columns, console=self._console, redirect_stdout=False, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task("prompts", total=total, completed=done)
        self._stream = sys.stdout.buffer
        self._failed = self._tokens = 0

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            if self._file:
                try:
                    self._stream = held.enter_context(open(self._file, "a+b"))
                except OSError as error:
                    raise StartupError(
                        f"--output is {self._file!r}, which cannot be written: {error.strerror}"
                    ) from None
                self._stream.seek(0)
                self._stream.truncate(self._stream.read().rfind(b"\n") + 1)
            held.enter_context(self._bar)
            yield

    def count(self, tokens: int, failed: bool) -> None:
        self._tokens, self._failed = self._tokens + tokens, self._failed + failed
        speed = self._tokens / max(self._bar.tasks[0].elapsed or 0, 1e-3)
        failures = f", {self._failed} failed" if self._failed else ""
        self._bar.update(self._task, advance=1, description=f"prompts{failures}, {speed:.0f} tokens/s")

    def write(self, row: Row) -> None:
        line = json.dumps(row, ensure_ascii=False)
        if not self._file and self._console.is_terminal and sys.stdout.isatty():  # it passes above the bar
            self._console.out(line, highlight=False)
        else:
            self._stream.write(f"{line}\n".encode(errors="replace"))  # UTF-8, whatever the locale
            self._stream.flush()
