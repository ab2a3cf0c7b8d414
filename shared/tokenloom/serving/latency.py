"""The latency histograms that router and worker both keep. The buckets extend OpenTelemetry's."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160)
_INTER_TOKEN = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0)


class TokenGaps:
    """One model's times between tokens. One thread writes here, so it needs none of the library's locks."""

    def __init__(self) -> None:
        self.counts = [0] * (len(_INTER_TOKEN) + 1)
        self.seconds = 0.0

    def observe(self, seconds: float, tokens: int) -> None:
        """Tokens that one step yields share the time since those before them."""
        if tokens:
            self.counts[bisect_left(_INTER_TOKEN, seconds / tokens)] += tokens
            self.seconds += seconds


class InterTokenHistogram(Collector):
    def __init__(self, name: str) -> None:
        self._name = name
        self._models: dict[str, TokenGaps] = {}

    def labels(self, model: str) -> TokenGaps:
        return self._models.setdefault(model, TokenGaps())

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, "Between one token of a choice and the next.", labels=["model"])
        bounds = [*map(floatToGoString, (*_INTER_TOKEN, math.inf))]
        for model, gaps in list(self._models.items()):
            family.add_metric([model], [*zip(bounds, itertools.accumulate(gaps.counts), strict=True)], gaps.seconds)
        yield family


def latency_histograms(prefix: str, registry: CollectorRegistry) -> tuple[Histogram, InterTokenHistogram]:
    """Time to the first token, and time between tokens."""
    name, text = f"{prefix}_time_to_first_token_seconds", "From a request's arrival to its first token."
    first_token = Histogram(name, text, ["model"], registry=registry, buckets=_FIRST_TOKEN)
    registry.register(inter_token := InterTokenHistogram(f"{prefix}_inter_token_latency_seconds"))
    return first_token, inter_token
