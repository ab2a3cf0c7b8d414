"""The engine of a model that embeds or reranks. It takes texts as token ids, and has no thread and no network."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenloom.errors import InvalidArgumentError, context_exceeded
from tokenloom.protocol.pooling import PoolRequest
from tokenloom.protocol.tokens import FinishReason, ModelCard, TokenEvent
from tokenloom_worker.runner.pooling import PoolingRunner
from tokenloom_worker.scheduling.texts import Piece, TextQueue

log = logging.getLogger(__name__)

# Gets the requests that have ended. It may `add` and `abort` others, even while a step is under way.
Exchange = Callable[[Sequence[TokenEvent]], None]


@dataclass
class Totals:
    steps: int = 0
    texts: int = 0
    tokens: int = 0


@dataclass
class PoolingEngine:
    card: ModelCard
    queue: TextQueue
    runner: PoolingRunner
    token_types: int  # that the model tells apart
    fallbacks: tuple[str, ...]
    weight_bytes: Sequence[int]  # by rank
    close: Callable[[str | None], None]
    totals: Totals = field(default_factory=Totals, init=False)

    def add(self, key: int, request: PoolRequest) -> None:
        """A router has checked the request. This repeats only the checks that protect other requests."""
        card, lengths, types = self.card, request.lengths, request.token_types
        tokens = sum(lengths)
        if min(lengths, default=0) < 1 or len(request.token_ids) != 4 * tokens or len(types) not in (0, tokens):
            raise InvalidArgumentError("a request needs texts that are not empty, and whose lengths fit its tokens")
        if (longest := max(lengths)) > card.max_model_len:
            raise context_exceeded(f"{longest} tokens exceed this worker's context", card.max_model_len, "texts")
        if np.frombuffer(request.token_ids, "<u4").max() >= card.vocab_size:
            raise InvalidArgumentError(f"a token id is outside 0 to {card.vocab_size - 1}")
        if self.token_types > 1 and max(types, default=0) >= self.token_types:
            raise InvalidArgumentError(f"a token type is outside 0 to {self.token_types - 1}")
        if min(request.dimensions, request.prompt_tokens) < 0:
            raise InvalidArgumentError("a number of dimensions or of prompt tokens is negative")
        self.queue.add(key, request)

    def abort(self, key: int) -> None:
        self.queue.remove(key)

    def step(self, exchange: Exchange) -> None:
        """Short requests go first. On a CPU, those that come meanwhile are served between two layers."""
        queue = self.queue

        def serve_short(least_urgent: float) -> None:
            if pieces := queue.plan_short(least_urgent):
                exchange(self._run(pieces))

        def between_layers() -> None:
            exchange(())
            serve_short(pieces[0].job.request.priority)

        serve_short(queue.most_urgent_long())
        if pieces := queue.plan():
            exchange(self._run(pieces, between_layers))

    def _run(self, pieces: Sequence[Piece], between_layers: Callable[[], None] | None = None) -> list[TokenEvent]:
        try:
            results = self.runner.run(pieces, between_layers)
        except Exception as error:
            self.runner.device.queue.wait()  # it raises if the device is lost, which ends the worker
            log.exception("a step failed, and with it the %d requests in it", len(pieces))
            failed = (piece.job.key for piece in pieces if self.queue.remove(piece.job.key))
            return [TokenEvent(key, 0, error=f"a step failed with {type(error).__name__}") for key in failed]
        self.totals.steps += 1
        events = []
        for piece, result in zip(pieces, results, strict=True):
            self.totals.texts += len(piece.texts)
            self.totals.tokens += len(piece.tokens)
            piece.job.results.append(result)
            if piece.is_last and self.queue.remove(piece.job.key):
                events.append(self._answer(piece.job.key, b"".join(piece.job.results)))
        if not self.queue.jobs:
            self.runner.device.idle()
        return events

    def _answer(self, key: int, values: bytes) -> TokenEvent:
        if np.isfinite(np.frombuffer(values, "<f4")).all():
            return TokenEvent(key, 0, finish_reason=FinishReason.STOP, pooled=values)
        return TokenEvent(key, 0, error=f"the model's result is not finite in {self.card.dtype}; try another --dtype")
