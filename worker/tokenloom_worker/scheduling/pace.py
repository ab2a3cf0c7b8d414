"""What a step costs on this machine, learned from the steps so far. It decides speed alone, never an answer."""

import sys
from collections.abc import Sequence

from tokenloom_worker.scheduling.plan import InFlight, Slice

_LEAST_PROMPT_ROWS = 8
# Streams' contexts grow and change, so after this many steps with drafts, or with paced prompts, comes a plain one.
_DRAFTED_STEPS, _PROMPT_STEPS = 64, 24
_KEPT_STEPS = 128
_CPU_STRETCH, _CPU_STREAMS = 2.25, 8  # what suits a GPU has not been measured


class _Mean:
    """Of recent amounts for each row."""

    def __init__(self) -> None:
        self._seconds = self._rows = 0.0

    def add(self, seconds: float, rows: float, keep: float) -> None:
        self._seconds, self._rows = keep * self._seconds + seconds, keep * self._rows + rows

    def get(self, default: float) -> float:
        return self._seconds / self._rows if self._rows else default


class Pace:
    """A step takes what its streams need for a token each, and a price for each further row."""

    def __init__(self, stretch: float = 0, for_streams: int = sys.maxsize) -> None:
        """Prompts may make a step `stretch` times as long; 0 for no limit.

        Beside more than `for_streams` streams, their time grows in proportion. Streams end all the time on so busy a
        worker, and with a fixed share the prompts that replace them would queue up.
        """
        self.stretch, self._for_streams = stretch, for_streams
        self._plain: dict[int, float] = {}  # seconds, by the number of streams
        self._prompt, self._draft = _Mean(), _Mean()
        self._timed_at: dict[int, int] = {}  # in which step
        self._steps = self._drafted_steps = self._prompt_steps = 0

    @classmethod
    def default(cls, on_host: bool) -> "Pace":
        return cls(_CPU_STRETCH, _CPU_STREAMS) if on_host else cls()

    @property
    def is_known(self) -> bool:
        return bool(self._plain) and self._drafted_steps < _DRAFTED_STEPS

    def plain(self, streams: int) -> float:
        if streams in self._plain:
            return self._plain[streams]
        nearest = min(self._plain, key=lambda known: abs(known - streams))
        seconds = self._plain[nearest]
        return seconds + self._prompt.get(0) * (streams - nearest) if nearest < streams else seconds

    def draft_row(self, streams: int) -> float:
        return self._draft.get(self._prompt_row(streams))

    def prompt_rows(self, streams: int) -> int:
        """How many fit beside these streams."""
        if not self.stretch:
            return sys.maxsize
        if not self._plain or self._prompt_steps >= _PROMPT_STEPS:
            return 0
        seconds = (self.stretch - 1) * self.plain(streams) * max(streams / self._for_streams, 1)
        return max(_LEAST_PROMPT_ROWS, int(seconds / self._prompt_row(streams)))

    def observe(self, slices: Sequence[Slice], seconds: float) -> None:
        lengths = [1 if type(piece.tokens) is InFlight else piece.length for piece in slices]
        streams, drafts = lengths.count(1), sum([len(piece.draft_tokens) for piece in slices if piece.draft_tokens])
        prompt_rows = sum(lengths) - streams
        self._steps += 1
        if not prompt_rows and not drafts:
            for count in [count for count, step in self._timed_at.items() if step < self._steps - _KEPT_STEPS]:
                del self._plain[count], self._timed_at[count]
            self._timed_at[streams] = self._steps
            # Other work only ever adds time, so a rise is doubted, unless the figure is old.
            before = seconds if self._prompt_steps >= _PROMPT_STEPS else self._plain.get(streams, seconds)
            self._plain[streams] = before + (min(seconds, 2 * before) - before) * (0.5 if seconds < before else 0.2)
            self._drafted_steps = self._prompt_steps = 0
            self._draft.add(0.05 * self._prompt_row(streams), 0.05, 0.99)  # or one slow step could end all drafting
        elif not streams:
            if prompt_rows >= 4 * _LEAST_PROMPT_ROWS:  # else it is mostly the price of a step
                self._prompt.add(seconds / prompt_rows, 1, 0.5)
        elif self._plain:
            plain = self.plain(streams)
            extra = max(seconds - plain, 0.02 * plain)
            if drafts:
                self._drafted_steps += 1
                self._draft.add(min(extra, plain / 2 + 2 * drafts * self.draft_row(streams)), drafts, 0.9)
            else:
                self._prompt_steps += 1
                self._prompt.add(min(extra / prompt_rows, 2 * self._prompt_row(streams)), 1, 0.7)

    def _prompt_row(self, streams: int) -> float:
        return self._prompt.get(self.plain(streams) / (streams + 4))
