"""The `--output` of `tokenloom generate --input`, which a run that was interrupted goes on with."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tokenloom.cli.asking import note
from tokenloom.errors import StartupError

Row = dict[str, Any]

_ROW_STARTS = (b'{"id": ', b'{"custom_id": ', b'{"prompt": ', b'{"messages": ')
_REPORT_SECONDS = 30.0  # between lines of progress, where there is no terminal for a bar


def stored_rows(file: str | None) -> list[Row]:
    """Without a last line that was cut off."""
    if not file or not Path(file).is_file():
        return []
    with contextlib.suppress(ValueError):
        rows = [json.loads(line) for line in _without_cut_line(Path(file).read_bytes()).splitlines() if line.strip()]
        if all(isinstance(row, dict) for row in rows):
            return rows
    raise foreign(file)


def _without_cut_line(content: bytes) -> bytes:
    """A last line counts as cut only if it starts like an answer and is not whole. Any other may be someone's data."""
    whole, line_break, last = content.rpartition(b"\n")
    if any(last[: len(start)] == start[: len(last)] for start in _ROW_STARTS):
        try:
            json.loads(last)
        except ValueError:
            return whole + line_break
    return content


def foreign(file: str | None) -> StartupError:
    return StartupError(f"--output is {file!r}, which holds other things than answers to --input; name a new file")


class AnswerFile:
    """Prints rows as JSON Lines, to the file's end or to standard output, and shows the progress."""

    def __init__(self, file: str | None, total: int, done: int) -> None:
        self._file, self._console = file, Console(stderr=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._bar = Progress(
            *columns, console=self._console, redirect_stdout=False, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task("prompts", total=total, completed=done)
        self._stream = sys.stdout.buffer
        self._failed = self._tokens = 0
        self._reported = 0.0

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
                self._stream.truncate(len(kept := _without_cut_line(self._stream.read())))
                if kept and not kept.endswith(b"\n"):
                    self._stream.write(b"\n")
            if self._bar.tasks[0].completed:
                note(f"{self._file} already has {self._share()} answers, which are not asked for again")
            held.enter_context(self._bar)
            yield

    def count(self, tokens: int, failed: bool) -> None:
        self._tokens, self._failed = self._tokens + tokens, self._failed + failed
        elapsed = max(self._bar.tasks[0].elapsed or 0, 1e-3)
        failures = f", {self._failed} failed" if self._failed else ""
        description = f"prompts{failures}, {self._tokens / elapsed:.0f} tokens/s"
        self._bar.update(self._task, advance=1, description=description)
        if not self._console.is_terminal and elapsed >= self._reported + _REPORT_SECONDS:
            self._reported = elapsed
            note(f"{self._share()} {description}")

    def _share(self) -> str:
        return f"{self._bar.tasks[0].completed:.0f} of {self._bar.tasks[0].total:.0f}"

    def write(self, row: Row) -> None:
        line = json.dumps(row, ensure_ascii=False)
        if not self._file and self._console.is_terminal and sys.stdout.isatty():  # it passes above the bar
            self._console.out(line, highlight=False)
        else:
            self._stream.write(f"{line}\n".encode(errors="replace"))  # UTF-8, whatever the locale
            self._stream.flush()
