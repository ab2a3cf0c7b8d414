"""Continuous batching: decides which sequences run in each step, and for how many tokens.

There is no prefill or decode phase, only tokens that are pending. `plan` makes a step, and `commit` takes its results.
This file is policy alone. `FairQueue` says who goes first, `PrefillBudget` how prompts share a step, `KVCacheManager`
owns the blocks, and the `Gate` says who must still wait for an adapter, an image or a grammar mask.
`RemoteTransfers` knows whose blocks come from another worker, or go to one.
"""

from collections import abc, deque
from dataclasses import dataclass
from typing import Protocol

from tokenloom.errors import InvalidArgumentError, TokenloomError
from tokenloom.protocol.tokens import Load, TokenEvent, TokenRequest
from tokenloom_worker.kv_cache.connectors.remote import Span
from tokenloom_worker.kv_cache.kept_turns import KeptTurns
from tokenloom_worker.kv_cache.manager import KVCacheManager
from tokenloom_worker.kv_cache.states import NO_STATE
from tokenloom_worker.ops.decoded_rows import EXTRA_DECODED_ROWS
from tokenloom_worker.scheduling.adapter_queue import Held, StaleAdapterError
from tokenloom_worker.scheduling.budget import Backlog, PrefillBudget
from tokenloom_worker.scheduling.gate import Gate
from tokenloom_worker.scheduling.pace import Pace
from tokenloom_worker.scheduling.plan import (
    MAX_OUTSTANDING_PLANS,
    Adaptation,
    Guide,
    InFlight,
    Limits,
    PromptRule,
    Slice,
    SliceResult,
    StepPlan,
)
from tokenloom_worker.scheduling.queue import FairQueue
from tokenloom_worker.scheduling.sequence import Sequence, Tenant, sequences_of
from tokenloom_worker.scheduling.snapshots import snapshot_marks
from tokenloom_worker.scheduling.transfers import RemoteTransfers

_RESUMED = 1 << 62  # taken off the arrival of a request that comes from another worker: its client is in mid-answer


class Speculation(Protocol):
    def wants_tokens(self, running: abc.Sequence[Sequence]) -> bool:
        """Whether to wait for the tokens in flight, since a draft can only follow a known token."""

    def add_drafts(self, slices: list[Slice], owners: abc.Sequence[Sequence], cache: KVCacheManager, rows: int) -> int:
        """Adds at most `rows` draft tokens to the slices, and returns how many."""

    def forget(self, sequence: Sequence) -> None: ...


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """The oldest sequence of the best priority is never preempted, and fits alone. So every request ends."""

    def __init__(
        self,
        limits: Limits,
        prefix_cache: bool = True,
        stages: int = 1,
        rule: PromptRule = lambda _: (0, 0),
        gate: Gate | None = None,
        pace: Pace | None = None,
        speculation: Speculation | None = None,
        keep_seconds: float = 0.0,
    ) -> None:
        """With several pipeline `stages`, each plan takes a share of the sequences, and those wait for their tokens."""
        self.limits, self.gate, self.pace, self.speculation = limits, gate or Gate(), pace or Pace(), speculation
        self.cache = limits.cache_manager()
        self.turns = KeptTurns(self.cache.pools, keep_seconds if prefix_cache else 0)
        self.transfers = RemoteTransfers(self.cache, limits.block_size)
        self.queue = FairQueue()
        self.totals = Totals()
        self.failures: list[TokenEvent] = []  # of requests that planning has ended, for the caller to take
        self._prefix_cache, self._stages, self._rule = prefix_cache, stages, rule
        self._requests: dict[int, dict[int, Sequence]] = {}  # by key, and then by choice
        self._outstanding: deque[list[tuple[Sequence, int]]] = deque()  # each slice's owner, and its epoch then
        self._unfinished = self._arrivals = self._plans = 0

    @property
    def load(self) -> Load:
        running = len(self.queue.running)
        return Load(running, self._unfinished - running + self.gate.held_choices, self.cache.usage)

    @property
    def has_prompts(self) -> bool:
        may_enter = self.load.waiting and not self._batch_is_full
        return bool(may_enter) or any(sequence.pending > 1 for sequence in self.queue.running)

    def add(self, key: int, request: TokenRequest, guides: abc.Mapping[int, Guide] | None = None) -> None:
        """`guides` are by choice."""
        arrival = self._arrivals - (_RESUMED if any(request.choices.values()) else 0)
        self._arrivals += 1
        self.turns.note_request(request.tenant)
        if request.adapter:
            self.gate.hold(Held((request.priority, arrival), key, request.adapter, request, guides))
        else:
            self._enqueue(key, request, arrival, guides)

    def abort(self, key: int, choice: int | None = None) -> None:
        if key not in self._requests:
            self.gate.abort(key, choice)
        for sequence in list(self._requests.get(key, {}).values()):
            if choice in (None, sequence.choice):
                self._retire(sequence)

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can be computed until a plan is committed or the gate opens."""
        self._take_news()
        for sequence in self.transfers.end_imports() if self.transfers.imports else ():
            self._vacate(sequence)
            self.queue.wait(sequence)
        if not self._may_plan():
            return None
        self.turns.expire()
        self._grow()
        self._admit()
        for key, error in self.gate.begin_plan(self.queue.running).items():
            self._fail(key, error)
        slices, owners = self._fill_step()
        if not slices:
            return None
        if self.speculation:
            spare = min(self.limits.max_batch_size, self.limits.max_batch_tokens) - len(slices)
            spare = min(spare, EXTRA_DECODED_ROWS)
            self.totals.draft_tokens += self.speculation.add_drafts(slices, owners, self.cache, spare)
        self._outstanding.append([(sequence, sequence.epoch) for sequence in owners])
        self._plans += 1
        return StepPlan(self._plans - 1, slices, self.gate.encodes, *self.cache.take_transfers(owners[0].blocks))

    def commit(self, plan: StepPlan, results: abc.Sequence[SliceResult]) -> list[TokenEvent]:
        """Applies the results of the oldest outstanding plan."""
        if self.gate.tiles and plan.encodes and any(result.error is not None for result in results):
            self.gate.tiles.retract(each.key for each in plan.encodes)  # they may never have been written
        events, streamed = [], 0
        for (sequence, epoch), piece, result in zip(self._outstanding.popleft(), plan.slices, results, strict=True):
            if epoch != sequence.epoch:  # it has ended, or will compute the same again
                continue
            if sequence.is_streaming and (event := sequence.accept_token(result)):
                self.cache.commit(sequence.allocation, len(sequence.tokens) - 1)  # type: ignore[arg-type]
                streamed += 1
                events.append(event)
            elif event := self._apply(sequence, piece, result):
                events.append(event)
        self.totals.generated_tokens += streamed
        return events

    def distrust_transfers(self, plan: StepPlan) -> None:
        """For the latest plan, if it could not be started."""
        if plan.transfers or plan.state_transfers:
            running = (each.blocks for each in self.queue.running)
            spoiled = self.cache.distrust(plan.transfers, plan.state_transfers, running)
            for sequence in [each for each in self.queue.running if each.allocation in spoiled]:
                self._preempt(sequence)

    def _take_news(self) -> None:
        if not (news := self.gate.news()):
            return
        for version in news.evicted:
            self.cache.unpin(version.digest)
        for held, adaptation in news.adapted:
            try:
                self._enqueue(held.key, held.request, held.rank[1], held.guides, adaptation)
            except InvalidArgumentError as error:
                self._fail(held.key, error)
        for key, failure in news.failed.items():
            self._fail(key, failure)

    def _enqueue(
        self,
        key: int,
        request: TokenRequest,
        arrival: int,
        guides: abc.Mapping[int, Guide] | None,
        adaptation: Adaptation | None = None,
    ) -> None:
        # With the prefix cache off, a salt of its own still lets a request's choices share their prompt.
        salt = f"shared {request.cache_salt}" if self._prefix_cache else f"private {arrival}"
        tiles = self.gate.tiles_of(request, adaptation)
        common = (self._rule, self.limits, self._stages == 1, tiles, adaptation)
        sequences = self._requests[key] = sequences_of(key, request, arrival, salt, *common, guides or {})
        self._unfinished += len(sequences)
        leader, *leader.followers = sequences.values()
        self.queue.wait(leader)

    def _may_plan(self) -> bool:
        if len(self._outstanding) == max(MAX_OUTSTANDING_PLANS, self._stages):
            return False
        only_runs_ahead = self._outstanding and self._stages == 1 and not self.queue.waiting
        return not (only_runs_ahead and self.speculation and self.speculation.wants_tokens(self.queue.running))

    def _grow(self) -> None:
        """Gives each running sequence the blocks for its next step, at the cost of those with the weakest claim."""
        for sequence in [
            each
            for each in self.queue.running
            if each.allocation and len(each.tokens) + each.in_flight > each.allocation.capacity
        ]:
            while (
                (allocation := sequence.allocation)
                and (tokens := sequence.planned + sequence.pending) > allocation.capacity
                and not self.cache.grow(allocation, tokens)
                and len(self.queue.running) > 1  # alone, it lacks only what its outstanding plans will free
            ):
                self._preempt(self.queue.weakest())

    def _admit(self) -> None:
        """Admits a sequence only once the budget reaches it, since by then more of its prefix may be cached."""
        if not self.queue.waiting:
            return
        blocked: set[Tenant] = set()
        backlog = None
        for sequence in self.queue.in_turn(passed_over=blocked):
            if (blocked or self._batch_is_full) and not self._victims(sequence, blocked):
                blocked.add(sequence.tenant)
                continue
            cached = self.cache.find_prefix(sequence.block_hash, sequence.reusable)
            backlog = backlog or Backlog(self.queue.running, self.gate.reach, self.limits.max_batch_tokens)
            start = self.transfers.start_of(sequence, cached)
            if backlog.leaves_room_for(sequence.rank.priority, len(sequence.tokens) - start):
                backlog = None
                if not self._place(sequence, cached, start, blocked):
                    blocked.add(sequence.tenant)

    @property
    def _batch_is_full(self) -> bool:
        return len(self.queue.running) == self.limits.max_batch_size

    def _victims(self, sequence: Sequence, blocked: abc.Set[Tenant]) -> list[Sequence]:
        """Once one sequence has found no room, later ones may only take it from their own tenant. So none starves."""
        return [each for each in self.queue.displaceable(sequence) if not blocked or each.tenant == sequence.tenant]

    def _place(self, sequence: Sequence, cached: int, start: int, blocked: abc.Set[Tenant]) -> bool:
        """Gives it a batch slot and blocks. It preempts others as needed, unless that would not be enough."""
        need = sequence.block_hash, cached, len(sequence.tokens), start
        while self._batch_is_full or not (allocation := self.cache.allocate(*need)):
            victims = self._victims(sequence, blocked)
            staying = (each.blocks for each in {*self.queue.running} - {*victims})
            if not victims or not self.cache.would_fit(*need, beside=staying):
                return False
            self._preempt(victims[0])
        if allocation.states:
            shared = self.cache.find_prefix(sequence.block_hash, sequence.reusable, keys_only=True)
            allocation.states.marks = snapshot_marks(sequence, cached, shared, self.limits.block_size)
            if export := self.transfers.exports.get(sequence.key):
                allocation.states.marks = {*allocation.states.marks, export.span.until}
        sequence.enter(allocation)
        self.queue.run(sequence)
        if start > cached:
            self.transfers.begin_import(sequence, Span(cached, start))
        if sequence.owes_report and sequence.cached_tokens is None:
            sequence.cached_tokens = max(min(cached, sequence.prompt_length) - sequence.virtual, 0)
            self.totals.prompt_tokens += sequence.prompt_length - sequence.virtual
            self.totals.cached_tokens += sequence.cached_tokens
        return True

    def _fill_step(self) -> tuple[list[Slice], list[Sequence]]:
        """The slices of the next step, and the sequence of each."""
        running, states = self.queue.running, self.cache.states
        batch_slots = -(-len(running) // self._stages)
        slices: list[Slice] = []
        owners: list[Sequence] = []
        extra_rows = EXTRA_DECODED_ROWS

        def add(sequence: Sequence, most: int) -> int:
            nonlocal extra_rows
            if len(slices) == batch_slots:
                return 0
            # The rows up to its first of the answer. Further ones recompute that, after a preemption or a failover.
            free_rows = max(sequence.prompt_length - sequence.planned, 0) + 1 if self.limits.answers_differ else most
            most = min(most, free_rows + extra_rows)
            if states and sequence.tiles_ahead() and not states.has_spare:  # a tile that the gate supplies must be used
                return 0
            length = self.cache.extend(sequence.blocks, sequence.planned + most) - sequence.planned
            length, features = self.gate.allow(sequence, length)
            if length:
                state = NO_STATE
                if states and (own := sequence.blocks.states):
                    may_redo = sequence.guide is not None and length == sequence.pending  # if its mask comes late
                    if not (slots := states.advance(own, sequence.planned, sequence.planned + length, may_redo)):
                        return 0
                    state = slots
                slices.append(sequence.next_slice(length, InFlight(self._plans, len(slices)), features, state))
                owners.append(sequence)
                extra_rows -= max(length - free_rows, 0)
            return length

        # Blocks from the host arrive while the others compute.
        loading = [each for each in running if self.cache.is_loading(each.blocks)] if self.limits.swaps else []
        ready = [each for each in running if each not in loading] if loading else running
        pending = [each.pending for each in ready]
        streams = [each for each, count in zip(ready, pending, strict=True) if count == 1]
        if self.gate.has_adapters:  # neighbouring rows of one adapter read its weights once
            streams.sort(key=_adapter_slot)
        room, number = min(batch_slots, self.limits.max_batch_tokens), self._plans
        for sequence in streams:
            if (index := len(slices)) == room:
                break
            if sequence.is_plain and not states and (own := sequence.allocation) and sequence.planned < own.capacity:
                slices.append(sequence.next_token(InFlight(number, index)))
                owners.append(sequence)
            else:
                add(sequence, 1)
        if max(pending, default=0) > 1:
            prompts = [each for each, count in zip(ready, pending, strict=True) if count > 1]
            budget = PrefillBudget(self.limits.max_batch_tokens - len(slices), owners, self.pace)
            for sequence, most in budget.offers(prompts):
                budget.spend(sequence, add(sequence, min(most, sequence.pending)))
        for sequence in loading:
            if not slices:
                add(sequence, min(self.limits.max_batch_tokens, sequence.pending))
        return slices, owners

    def _apply(self, sequence: Sequence, piece: Slice, result: SliceResult) -> TokenEvent | None:
        if result.error is not None:
            if not result.refused:
                self.cache.uncache(sequence.blocks)  # the cause may lie in them
            self.abort(sequence.key)
            return TokenEvent(sequence.key, sequence.choice, error=result.error, refused=result.refused)
        epoch = sequence.epoch
        try:
            event = sequence.accept(piece, result)
        except InvalidArgumentError as error:
            self.abort(sequence.key)
            return TokenEvent.failure(sequence.key, sequence.choice, error)
        generated = len(event.token_ids) if event else 0
        self.totals.generated_tokens += generated
        if piece.draft_tokens:
            self.totals.accepted_tokens += max(generated - 1, 0)
        if piece.draft_tokens or sequence.epoch != epoch:  # then its draw was dropped
            self.cache.rollback(sequence.blocks, len(sequence.tokens))
        computed = len(sequence.tokens) - 1 if piece.draw else piece.start + piece.length
        if sequence.key in self.transfers.exports:
            self.transfers.offer(sequence, computed)
        self.cache.commit(sequence.blocks, computed)
        if sequence.virtual and sequence.adaptation:
            self.cache.pin(sequence.adaptation.version.digest, sequence.blocks, sequence.virtual)
        if sequence.has_stepped:  # not at its first step: what came meanwhile is yet to be added
            sequence.under_way_since = min(sequence.under_way_since, self._arrivals)
        sequence.has_stepped = True
        if event and generated:
            if piece.start >= sequence.prompt_length:
                sequence.is_streaming = sequence.is_plain and not sequence.virtual
            if event.finish_reason:
                self._retire(sequence)
            elif sequence.followers:
                self._release_followers(sequence)
        return event

    def _fail(self, key: int, error: TokenloomError) -> None:
        self.failures.append(TokenEvent.failure(key, 0, error, stale=isinstance(error, StaleAdapterError)))
        self.abort(key)
        self.gate.release(key)

    def _release_followers(self, sequence: Sequence) -> None:
        for follower in sequence.followers:
            if follower.choice in self._requests[sequence.key]:
                self.queue.wait(follower)
        sequence.followers = []

    def _vacate(self, sequence: Sequence) -> None:
        self.queue.remove(sequence)
        self.transfers.cancel_import(sequence)
        if self.speculation:
            self.speculation.forget(sequence)
        if sequence.allocation:
            self.cache.free(sequence.allocation)
        sequence.leave()

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self.queue.wait(sequence)
        self.totals.preemptions += 1

    def _retire(self, sequence: Sequence) -> None:
        self._release_followers(sequence)
        choices = self._requests[sequence.key]
        if sequence.allocation and not self._prefix_cache and len(choices) == 1:
            self.cache.uncache(sequence.allocation, sequence.virtual)  # nobody can find them again
        if sequence.allocation and sequence.turn and self.turns.seconds:
            useful = sequence.prompt_length if self.limits.answers_differ else len(sequence.tokens)
            keys = self.cache.keys_for_next_turn(sequence.allocation, sequence.prompt_length, useful)
            self.turns.note_end(sequence.turn, sequence.tenant.name, keys)
        self._vacate(sequence)
        self._unfinished -= 1
        del choices[sequence.choice]
        if not choices:
            del self._requests[sequence.key]
            self.gate.release(sequence.key)


def _adapter_slot(sequence: Sequence) -> int:
    return sequence.adaptation.slot if sequence.adaptation else -1
