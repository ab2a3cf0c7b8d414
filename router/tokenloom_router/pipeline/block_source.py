"""Where a request's worker can get blocks that it would otherwise have to compute."""

from dataclasses import replace

from tokenloom.protocol.tokens import BlockSource, SlotDemand, TokenRequest
from tokenloom_router.fleet.pool import Needs, Pool
from tokenloom_router.fleet.session import Session


class SourceChoice:
    """A prefill worker, for a long prompt at a decode worker; or the draining worker that has just had the request."""

    def __init__(self, min_tokens: int) -> None:
        """Fewer uncached tokens than `min_tokens` are not worth a transfer. Only the worker knows how many it has."""
        self._min_tokens = min_tokens
        self._previous: Session | None = None
        self._prefill: tuple[Session, SlotDemand] | None = None

    def hand_over(self, session: Session, request: TokenRequest) -> int:
        """The request leaves a draining worker. Returns how many pulls that one should stay for."""
        pulls = self._long_choices(request) if session.transfers.layout and session.caches_prefixes else 0
        self._previous = session if pulls else None
        return pulls

    def choose(self, pool: Pool[Session], session: Session, request: TokenRequest, needs: Needs) -> BlockSource | None:
        previous, self._previous = self._previous, None
        # Scores need the prompt's logits, and a request that may be what kills workers must not reach a second one.
        if request.sampling.prompt_logprobs is not None or needs.suspect_since or not self._long_choices(request):
            return None
        if previous and previous.transfers.layout == session.transfers.layout:
            return self._source(previous)
        if session.role != "decode":
            return None
        unlike = [each for each in pool.members if each.transfers.layout != session.transfers.layout]
        wanted = replace(needs, prefill=True, avoid={*needs.avoid, *unlike}, previous_turn=0, first_turn=False)
        if not (chosen := pool.choose(wanted)):
            return None
        # At once, for the rest of a burst: the prefill worker hears of it only from the decode worker.
        self._prefill = chosen[0], needs.demand._replace(choices=1)
        chosen[0].count_prefill(self._prefill[1], 1)
        return replace(self._source(chosen[0]), marks=needs.marks)

    def release(self) -> None:
        """The prompt is computed, or no longer wanted."""
        if self._prefill:
            (session, demand), self._prefill = self._prefill, None
            session.count_prefill(demand, -1)

    def _long_choices(self, request: TokenRequest) -> int:
        return sum(len(request.prompt) + len(tokens) > self._min_tokens for tokens in request.choices.values())

    def _source(self, session: Session) -> BlockSource:
        identity = session.transfers
        return BlockSource(session.address, session.tls_name, identity.worker, identity.layout, self._min_tokens)
