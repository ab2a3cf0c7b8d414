"""How much CPU time one request's grammar may take. It decides when a token comes, and never which."""

import time

SLOW = 0.01  # seconds; after a call that took longer, the request's masks are made between its steps
_FREE = 0.0005  # of each call is not counted against the share; an ordinary mask takes less
_SHARE = 0.25  # of one core, while other requests run
_BURST = 0.05
_LIMIT, _LIMIT_PER_TOKEN = 5.0, 0.02


class MaskBudget:
    """All choices of a request draw on one."""

    def __init__(self) -> None:
        self.used = 0.0
        self.tokens = 0  # that its grammar has passed
        self.slow = False  # whether its latest mask was
        self._credit, self._refilled_at, self._contended = _BURST, time.monotonic(), False

    @property
    def overdrawn(self) -> bool:
        """Whether it must rest."""
        return self._contended and self._credit < 0

    @property
    def excess(self) -> str | None:
        """Why the request must end, if it must."""
        if self.used <= _LIMIT + _LIMIT_PER_TOKEN * self.tokens:
            return None
        return (
            f"the grammar is too slow to enforce: it took {self.used:.1f} s of CPU time for {self.tokens} tokens, and "
            f"may take {_LIMIT:g} s plus {1000 * _LIMIT_PER_TOKEN:g} ms a token; make it less ambiguous, or match "
            "whole words with regular expressions"
        )

    def charge(self, seconds: float) -> None:
        self.used += seconds
        self._credit -= max(seconds - _FREE, 0)

    def refill(self, contended: bool) -> None:
        """With no other request running, its time is free."""
        now, self._contended = time.monotonic(), contended
        self._credit = min(self._credit + _SHARE * (now - self._refilled_at), _BURST) if contended else _BURST
        self._refilled_at = now
