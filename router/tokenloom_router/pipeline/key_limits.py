"""Each API key's limits on concurrent choices and on tokens per minute, within this router."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator

from tokenloom.errors import ResourceExhaustedError
from tokenloom_router.keys import Tenant

_RETRY_SECONDS = 1.0
_MINUTE = 60.0


class KeyLimits:
    """Tokens come from a bucket that holds a minute's worth. A running answer may overdraw it, and is never cut."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._choices: Counter[str] = Counter()  # in progress, by tenant
        self._spent: dict[str, tuple[float, float]] = {}  # the tokens that each tenant's bucket lacked, and when

    @contextlib.contextmanager
    def admit(self, tenant: Tenant, choices: int) -> Iterator[None]:
        held, most = self._choices[tenant.name], tenant.max_choices
        if most and choices > most:
            raise ResourceExhaustedError(f"n is {choices}, but this API key may have only {most} choices in progress")
        if most and held + choices > most:
            raise ResourceExhaustedError(
                f"this API key has {held} of its {most} choices in progress; retry in {_RETRY_SECONDS:g} s",
                _RETRY_SECONDS,
            )
        self.check_tokens(tenant)
        self._choices[tenant.name] += choices
        try:
            yield
        finally:
            self._choices[tenant.name] -= choices

    def check_tokens(self, tenant: Tenant) -> None:
        if (most := tenant.tokens_per_minute) and (owed := self._missing(tenant.name, most) - most) > 0:
            wait = round(owed * _MINUTE / most + 0.1, 1)
            raise ResourceExhaustedError(
                f"this API key has used its {most} tokens per minute; retry in {wait:g} s", wait
            )

    def spend(self, tenant: Tenant, tokens: int) -> None:
        if most := tenant.tokens_per_minute:
            self._spent[tenant.name] = self._missing(tenant.name, most) + tokens, self._clock()

    def _missing(self, name: str, tokens_per_minute: int) -> float:
        """How far the bucket is from full."""
        tokens, then = self._spent.get(name, (0.0, 0.0))
        return max(tokens - (self._clock() - then) * tokens_per_minute / _MINUTE, 0.0)
