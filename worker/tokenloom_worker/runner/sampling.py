"""Turns draws into a `SamplingBatch`. Nothing is kept between steps, so a draw depends on its inputs alone."""

import hashlib
import math
import struct
from array import array
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom_worker.ops.batch import SamplingBatch
from tokenloom_worker.scheduling.plan import SamplingMetadata

_GREEDY_BELOW = 1e-5  # temperatures; dividing by less could overflow
_BLAKE = hashlib.blake2b(digest_size=8)
_NO_EDITS = (np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, np.bool_))


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1). Changing this function would change every seeded answer."""
    hashed = _BLAKE.copy()  # quicker than a new one
    hashed.update(struct.pack("<qqq", seed, choice, position))
    return (int.from_bytes(hashed.digest(), "little") >> 11) * 2.0**-53


def build_sampling(draws: Sequence[SamplingMetadata], masks: NDArray[np.int32] | None = None) -> SamplingBatch:
    """Presence and frequency count the answer alone; the repetition penalty counts the prompt too."""
    settings: list[float] = []
    starts = [0]
    ids, counts = array("i"), array("i")  # a count is -1 for a token that is only biased
    biases: dict[int, float] = {}  # by edit
    for draw in draws:
        sampling, seen = draw.sampling, draw.seen
        temperature = sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0
        number = uniform(sampling.seed, draw.choice, draw.position) if temperature else 0.0
        settings += temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.repetition_penalty, number
        if seen or sampling.logit_bias or sampling.min_tokens:
            if seen:
                ids += seen.ids
                counts += seen.counts
            for token, bias in _biases(draw).items():
                if seen and token in seen.places:
                    biases[starts[-1] + seen.places[token]] = bias
                else:
                    biases[len(ids)] = bias
                    ids.append(token)
                    counts.append(-1)
        starts.append(len(ids))

    rows = np.frombuffer(bytearray(struct.pack(f"{len(settings)}d", *settings)), np.float64).reshape(-1, 6)
    if not ids:
        return SamplingBatch(rows, np.zeros(len(starts), np.int32), *_NO_EDITS, masks)
    counted, offsets = np.array(counts, np.int32), np.zeros(len(ids), np.float32)
    if biases:
        offsets[list(biases)] = list(biases.values())
    for draw, start, end in zip(draws, starts, starts[1:], strict=False):
        if draw.sampling.presence_penalty or draw.sampling.frequency_penalty:
            answered = start + np.flatnonzero(counted[start:end] > 0)
            offsets[answered] -= draw.sampling.presence_penalty + draw.sampling.frequency_penalty * counted[answered]
    edits = (np.array(starts, np.int32), np.array(ids, np.int32), offsets, counted >= 0)
    return SamplingBatch(rows, *edits, masks)


def _biases(draw: SamplingMetadata) -> Mapping[int, float]:
    sampling = draw.sampling
    if sampling.min_tokens and not draw.may_stop and not draw.guide:  # a mask sees to that itself
        return {**sampling.logit_bias, **dict.fromkeys(sampling.stop_token_ids, -math.inf)}
    return sampling.logit_bias
