"""Runs plans on a device."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tokenloom.tokens import TokenScore
from tokenloom_worker.models.decoder import Decoder
from tokenloom_worker.ops.interface import Device
from tokenloom_worker.runner.batch import build_batch, largest_batch
from tokenloom_worker.runner.sampling import build_sampling
from tokenloom_worker.scheduling.plan import MAX_OUTSTANDING_PLANS, Draw, InFlight, Scoring, SliceResult, StepPlan
from tokenloom_worker.scheduling.scheduler import Limits

LOGIT_ROWS = 64  # at a time, so that scoring a long prompt never holds a [tokens, vocabulary] tensor
_BROKEN = SliceResult(error="the model's logits are not finite; if it overflows in float16, use --dtype bfloat16")


class Runner:
    def __init__(self, decoder: Decoder, device: Device, limits: Limits, cache_dtype: torch.dtype) -> None:
        spec, ops = decoder.spec, device.ops
        shape = (limits.blocks, spec.attention.kv_heads, limits.block_size, spec.attention.head_size)
        self.decoder = decoder
        self.caches = {index: ops.allocate_cache(shape, cache_dtype) for index in decoder.layers}
        self._ops, self._place, self._block_size = ops, device.place, limits.block_size
        forward = partial(decoder.forward, caches=self.caches, layers=range(spec.layers))
        self._forward = ops.record(forward, largest_batch(limits, device.place))
        hidden = torch.zeros(LOGIT_ROWS, spec.hidden_size, dtype=device.activation_dtype, device=device.place)
        self._logits = ops.record(decoder.logits, hidden)
        self._recent: dict[int, list[SliceResult]] = {}  # by plan number, for tokens that are named in flight

    def run(self, plan: StepPlan) -> list[SliceResult]:
        slices = plan.slices
        token_ids = [token for piece in slices for token in self._resolve(piece.tokens)]
        hidden = self._forward(build_batch(slices, token_ids, self._block_size, self._place))

        draws = [piece.draw for piece in slices if piece.draw]
        drawn = self._draw(hidden, draws)
        scored = self._score_prompts(hidden, len(draws), [piece.scoring for piece in slices if piece.scoring])
        results = []
        for piece in slices:
            tokens, logprobs = next(drawn) if piece.draw else ((), ())
            prompt = list(itertools.islice(scored, len(piece.scoring.targets))) if piece.scoring else ()
            broken = -1 in tokens or any(math.isnan(score.logprob or 0) for score in prompt)
            results.append(_BROKEN if broken else SliceResult(tokens, logprobs, prompt))

        self._recent[plan.number] = results
        self._recent.pop(plan.number - MAX_OUTSTANDING_PLANS, None)
        return results

    def _resolve(self, tokens: Sequence[int] | InFlight) -> Sequence[int]:
        if not isinstance(tokens, InFlight):
            return tokens
        # If that draw failed, its request ends before this slice is committed, so any token will do.
        return self._recent[tokens.plan][tokens.slice].token_ids[-1:] or (0,)

    def _draw(self, hidden: Tensor, draws: Sequence[Draw]) -> Iterator[tuple[Sequence[int], Sequence[TokenScore]]]:
        drawn: list[tuple[Sequence[int], Sequence[TokenScore]]] = []
        for first in range(0, len(draws), LOGIT_ROWS):
            chunk = draws[first : first + LOGIT_ROWS]
            logits = self._logits(hidden[first : first + len(chunk)])
            tokens: list[int] = self._ops.sample(logits, build_sampling(chunk)).tolist()
            wanted = {row: count for row, draw in enumerate(chunk) if (count := draw.sampling.logprobs) is not None}
            scores = {}
            if wanted:
                rows = logits if len(wanted) == len(chunk) else logits[list(wanted)]
                targets = [(max(tokens[row], 0), count) for row, count in wanted.items()]
                scores = dict(zip(wanted, self._score(rows, targets), strict=True))
            drawn += [((token,), (scores[row],) if row in scores else ()) for row, token in enumerate(tokens)]
        return iter(drawn)

    def _score_prompts(self, hidden: Tensor, row: int, scorings: Sequence[Scoring]) -> Iterator[TokenScore]:
        targets = [(token, scoring.alternatives) for scoring in scorings for token in scoring.targets]
        scores = []
        for first in range(0, len(targets), LOGIT_ROWS):
            logits = self._logits(hidden[row + first : row + first + LOGIT_ROWS])
            scores += self._score(logits, targets[first : first + LOGIT_ROWS])
        return iter(scores)

    def _score(self, logits: Tensor, targets: Sequence[tuple[int, int]]) -> list[TokenScore]:
        """Each target is a token and its number of alternatives."""
        tokens = torch.tensor([token for token, _ in targets], dtype=torch.int32).to(self._place)
        scores = self._ops.score(logits, tokens, min(max(count for _, count in targets), logits.shape[1]))
        return [
            TokenScore(token, logprob, list(zip(ids[:count], values[:count], strict=True)))
            for (token, count), logprob, ids, values in zip(targets, *(part.tolist() for part in scores), strict=True)
        ]
