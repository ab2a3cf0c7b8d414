"""Holds requests until their adapter is on the device, and decides which adapters are.

An adapter is in use from when one of its requests leaves this queue until that ends, preempted or not. Requests whose
adapter is there pass those that wait. But once the first in line lacks room, enough adapters take no later request.
"""

import bisect
import itertools
from collections import OrderedDict, abc
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from tokenloom.errors import TokenloomError
from tokenloom.protocol.tokens import AdapterUse, AdapterVersion, TokenRequest
from tokenloom_worker.ops.adapter_line import LINE_BYTES
from tokenloom_worker.scheduling.plan import Adaptation, AdapterTraits, Guide, TowerEdits

_LINES_PER_STEP = (16 << 20) // LINE_BYTES  # so that a large adapter does not hold running streams up
_READ_AHEAD = 8  # adapters


class StaleAdapterError(TokenloomError):
    """This worker's files are not those of the version that was asked for."""


@dataclass(frozen=True, eq=False)
class Packed:
    """An adapter as the ranks will hold it."""

    traits: AdapterTraits
    lines: int  # on the rank that needs the most
    nbytes: int
    ranks: abc.Sequence[tuple[Any, Any]] = field(repr=False)  # for each, arrays of its words and its entries
    tower: TowerEdits | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Upload:
    packed: Packed
    slot: int
    base: int  # its first line in the pool
    lines: range  # of its own


class AdapterSource(Protocol):
    def prepare(self, wanted: abc.Sequence[AdapterVersion]) -> abc.Mapping[AdapterVersion, Packed | TokenloomError]:
        """Works on these. Returns at once, with those that are done."""

    def wait(self, seconds: float) -> None: ...


@dataclass(eq=False)
class _Resident:
    adaptation: Adaptation
    lines: range
    unsent: Packed | None
    sent: int = 0  # lines
    users: int = 0


@dataclass(frozen=True)
class Held:
    rank: tuple[int, int]  # priority and arrival
    key: int
    adapter: AdapterVersion
    request: TokenRequest
    guides: abc.Mapping[int, Guide] | None = None


class AdapterQueue:
    def __init__(self, slots: int, lines: int, source: AdapterSource) -> None:
        self.source = source
        self.choices = 0  # that wait
        self.uploads: list[Upload] = []  # these two of the last `advance`
        self.evicted: list[AdapterVersion] = []
        self.use = AdapterUse(slots)  # replaced, never changed, so any thread may read it
        self._lines = lines
        self._free_slots = list(reversed(range(slots)))
        self._residents: OrderedDict[AdapterVersion, _Resident] = OrderedDict()  # least recently used first
        self._held: list[Held] = []  # in order of rank
        self._users: dict[int, AdapterVersion] = {}  # by key
        self._draining: set[AdapterVersion] = set()
        self._loads = self._evictions = 0
        self._changed = False

    def add(self, held: Held) -> None:
        bisect.insort(self._held, held, key=lambda each: each.rank)
        self.choices += len(held.request.choices)

    def abort(self, key: int, choice: int | None) -> None:
        for index, held in enumerate(self._held):
            if held.key == key:
                left = {each: tokens for each, tokens in held.request.choices.items() if choice not in (None, each)}
                self.choices -= len(held.request.choices) - len(left)
                self._held[index : index + 1] = [replace(held, request=replace(held.request, choices=left))] * bool(
                    left
                )
                self._changed = True
                return

    def release(self, key: int) -> None:
        """For every request that ends."""
        if (version := self._users.pop(key, None)) is not None:
            self._residents[version].users -= 1
            self._residents.move_to_end(version)
            self._changed = True

    def advance(self) -> list[tuple[Held, Adaptation | TokenloomError]]:
        """The requests that leave. They can run once the `uploads` have been queued on the device."""
        self.uploads, self.evicted = [], []
        if not self._held and not self._changed:
            return []
        wanted = dict.fromkeys(held.adapter for held in self._held)
        for version in [version for version, each in self._residents.items() if each.unsent and version not in wanted]:
            self._evict(version)
        ready = self.source.prepare([each for each in wanted if each not in self._residents][:_READ_AHEAD])
        left: list[tuple[Held, Adaptation | TokenloomError]] = []
        kept, blocked = [], False
        for held in self._held:
            version, found = held.adapter, ready.get(held.adapter)
            if isinstance(found, TokenloomError):
                left.append((held, found))
                continue
            if found and not blocked and version not in self._residents:
                blocked = not self._place(version, found, wanted)
            resident = self._residents.get(version)
            if resident and self._send(resident) and not (blocked and version in self._draining):
                resident.users += 1
                self._users[held.key] = version
                left.append((held, resident.adaptation))
            else:
                kept.append(held)
        if not blocked:
            self._draining = set()
        self._held, self._changed = kept, bool(left)  # the source has yet to hear that those want nothing more
        self.choices -= sum(len(held.request.choices) for held, _ in left)
        self._report()
        return left

    def _place(self, version: AdapterVersion, packed: Packed, wanted: abc.Container[AdapterVersion]) -> bool:
        busy = {each for each, resident in self._residents.items() if resident.users or resident.unsent}
        if self._room(busy, packed.lines) is None:
            # The set only grows while anyone lacks room, so the first in line gets some in the end.
            for victim in sorted(busy, key=lambda each: (self._residents[each].users, each.name)):
                if self._room(busy - self._draining, packed.lines) is None:
                    self._draining.add(victim)
            return False
        idle = sorted((each for each in self._residents if each not in busy), key=wanted.__contains__)
        while (base := self._room(self._residents, packed.lines)) is None:
            self._evict(idle.pop(0))
        adaptation = Adaptation(version, self._free_slots.pop(), packed.traits, packed.tower)
        self._residents[version] = _Resident(adaptation, range(base, base + packed.lines), packed)
        self._draining = set()
        return True

    def _room(self, staying: abc.Collection[AdapterVersion], lines: int) -> int | None:
        """The first gap that long, if there is a slot too."""
        if len(staying) == self.use.slots:
            return None
        taken = sorted((self._residents[each].lines for each in staying), key=lambda extent: extent.start)
        gaps = itertools.pairwise([range(0), *taken, range(self._lines, self._lines)])
        return next((before.stop for before, after in gaps if after.start - before.stop >= lines), None)

    def _evict(self, version: AdapterVersion) -> None:
        self._free_slots.append(self._residents.pop(version).adaptation.slot)
        self.evicted.append(version)
        self._evictions += 1

    def _send(self, resident: _Resident) -> bool:
        """As much as this step allows. Says whether all of it is on its way."""
        if packed := resident.unsent:
            lines = range(resident.sent, packed.lines)[
                : _LINES_PER_STEP - sum(len(each.lines) for each in self.uploads)
            ]
            if lines:
                self.uploads.append(Upload(packed, resident.adaptation.slot, resident.lines.start, lines))
                resident.sent = lines.stop
            if resident.sent == packed.lines:
                resident.unsent = None
                self._loads += 1
        return resident.unsent is None

    def _report(self) -> None:
        residents = self._residents.items()
        self.use = AdapterUse(
            self.use.slots,
            loaded=frozenset(version.name for version, resident in residents if not resident.unsent),
            running=frozenset(version.name for version, resident in residents if resident.users),
            waiting=frozenset(held.adapter.name for held in self._held),
            device_bytes=sum(len(resident.lines) for _, resident in residents) * LINE_BYTES,
            loads=self._loads,
            evictions=self._evictions,
        )
