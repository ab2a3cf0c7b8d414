"""Describes adapters to routers, and readies them for the device on threads of its own."""

import contextlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, replace

from tokenloom.errors import InvalidArgumentError, NotFoundError, StartupError, TokenloomError, quote
from tokenloom.protocol.tokens import AdapterCard, AdapterUse, AdapterVersion, ModelCard
from tokenloom.sizes import format_size
from tokenloom_worker.adapters.base import Base
from tokenloom_worker.adapters.effects import find_effects
from tokenloom_worker.adapters.files import AdapterFolder, State
from tokenloom_worker.adapters.host_cache import HostCache
from tokenloom_worker.adapters.packing import Packing
from tokenloom_worker.adapters.reading import read_adapter, weight_bytes
from tokenloom_worker.adapters.registry import Registry
from tokenloom_worker.adapters.text import Texts, count_tokens
from tokenloom_worker.adapters.tuning import Tuning
from tokenloom_worker.ops.adapter_line import LINE_BYTES
from tokenloom_worker.scheduling.adapter_queue import AdapterQueue, Packed, StaleAdapterError
from tokenloom_worker.scheduling.plan import AdapterTraits

log = logging.getLogger(__name__)

_COPIES = 3  # of a weight file that reading and packing hold at once
_KNOWN = 1 << 14  # adapters whose description is kept
_FAULT_SECONDS = 10
_THREADS = 2


@dataclass(frozen=True)
class Bounds:
    slots: int
    device_bytes: int
    host_bytes: int
    max_rank: int
    added_tokens: int


@dataclass(frozen=True)
class _Described:
    version: AdapterVersion
    kind: str
    traits: AdapterTraits


@dataclass(frozen=True)
class _Known:
    state: State
    outcome: _Described | str  # or what is wrong with it
    since: float

    def holds(self, state: State) -> bool:
        """A fault may have been the disk's, so it is not believed for long."""
        expired = isinstance(self.outcome, str) and time.monotonic() - self.since > _FAULT_SECONDS
        return state == self.state and not expired


class AdapterCatalog:
    def __init__(
        self, registry: Registry, card: ModelCard, texts: Texts, base: Base, packing: Packing, bounds: Bounds
    ) -> None:
        self.queue = AdapterQueue(bounds.slots, bounds.device_bytes // LINE_BYTES, self)
        self.names: Callable[[], list[str]] = registry.names
        self._registry, self._card, self._texts = registry, card, texts
        self._base, self._packing, self._bounds = base, packing, bounds
        self._cache = HostCache(bounds.host_bytes)
        self._kept: dict[AdapterVersion, Packed] = {}
        self._known: OrderedDict[str, _Known] = OrderedDict()
        self._turns = [threading.Lock() for _ in range(256)]  # so that a burst of requests reads an adapter once
        self._threads = futures.ThreadPoolExecutor(_THREADS, "adapters")
        self._jobs: dict[AdapterVersion, futures.Future[object]] = {}  # the step loop's alone
        self._reads = self._failures = 0

    @property
    def use(self) -> AdapterUse:
        return replace(self.queue.use, host_bytes=self._cache.used, reads=self._reads, failures=self._failures)

    def describe(self, name: str) -> AdapterCard:
        """Its current version. This may wait for the disk, so it is for any thread but the step loop's."""
        folder = self._registry.find(name)
        state = folder.state()
        if not (outcome := self._outcome(name, state)):
            with self._turns[hash(name) % len(self._turns)]:
                outcome = self._outcome(name, state) or self._note(name, state, self._examine(folder, state))
        return self._card_of(folder, state, outcome)

    def recall(self, name: str) -> AdapterCard | None:
        """As `describe`, but None if that would have to read its weights."""
        folder = self._registry.find(name)
        outcome = self._outcome(name, state := folder.state())
        return self._card_of(folder, state, outcome) if outcome else None

    def _outcome(self, name: str, state: State) -> _Described | str | None:
        known = self._known.get(name)
        return known.outcome if known and known.holds(state) else None

    def _note(self, name: str, state: State, outcome: _Described | str) -> _Described | str:
        self._known[name] = _Known(state, outcome, time.monotonic())
        if len(self._known) > _KNOWN:
            self._known.popitem(last=False)
        return outcome

    def _card_of(self, folder: AdapterFolder, state: State, described: _Described | str) -> AdapterCard:
        if isinstance(described, str):
            raise InvalidArgumentError(described)
        with _naming(folder.name):
            text, text_digest = self._texts.of(folder, state)
        size = described.traits.vocab_size
        text = replace(text, eos_token_ids=[token for token in text.eos_token_ids if token < size])
        context = self._card.max_model_len - described.traits.virtual
        model = replace(self._card, vocab_size=size, max_model_len=context, **text.as_fields())
        return AdapterCard(described.version, described.kind, model, text_digest)

    def keep(self, version: AdapterVersion) -> None:
        """From now on it serves whatever becomes of its files."""
        self._kept[version] = self._load(version)

    def prepare(self, wanted: Sequence[AdapterVersion]) -> dict[AdapterVersion, Packed | TokenloomError]:
        """As `AdapterSource`."""
        # Before the cache is asked, which may else be given an adapter in between.
        done = {version: self._jobs.pop(version) for version, job in list(self._jobs.items()) if job.done()}
        ready: dict[AdapterVersion, Packed | TokenloomError] = {**self._cache.want(wanted), **self._kept}
        for version in [version for version, job in self._jobs.items() if version not in wanted and job.cancel()]:
            del self._jobs[version]
        for version in wanted:
            if version in done and isinstance(error := done[version].exception(), TokenloomError):
                ready[version] = error
            elif version not in ready and version not in self._jobs:
                self._jobs[version] = self._threads.submit(self._load, version)
        return ready

    def wait(self, seconds: float) -> None:
        futures.wait(self._jobs.values(), seconds, futures.FIRST_COMPLETED)

    def _examine(self, folder: AdapterFolder, state: State) -> _Described | str:
        try:
            with self._counting(folder.name), self._reading(folder, state) as (_, described):
                return described
        except InvalidArgumentError as error:
            return str(error)

    def _load(self, version: AdapterVersion) -> Packed:
        with contextlib.ExitStack() as held:
            try:
                folder = self._registry.find(version.name)
                with _naming(version.name):
                    tuning, described = held.enter_context(self._reading(folder, state := folder.state()))
            except (NotFoundError, InvalidArgumentError) as error:  # it was sound where it was described
                raise StaleAdapterError(str(error)) from None
            if described.version != version:
                raise StaleAdapterError(f"adapter {quote(version.name)} has been replaced")
            try:
                packed = self._pack(version.name, tuning, described.traits)
            except InvalidArgumentError as error:  # so that later requests are refused without all this work
                self._note(version.name, state, str(error))
                raise
            self._cache.put(version, packed)
            self._reads += 1
            return packed

    def _pack(self, name: str, tuning: Tuning, traits: AdapterTraits) -> Packed:
        with self._counting(name):
            effects = find_effects(tuning, traits.vocab_size, self._base, self._packing.dtype)
            packed = self._packing.pack(tuning, effects, traits)
            _require_room(packed.lines * LINE_BYTES, self._bounds.device_bytes, "--adapter-memory")
            _require_room(packed.nbytes, self._bounds.host_bytes, "--adapter-host-memory")
            return packed

    @contextlib.contextmanager
    def _reading(self, folder: AdapterFolder, state: State) -> Iterator[tuple[Tuning, _Described]]:
        room, spec = _COPIES * weight_bytes(state), self._base.modules.spec
        _require_room(room, self._bounds.host_bytes, "--adapter-host-memory")
        with self._cache.working(room):
            tuning, digest = read_adapter(folder, state, self._base.modules)
            text, _ = self._texts.of(folder, state)
            size = count_tokens(tuning.vocab_size or spec.vocab_size, text, self._texts.base)
            self._check(tuning, size - spec.vocab_size)
            virtual, ready_made = tuning.virtual_tokens, tuning.prefix is not None
            traits = AdapterTraits(size, virtual, ready_made, 0 if tuning.prefix_has_positions else virtual)
            yield tuning, _Described(AdapterVersion(folder.name, digest), tuning.kind, traits)

    def _check(self, tuning: Tuning, added: int) -> None:
        bounds, context = self._bounds, self._card.max_model_len
        rank = max((len(edit.right) for edit in tuning.edits.values() if edit.right is not None), default=0)
        if self._base.rescaled:
            self._base.rescaled.check(tuning)
        if rank > bounds.max_rank:
            raise StartupError(f"its rank is {rank}, but --max-lora-rank is {bounds.max_rank}")
        if added > bounds.added_tokens:
            raise StartupError(f"it adds {added} tokens, but --max-added-tokens is {bounds.added_tokens}")
        if tuning.virtual_tokens + 2 > context:
            raise StartupError(f"its {tuning.virtual_tokens} virtual tokens leave no room in a context of {context}")

    @contextlib.contextmanager
    def _counting(self, name: str) -> Iterator[None]:
        try:
            with _naming(name):
                yield
        except InvalidArgumentError as error:
            log.warning("%s", error)
            self._failures += 1
            raise


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Whatever is wrong with an adapter's files fails its own requests, and nothing else."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, StartupError):
            log.exception("adapter %r could not be read", name)
        raise InvalidArgumentError(f"adapter {quote(name)} cannot be served: {str(error)[:1000]}") from None


def _require_room(needed: int, size: int, flag: str) -> None:
    if needed > size:
        raise StartupError(f"it needs {format_size(needed)}, but {flag} is {format_size(size)}")
