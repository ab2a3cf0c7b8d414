"""Where one request runs: its place in line, its worker, and the next one if that is lost."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tokenloom.protocol.pooling import PoolRequest
from tokenloom.protocol.prefixes import prefix_marks
from tokenloom.protocol.tokens import ModelCard, SlotDemand, TokenRequest
from tokenloom.serving.tracing import Span
from tokenloom_router.fleet.adapters import ServedModel
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.fleet.line import Ticket
from tokenloom_router.fleet.pool import Needs
from tokenloom_router.fleet.quarantine import Crashes, Loss
from tokenloom_router.fleet.session import Listener, Session, Submission
from tokenloom_router.keys import Tenant
from tokenloom_router.metrics import ModelMetrics
from tokenloom_router.pipeline.block_source import SourceChoice

log = logging.getLogger(__name__)

_CLEARING_TOKENS = 8  # for each choice, on one worker. Earlier crashes then no longer count against the request.
_LATEST_DUE = 30.0  # seconds. A request with no deadline must not wait for ever behind those with one.
_HEADROOM = 256  # tokens. An answer of open length starts on any worker that can hold this many more.

_arrivals = itertools.count()


@dataclass(frozen=True, slots=True)
class Origin:
    """What stays the same however often a request is prepared."""

    request_id: str
    tenant: Tenant
    priority: int  # as asked for. Below the tenant's least, it only orders that tenant's own requests.
    arrived: float  # by time.monotonic
    timeout: float | None
    span: Span


class Placement:
    def __init__(self, origin: Origin, fleet: Fleet, on_unsuited: Callable[[], None]) -> None:
        """`on_unsuited` is called if the workers that it waits for have all left."""
        self.session: Session | None = None
        self.avoid: set[Session] = set()  # workers that lack its adapter
        self.crashes = Crashes()
        self.failovers = 0
        self.lost_at: float | None = None  # until the next token
        self._origin = origin
        self._fleet = fleet
        self._on_unsuited = on_unsuited
        self._order = origin.priority, origin.arrived + min(origin.timeout or _LATEST_DUE, _LATEST_DUE), next(_arrivals)
        self._leave_line: Callable[[], None] | None = None
        self._key = 0
        self.source = SourceChoice(fleet.min_transfer_tokens)
        self._granted = Needs()  # what its worker gives it
        self._gained = 0.0
        self._lost = False
        self._span = origin.span

    @property
    def pending(self) -> bool:
        """Whether it is neither on a worker nor in line."""
        return self._leave_line is None

    def can_move(self, card: ModelCard) -> bool:
        """Whether another worker could give it all that its own does."""
        pool = self._fleet.pool_of(card)
        return pool is not None and pool.suits(self._granted)

    def can_grow(self, card: ModelCard) -> bool:
        """Whether another worker has a longer context for it than its own."""
        pool = self._fleet.pool_of(card)
        return pool is not None and pool.suits(replace(self._granted, context=self._granted.context + 1))

    def obstacle(self, model: ServedModel, request: TokenRequest, open_ended: bool) -> str | None:
        """Why the workers of its model cannot take it, if there are any."""
        pool, others = self._fleet.pool_of(model.card), self._fleet.models[model.card.name].pools.values()
        if pool is None:
            return next(
                (f"the workers that are left have {_difference(model.card, each.card)}" for each in others), None
            )
        if (context := self._context(model, request, open_ended)) > pool.card.max_model_len:
            return f"it needs a context of {context} tokens, and the longest that is left is {pool.card.max_model_len}"
        if not pool.suits(Needs(context=context, images=request.images)):
            return "no worker that is left takes its images"
        if not pool.suits(Needs(context=context, filters_tokens=request.sampling.filters_tokens)):
            return "its allowed_token_ids or bad_words need a newer worker"
        return None

    def enter(
        self,
        model: ServedModel,
        request: TokenRequest,
        resumed: bool,
        open_ended: bool,
        listener: Listener,
        metrics: ModelMetrics,
        previous_turn: int,
    ) -> bool:
        """Gets in line, unless no worker suits it. If `open_ended`, its worker may end it short of `max_tokens`."""
        needs = Needs(
            context=self._context(model, request, open_ended),
            images=request.images,
            marks=prefix_marks(request),
            adapter=request.adapter.name if request.adapter else "",
            filters_tokens=request.sampling.filters_tokens,
            previous_turn=previous_turn,
            first_turn=bool(request.turn and not previous_turn),
            demand=SlotDemand.of(request),
            avoid=self.avoid | model.lacking,
            resumed=resumed,
        )

        def fitted(card: ModelCard) -> tuple[TokenRequest, int]:
            sent, before = request, len(request.prompt) + model.reserved_tokens
            if (room := card.max_model_len - before) < request.sampling.max_tokens:
                sent = replace(request, sampling=replace(request.sampling, max_tokens=room))
            return sent, before + sent.sampling.max_tokens

        return self._line_up(model, needs, fitted, listener, metrics)

    def enter_pooling(
        self, model: ServedModel, request: PoolRequest, listener: Listener, metrics: ModelMetrics
    ) -> bool:
        """Like `enter`."""
        demand = SlotDemand(request.tenant, request.tenant_weight, request.priority)
        needs = Needs(context=max(request.lengths), demand=demand, bulk=request.bulk)
        return self._line_up(model, needs, lambda _: (request, needs.context), listener, metrics)

    def _line_up(
        self,
        model: ServedModel,
        needs: Needs,
        fitted: Callable[[ModelCard], tuple[TokenRequest | PoolRequest, int]],
        listener: Listener,
        metrics: ModelMetrics,
    ) -> bool:
        """`fitted` gives what to send to a worker with that card, and the context that it gets there."""
        if (crashes := self.crashes).latest:
            needs = replace(
                needs, suspect_since=crashes.latest if crashes.suspect else None, isolated=crashes.count > 1
            )
        pool, origin, entered = self._fleet.pool_of(model.card), self._origin, time.monotonic()
        if pool is None or not pool.suits(needs):
            return False

        def answer(chosen: tuple[Session, str] | None) -> None:
            if chosen is None:
                self.release()
                self._on_unsuited()
                return
            session, reason = chosen
            span = origin.span.call("worker", {"server.address": session.address, "tokenloom.routing": reason})
            sent, context = fitted(session.card)
            if isinstance(sent, TokenRequest) and (source := self.source.choose(pool, session, sent, needs)):
                sent = replace(sent, source=source)
            self._granted = needs if context == needs.context else replace(needs, context=context)
            submission = Submission(sent, needs, origin.request_id, span.carrier, suspected=bool(self.crashes.latest))
            self.session, self._span, self._key = session, span, session.submit(submission, listener)
            asyncio.get_running_loop().call_soon(metrics.placed, reason, time.monotonic() - entered)  # after the write
            if self._lost:
                self._lost, self.failovers = False, self.failovers + 1
                metrics.failovers.inc()
                fields = {"request_id": origin.request_id, "trace_id": span.trace_id}
                log.info("a request goes on at worker %s", session.address, extra=fields)

        line, order = self._fleet.models[model.card.name].line, (needs.demand.priority, not needs.resumed, *self._order)
        ticket = Ticket(origin.tenant, needs.demand.choices, order, pool, needs, answer)
        self._leave_line = partial(line.leave, ticket)
        line.enter(ticket)
        return True

    def end_choice(self, index: int) -> None:
        if self.session:
            self.session.abort(self._key, index)

    def end_turn(self, turn: int) -> None:
        """Once all choices have ended. `turn` is the request's mark if one has called a tool, and else 0."""
        if self.session:
            self.session.keep(turn, self._granted.previous_turn)

    def hand_over(self, remainder: TokenRequest) -> None:
        """Before `lose`: its draining worker stays until the next one has pulled the blocks."""
        if self.session:
            self.session.abort(self._key, pulls=self.source.hand_over(self.session, remainder))

    def release(self, error: str | None = None) -> None:
        """Frees its place, on a worker or in line."""
        self.source.release()
        if self.session:
            self.session.abort(self._key)
            if self._span is not self._origin.span:
                self._span.end(error)
        if self._leave_line:
            self._leave_line()
        self.session = self._leave_line = None

    def close(self) -> None:
        """The request has ended."""
        self.release()
        self._on_unsuited = lambda: None  # it refers to the request, which could then be freed only by the collector

    def lose(self, loss: Loss, started: bool) -> None:
        self.release(None if loss is Loss.ORDERLY else "worker_lost")
        self._lost, self.lost_at, self._gained = True, self.lost_at or time.monotonic(), 0
        self.crashes = self.crashes.after(loss, started)

    def gain(self, tokens: int, unfinished_choices: int) -> None:
        self._gained += tokens / unfinished_choices if unfinished_choices else _CLEARING_TOKENS
        if self._gained >= _CLEARING_TOKENS:
            self.crashes = Crashes()
            if self.session:
                self.session.clear_suspicion(self._key)

    def _context(self, model: ServedModel, request: TokenRequest, open_ended: bool) -> int:
        """The least that a worker must hold."""
        before, sampling = len(request.prompt) + model.reserved_tokens, request.sampling
        if not open_ended:
            return before + sampling.max_tokens
        pool, longest = self._fleet.pool_of(model.card), max(map(len, request.choices.values()))
        wanted = min(longest + _HEADROOM, sampling.max_tokens, pool.card.max_model_len - before if pool else 0)
        return before + max(wanted, longest + 1, sampling.min_tokens)


def _difference(ours: ModelCard, theirs: ModelCard) -> str:
    """Between two versions of a model, as far as their cards show it."""
    names = {"dtype": "the dtype", "quantization": "the quantization", "kv_cache_dtype": "the KV cache type"}
    shown = [
        f"{label} {getattr(theirs, field) or 'none'} in place of {getattr(ours, field) or 'none'}"
        for field, label in names.items()
        if getattr(ours, field) != getattr(theirs, field)
    ]
    return " and ".join(shown) or "other weights, or another tokenizer or tensor-parallel size"
