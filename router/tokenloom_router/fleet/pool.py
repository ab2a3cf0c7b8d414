"""The workers that hold one version of a model, and the choice among them.

Each worker has a bit, and a set of workers is an integer. So a choice takes a few ANDs, however many workers there are.
All that it rests on comes from the workers, so routers agree without talking, and a new one knows it all at once.
"""

import bisect
import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from tokenloom.protocol.images import PlacedImage
from tokenloom.protocol.prefixes import PREFIX_LENGTHS
from tokenloom.protocol.tokens import ModelCard, SlotDemand
from tokenloom_router.fleet.sharing import is_owed_slots

# What a warm worker is worth, in choices: it is taken until it is that much busier than the least busy one.
_TOKENS_PER_CHOICE = 192
_ADAPTER_CHOICES = 4.0
# A new conversation goes to no worker that has over this many times those of the emptiest, and one more.
_CONVERSATION_SPREAD = 1.1
# A worker gets this many batches. The rest stays in the router, for whichever worker has room first.
_DEPTH = 1.25


@dataclass(eq=False)
class Member:
    """What a choice needs to know of a worker. After a change to its counts, call `Pool.refresh`."""

    address: str
    number: int  # its place among this router's addresses
    card: ModelCard
    serves_adapters: bool = False
    since: float = 0.0  # by time.monotonic
    own: Counter[int] = field(default_factory=Counter)  # this router's unfinished choices, by priority
    others: Mapping[int, int] = field(default_factory=dict)  # those of other routers
    # The requests that may have to yield batch slots, counted: this router's, and those of other routers.
    own_demands: Counter[SlotDemand] = field(default_factory=Counter)
    other_demands: Counter[SlotDemand] = field(default_factory=Counter)
    suspects: int = 0
    bulk: int = 0  # this router's parts of large requests to embed or rerank
    kept_turns: int = 0  # conversations that will come back to it with a tool's result
    filters_tokens: bool = False  # an older worker would ignore allowed_token_ids and bad_words
    role: str = ""  # "prefill" or "decode"; anything else means both

    @property
    def depth(self) -> int:
        return math.ceil(self.card.max_batch_size * _DEPTH)

    def ahead_of(self, priority: float) -> int:
        """The choices that one of this priority would not overtake."""
        return sum(count for counts in (self.own, self.others) for each, count in counts.items() if each <= priority)

    def would_make_room(self, demand: SlotDemand) -> bool:
        """Whether a request would take slots from those that fill it: as more urgent, or as its fair share."""
        excess = self.ahead_of(demand.priority) - self.depth
        present = self.own_demands + self.other_demands
        return excess < 0 or is_owed_slots(demand, present, excess, self.card.max_batch_size)


@dataclass(frozen=True, slots=True, kw_only=True)
class Needs:
    """What a request asks of a worker."""

    context: int = 0
    images: Sequence[PlacedImage] = ()
    marks: Sequence[int] = ()
    previous_turn: int = 0  # the mark of its conversation before the last answer
    first_turn: bool = False  # of a conversation with tools
    adapter: str = ""
    filters_tokens: bool = False
    prefill: bool = False  # it asks for a prefill worker. Other requests get one only if no other worker suits.
    bulk: bool = False  # such parts fill at most half a batch, so that a single query always finds room
    demand: SlotDemand = field(default_factory=SlotDemand)
    avoid: Collection[Member] = ()
    resumed: bool = False  # its client is in mid-answer, so it does not wait for room
    # For a request that may be what kills workers: when it last lost one. Such requests always leave one worker free
    # of them, unless the only worker has started since.
    suspect_since: float | None = None
    isolated: bool = False  # it shares no worker with another suspect, so that the next crash shows which is to blame


class _Standing(NamedTuple):
    bit: int
    choices: int
    load: float  # in batches
    least_urgent: int


M = TypeVar("M", bound=Member)
K = TypeVar("K")


class Pool(Generic[M]):
    def __init__(self, policy: str = "cache-aware", on_room: Callable[[], None] = lambda: None) -> None:
        self.members: list[M] = []  # by number
        self.card: ModelCard  # with the largest limits among the members
        self._least: ModelCard  # with the limits that all members meet
        self.choices = self.capacity = 0
        self._policy = policy
        self._on_room = on_room
        self._standings: dict[Member, _Standing] = {}
        self._by_bit: dict[int, M] = {}
        self._by_number: list[int] = []  # bits
        self._by_address: list[int] = []  # the same, in an order that all routers have
        self._all = self._open = self._suspected = self._yielding = self._serving_adapters = self._prefilling = 0
        self._by_load: dict[float, int] = {}
        self._loads: list[float] = []  # its keys, sorted
        self._by_least_urgent: dict[int, int] = {}
        self._by_mark: dict[int, int] = {}
        self._by_adapter: dict[str, int] = {}
        self._turn = 0

    @property
    def has_room(self) -> bool:
        return bool(self._open & (self._all & ~self._prefilling or self._all))

    def add(self, member: M) -> None:
        bit = ~self._all & (self._all + 1)
        self._all |= bit
        self._serving_adapters |= bit * member.serves_adapters
        self._prefilling |= bit * (member.role == "prefill")
        self._by_bit[bit] = member
        self._enter(member, bit)
        self._reorder()
        self._on_room()

    def remove(self, member: M, marks: Iterable[int] = (), adapters: Iterable[str] = ()) -> None:
        """Takes all the marks and adapters that it has been noted to hold."""
        self.note_prefix_hashes(member, (), marks)
        self.note_adapters(member, (), adapters)
        bit = self._leave(member)
        self._all &= ~bit
        self._serving_adapters &= ~bit
        self._prefilling &= ~bit
        del self._by_bit[bit]
        self._reorder()

    def refresh(self, member: M) -> None:
        before, suspected = self.choices, self._suspected
        self._enter(member, self._leave(member))
        if self.choices < before or self._suspected < suspected:
            self._on_room()

    def note_prefix_hashes(self, member: M, added: Iterable[int], dropped: Iterable[int]) -> None:
        _note(self._by_mark, self._standings[member].bit, added, dropped)

    def note_adapters(self, member: M, added: Iterable[str], dropped: Iterable[str]) -> None:
        _note(self._by_adapter, self._standings[member].bit, added, dropped)

    def suits(self, needs: Needs) -> bool:
        """Whether any member could take the request, now or once it has room."""
        return bool(self._suitable(needs))

    def choose(self, needs: Needs) -> tuple[M, str] | None:
        """A member and the reason for it, or None if the request has to wait."""
        suitable = self._suitable(needs) & ~self._kept_from(needs)
        if needs.bulk:
            suitable &= sum(bit for bit, each in self._by_bit.items() if 2 * each.bulk < each.card.max_batch_size)
        able = suitable & self._open or (suitable if needs.resumed else self._making_room(suitable, needs.demand))
        if not able:
            return None
        if self._policy == "round-robin":
            place = _find(self._by_number, self._turn, able)
            self._turn = place + 1
            return self._by_bit[self._by_number[place]], "turn"
        if self._policy == "cache-aware":
            able = self._for_conversation(able, needs)
        least, chosen = self._least_loaded(able, math.inf)
        if self._policy == "least-loaded" or not (needs.marks or needs.adapter):
            return self._by_bit[self._by_number[_find(self._by_number, 0, chosen)]], "load"

        holders = self._holders(needs.marks)
        loaded = self._by_adapter.get(needs.adapter, 0)
        cost, batch = least, self.capacity / len(self.members)
        full = 1.0 if least < 1 else math.inf  # nothing is worth a wait while another worker has a free seat
        for warm, worth in _offers(holders, loaded, able):
            load, found = self._least_loaded(warm, min(full, cost + worth / batch + 1e-9))
            if found:
                cost, chosen = load - worth / batch, found
        # Among equals, the first part of the prompt that nobody holds decides, which spreads new prefixes.
        key = (
            needs.marks[min(len(holders), len(needs.marks) - 1)] if needs.marks else zlib.crc32(needs.adapter.encode())
        )
        bit = self._by_address[_find(self._by_address, key, chosen)]
        if holders:
            return self._by_bit[bit], "prefix" if bit & holders[-1] else "spill"
        return self._by_bit[bit], "adapter" if bit & loaded else "spill" if loaded else "load"

    def _for_conversation(self, able: int, needs: Needs) -> int:
        """A turn goes where the last one is kept. New conversations spread out, whatever prefix they share.

        Neither is worth a wait while another worker has a free place in its batch.
        """
        if not (needs.previous_turn or needs.first_turn):
            return able
        free = sum(bits for load, bits in self._by_load.items() if load < 1) & able or able
        if needs.previous_turn:
            return self._by_mark.get(needs.previous_turn, 0) & free or able
        standings = self._standings.items()
        counts = {each.bit: member.kept_turns + each.choices for member, each in standings if each.bit & free}
        most = _CONVERSATION_SPREAD * min(counts.values()) + 1
        return sum(bit for bit, count in counts.items() if count <= most)

    def _suitable(self, needs: Needs) -> int:
        suitable = self._serving_adapters if needs.adapter else self._all
        if not suitable or (
            needs.suspect_since and len(self.members) == 1 and self.members[0].since < needs.suspect_since
        ):
            return 0
        if not _fits(self._least, needs):
            suitable &= sum(bit for bit, member in self._by_bit.items() if _fits(member.card, needs))
        if needs.filters_tokens:
            suitable &= sum(bit for bit, member in self._by_bit.items() if member.filters_tokens)
        for member in needs.avoid:
            if standing := self._standings.get(member):
                suitable &= ~standing.bit
        return suitable & self._prefilling if needs.prefill else suitable & ~self._prefilling or suitable

    def _kept_from(self, needs: Needs) -> int:
        """Those that a suspect has to keep off for now."""
        if needs.suspect_since is None:
            return 0
        clean = self._all & ~self._suspected
        last = clean if clean.bit_count() == 1 and len(self.members) > 1 else 0
        return last | (self._suspected if needs.isolated else 0)

    def _making_room(self, among: int, demand: SlotDemand) -> int:
        less_urgent = sum(bits for priority, bits in self._by_least_urgent.items() if priority > demand.priority)
        among &= less_urgent | self._yielding
        members = self._by_bit.items() if among else ()
        return sum(bit for bit, member in members if bit & among and member.would_make_room(demand))

    def _least_loaded(self, among: int, below: float) -> tuple[float, int]:
        for load in self._loads:
            if load >= below:
                break
            if found := self._by_load[load] & among:
                return load, found
        return below, 0

    def _holders(self, marks: Sequence[int]) -> list[int]:
        """Who holds each prefix, as far as anyone does."""
        holders, left = [], self._all
        for mark in marks:
            if not (left := left & self._by_mark.get(mark, 0)):
                break
            holders.append(left)
        return holders

    def _enter(self, member: M, bit: int) -> None:
        choices = sum(member.own.values()) + sum(member.others.values())
        load, least_urgent = choices / member.card.max_batch_size, max((*member.own, *member.others), default=0)
        self._standings[member] = _Standing(bit, choices, load, least_urgent)
        self.choices += choices
        # One place is always left for this router, so that busier ones cannot shut it out.
        self._open |= bit * (choices < member.depth or not member.own)
        self._suspected |= bit * bool(member.suspects)
        self._yielding |= bit * bool(member.own_demands or member.other_demands)
        if load not in self._by_load:
            bisect.insort(self._loads, load)
        _note(self._by_load, bit, (load,), ())
        _note(self._by_least_urgent, bit, (least_urgent,), ())

    def _leave(self, member: M) -> int:
        bit, choices, load, least_urgent = self._standings.pop(member)
        self.choices -= choices
        self._open &= ~bit
        self._suspected &= ~bit
        self._yielding &= ~bit
        _note(self._by_load, bit, (), (load,))
        _note(self._by_least_urgent, bit, (), (least_urgent,))
        if load not in self._by_load:
            del self._loads[bisect.bisect_left(self._loads, load)]
        return bit

    def _reorder(self) -> None:
        self._by_number = sorted(self._by_bit, key=lambda bit: self._by_bit[bit].number)
        self._by_address = sorted(self._by_bit, key=lambda bit: self._by_bit[bit].address)
        self.members = [self._by_bit[bit] for bit in self._by_number]
        cards = [member.card for member in self.members]
        self.capacity = sum(card.max_batch_size for card in cards)
        if cards:
            self.card, self._least = _with_limits(max, cards), _with_limits(min, cards)


def _with_limits(pick: Callable[[Iterable[int]], int], cards: Sequence[ModelCard]) -> ModelCard:
    return replace(
        cards[0],
        max_model_len=pick(card.max_model_len for card in cards),
        max_images=pick(card.max_images for card in cards),
        max_image_pixels=pick(card.max_image_pixels for card in cards),
    )


def _fits(card: ModelCard, needs: Needs) -> bool:
    return needs.context <= card.max_model_len and (not needs.images or card.allows(needs.images))


def _offers(holders: Sequence[int], loaded: int, able: int) -> Iterator[tuple[int, float]]:
    """Sets of warm workers, each with its worth."""
    if loaded & able:
        yield loaded & able, _ADAPTER_CHOICES
    for index, warm in enumerate(holders):
        if warm & able and (index + 1 == len(holders) or holders[index + 1] != warm):
            worth = PREFIX_LENGTHS[index] / _TOKENS_PER_CHOICE
            yield warm & able, worth
            if warm & able & loaded:
                yield warm & able & loaded, worth + _ADAPTER_CHOICES


def _find(bits: Sequence[int], start: int, among: int) -> int:
    """The first place from `start` on, and round again, whose bit is in `among`."""
    if among.bit_count() == 1:
        return bits.index(among)
    place = start % len(bits)
    while not bits[place] & among:
        place = (place + 1) % len(bits)
    return place


def _note(sets: dict[K, int], bit: int, added: Iterable[K], dropped: Iterable[K]) -> None:
    for key in added:
        sets[key] = sets.get(key, 0) | bit
    for key in dropped:
        if left := sets.pop(key, 0) & ~bit:
            sets[key] = left
