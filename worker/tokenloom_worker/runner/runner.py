"""Starts plans on rank 0, and reads their results."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from tokenloom.protocol.tokens import Sampling, TokenScore
from tokenloom_worker.ops.batch import SamplingBatch
from tokenloom_worker.runner.batch import Step, Wanted, build_step, draw_order
from tokenloom_worker.runner.draft_rows import first_places, spread_drafts, verify_drafts
from tokenloom_worker.runner.masks import Masks
from tokenloom_worker.runner.relay import lead, send_adapter
from tokenloom_worker.runner.sampling import build_sampling
from tokenloom_worker.runner.stage import Stage
from tokenloom_worker.runner.swap import flatten_transfers
from tokenloom_worker.runner.token_filters import DEAD_END, filter_masks
from tokenloom_worker.scheduling.adapter_queue import Upload
from tokenloom_worker.scheduling.plan import (
    MAX_OUTSTANDING_PLANS,
    InFlight,
    SamplingMetadata,
    Slice,
    SliceResult,
    StepPlan,
)

Results = Callable[[], list[SliceResult]]  # waits for them

_BROKEN = SliceResult(error="the model's logits are not finite; if it overflows in float16, use --dtype bfloat16")


@dataclass(slots=True)
class _Started:
    drawn_at: Mapping[int, int] | range  # by slice
    read: Results
    known: list[SliceResult] | None = None

    def results(self) -> list[SliceResult]:
        self.known = self.known or self.read()
        return self.known


class Runner:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        # Plans to keep under way: one for each stage of a pipeline, or as many as suit the device.
        self.depth = stage.split.stages if stage.split.stages > 1 else stage.device.queue.depth
        self._buckets, self._prompt_buckets = sorted(stage.graphs), sorted(stage.prompt_graphs)
        self._masks = Masks(stage.vocabulary)
        self._recent: dict[int, _Started] = {}  # by plan number, for tokens that are named in flight

    def start(self, plan: StepPlan) -> Results:
        drafting = any(map(attrgetter("draft_tokens"), plan.slices))
        slices = spread_drafts(plan.slices) if drafting else plan.slices
        order, stage = draw_order(slices), self.stage
        token_ids, recent = list[int](), self._recent
        for tokens in map(attrgetter("tokens"), slices):
            if type(tokens) is InFlight:
                token_ids.append(~recent[tokens.plan].drawn_at[tokens.slice])
            else:
                token_ids += tokens
        for tile in plan.encodes:
            assert stage.encoder
            stage.encoder.encode(tile)
        step = build_step(
            plan.number,
            slices,
            token_ids,
            order,
            stage.limits,
            self._buckets,
            stage.decoder.spec.vocab_size,
            flatten_transfers(plan.transfers, plan.state_transfers),
            self._prompt_buckets,
        )
        in_order = step.wanted.unscored == len(slices)  # each draws, and none has logprobs
        collect, postponed, dead_ends = self._lead(step, slices if in_order else [slices[index] for index in order])

        def results() -> list[SliceResult]:
            read = _read_results(slices, order, step.wanted, collect())
            for draw in dead_ends:
                read[order[draw]] = DEAD_END
            for draw in postponed:
                read[order[draw]] = replace(read[order[draw]], token_ids=(), logprobs=())
            return verify_drafts(plan.slices, read) if drafting else read

        first = stage.drawn_at(plan.number)
        drawn_at = range(first, first + len(order)) if in_order else dict(zip(order, itertools.count(first)))
        if drafting:
            drawn_at = {index: drawn_at[place] for index, place in enumerate(first_places(plan.slices))}
        started = self._recent[plan.number] = _Started(drawn_at, results)
        self._recent.pop(plan.number - MAX_OUTSTANDING_PLANS, None)
        return started.results

    def upload(self, upload: Upload) -> None:
        """It follows the plans that are under way, so their adapters may be overwritten."""
        send_adapter(self.stage, upload)

    def warm_up(self) -> None:
        """Takes every way through a step once: a device that compiles, or that fails, does so before any client."""
        if self.stage.encoder:
            self.stage.encoder.warm_up()
        prompt = [0] * min(2, self.stage.limits.max_batch_tokens)
        edited, plain = Sampling(max_tokens=1, logit_bias={0: 1}, logprobs=1), Sampling(max_tokens=1)
        tables = [[0]] * len(self.stage.limits.groups)
        for tokens, sampling in ((prompt, edited), ([0], plain)):
            self.start(
                StepPlan(-1, [Slice(0, tokens, tables, SamplingMetadata(sampling, 0, len(tokens), len(tokens)))])
            )()

    def recover(self, error: Exception) -> None:
        """After `start` has raised: returns if later steps can run, and otherwise raises."""
        self.stage.device.queue.wait()
        if self.stage.split.ranks > 1:  # the others are somewhere in that step
            raise error

    def _lead(
        self, step: Step, drawing: Sequence[Slice]
    ) -> tuple[Callable[[], NDArray[np.int32]], Sequence[int], Sequence[int]]:
        """Starts a step. Returns what waits for its results, the draws that lack their masks, and the dead ends."""
        # Most draws need nothing looked up, and a large batch has no time to ask each of them more than once.
        draws = [piece.draw for piece in drawing if piece.draw]
        special = [
            index
            for index, draw in enumerate(draws)
            if draw.seen or draw.guide or (own := draw.sampling).banned_sequences or own.allowed_tokens
        ]
        guided = [drawing[index] for index in special if draws[index].guide]
        # A mask after a token in flight must wait for that. By then the device has this step's forward pass to run.
        job = None
        dead_ends: list[int] = []
        if guided and not any(isinstance(piece.tokens, InFlight) for piece in guided):
            job = self._masks.start(draws[:])

        def sampling() -> SamplingBatch:
            nonlocal job, dead_ends
            for index in special:
                draws[index] = self._draw(drawing[index])
            if guided and not job:
                job = self._masks.start(draws)
            if not special:
                return build_sampling(draws)
            masks, dead_ends = filter_masks(draws, job.result() if job else None, self.stage.vocabulary)
            return build_sampling(draws, masks)

        try:
            return lead(self.stage, step, sampling), job.postponed if job else (), dead_ends
        finally:
            if job:
                job.end()

    def _draw(self, piece: Slice) -> SamplingMetadata:
        draw, tokens = piece.draw, piece.tokens
        assert draw
        if not isinstance(tokens, InFlight) or not (draw.seen or draw.guide or draw.sampling.banned_sequences):
            return draw
        ahead = self._recent[tokens.plan].results()[tokens.slice].token_ids
        if draw.seen and ahead:
            draw.seen.add(ahead[0])
        return draw._replace(ahead=ahead if draw.guide else (), recent=(*draw.recent, *ahead))


def _read_results(
    slices: Sequence[Slice], order: Sequence[int], wanted: Wanted, packed: NDArray[np.int32]
) -> list[SliceResult]:
    if wanted.unscored == wanted.rows == len(slices):  # the usual step: a token for each, in their order
        return [SliceResult((token,)) if token >= 0 else _BROKEN for token in packed.tolist()]
    drawn = dict(zip(order, packed[: wanted.draws].tolist(), strict=True))
    table = packed[wanted.draws :].reshape(-1, 1 + 2 * wanted.alternatives)
    rows: Iterator[tuple[list[int], list[float]]] = zip(table.tolist(), table.view(np.float32).tolist(), strict=True)

    def score(token: int, count: int | None) -> TokenScore:
        (ids, values), count = next(rows), min(count or 0, wanted.alternatives)
        return TokenScore(
            token, values[0], list(zip(ids[1 : 1 + count], values[1 + wanted.alternatives :], strict=False))
        )

    logprobs = {
        index: (score(drawn[index], draw.sampling.logprobs),)
        for index in order[wanted.unscored :]
        if (draw := slices[index].draw)
    }
    results = []
    for index, piece in enumerate(slices):
        tokens = (drawn[index],) if piece.draw else ()
        prompt = [score(token, piece.scoring.alternatives) for token in piece.scoring.targets] if piece.scoring else ()
        broken = -1 in tokens or (prompt and any(math.isnan(each.logprob or 0) for each in prompt))
        results.append(_BROKEN if broken else SliceResult(tokens, logprobs.get(index, ()), prompt))
    return results
