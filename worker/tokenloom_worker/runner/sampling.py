"""Turns draws into a `SamplingBatch`. Nothing is kept between steps, so a draw depends on its inputs alone."""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tokenloom_worker.ops.interface import SamplingBatch
from tokenloom_worker.scheduling.plan import Draw

_GREEDY_BELOW = 1e-5  # temperatures; dividing by less could overflow


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1). Changing this function would change every seeded answer."""
    digest = hashlib.blake2b(struct.pack("<qqq", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def build_sampling(draws: Sequence[Draw]) -> SamplingBatch:
    settings, starts = [], [0]
    ids: list[int] = []
    offsets: list[float] = []
    repeated: list[bool] = []
    for draw in draws:
        sampling = draw.sampling
        temperature = sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0
        number = uniform(sampling.seed, draw.choice, draw.position) if temperature else 0.0
        settings.append(
            (temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.repetition_penalty, number)
        )

        seen = set(draw.history) if sampling.repetition_penalty != 1 else set()
        edits = dict.fromkeys(seen, 0.0) | _offsets(draw)
        ids += edits
        offsets += edits.values()
        repeated += [token in seen for token in edits]
        starts.append(len(ids))
    return SamplingBatch(
        np.array(settings, np.float64),
        np.array(starts, np.int32),
        np.array(ids, np.int32),
        np.array(offsets, np.float32),
        np.array(repeated, np.bool_),
    )


def _offsets(draw: Draw) -> dict[int, float]:
    """Presence and frequency count the answer alone; the repetition penalty counts the prompt too."""
    sampling = draw.sampling
    offsets = dict(sampling.logit_bias)
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token, count in Counter(draw.history[draw.prompt_length :]).items():
            offsets[token] = offsets.get(token, 0.0) - sampling.presence_penalty - sampling.frequency_penalty * count
    if draw.position - draw.prompt_length < sampling.min_tokens:
        offsets |= dict.fromkeys(sampling.stop_token_ids, -math.inf)
    return offsets
