"""Divides one device's memory among several models, by need."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.errors import StartupError
from tokenloom.sizes import format_size

# A model's needs are estimates, so one that has no use for more memory still gets a margin.
_MARGIN, _MARGIN_BYTES = 0.25, 512 << 20


@dataclass(frozen=True)
class Demand:
    """In bytes, for all of a model's workers."""

    model: str
    budget: int  # what they could fill if they were alone
    least: int
    per_request: int = 0  # of KV cache, for a typical one. 0 if the model takes no more than its least.


def divide(demands: Sequence[Demand]) -> list[float]:
    """Each gets its least. The rest goes to KV caches, so that each holds as many typical requests."""
    least = [each.least / each.budget for each in demands]
    if (spare := 1 - sum(least)) < 0:
        needs = ", ".join(f"{each.model} {format_size(each.least)}" for each in demands)
        raise StartupError(
            f"the models need {format_size(sum(each.least for each in demands))} ({needs}), but only "
            f"{format_size(min(each.budget for each in demands))} may be filled; "
            "give --quantize int8 or a lower --max-model-len, or serve fewer"
        )
    shares = [own + spare * own / sum(least) for own in least]
    if not (growth := sum(each.per_request for each in demands)):
        return shares
    shares = [
        own if each.per_request else min(most, (1 + _MARGIN) * own + _MARGIN_BYTES / each.budget)
        for each, own, most in zip(demands, least, shares, strict=True)
    ]
    spare = 1 - sum(shares)
    return [own + spare * each.per_request / growth for each, own in zip(demands, shares, strict=True)]
