"""The router's Prometheus metrics, and its workers' where it is asked to pass them on."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from tokenloom.request import Usage
from tokenloom.serving.latency import latency_histograms
from tokenloom_router.fleet.fleet import Fleet

_PREFIX = "tokenloom_router"


@dataclass(frozen=True)
class ModelMetrics:
    first_token: Histogram
    inter_token: Histogram
    failovers: Counter


class RouterMetrics:
    def __init__(self, fleet: Fleet, include_workers: bool) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"{_PREFIX}_{name}", text, ["model", *labels], registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"{_PREFIX}_{name}", text, registry=registry)

        self.queued = gauge("requests_queued", "Requests that have no token yet.")
        self.running = gauge("requests_running", "Requests that have begun to answer.")
        gauge("workers_ready", "Workers that take requests.").set_function(lambda: len(fleet.ready))
        self._requests = counter("requests", "Requests that ended.", "outcome")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that ended.")
        self._cached_tokens = counter("prefix_cache_hit_tokens", "Those of them that a worker's cache supplied.")
        self._generated_tokens = counter("generation_tokens", "Tokens in the answers of requests that ended.")
        self._failovers = counter("failovers", "Times that a request went on after its worker was lost.")
        self._first_token, self._inter_token = latency_histograms(_PREFIX, registry)
        self._duration = Histogram(
            f"{_PREFIX}_request_duration_seconds",
            "From arrival to the end, for requests that succeeded.",
            ["model"],
            registry=registry,
            buckets=[0.01 * 2**power for power in range(17)],
        )
        if include_workers:
            registry.register(_WorkerCollector(fleet))

    def of(self, model: str) -> ModelMetrics:
        return ModelMetrics(
            self._first_token.labels(model), self._inter_token.labels(model), self._failovers.labels(model)
        )

    def finished(self, model: str, outcome: str, seconds: float, usage: Usage | None) -> None:
        self._requests.labels(model, outcome).inc()
        if outcome == "ok":
            self._duration.labels(model).observe(seconds)
        if usage:
            self._prompt_tokens.labels(model).inc(usage.prompt_tokens)
            self._cached_tokens.labels(model).inc(usage.cached_tokens)
            self._generated_tokens.labels(model).inc(usage.completion_tokens)


class _WorkerCollector(Collector):
    """Adds a `worker` label to the workers' own metrics. One that does not answer is left out."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for address, text in asyncio.run_coroutine_threadsafe(self._scrape(), self._loop).result():
            for family in text_string_to_metric_families(text):
                if family.name.startswith("tokenloom_"):
                    target = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                    target.samples += [
                        each._replace(labels=each.labels | {"worker": address}) for each in family.samples
                    ]
        return iter(merged.values())

    async def _scrape(self) -> list[tuple[str, str]]:
        links = list(self._fleet.ready)
        texts = await asyncio.gather(*(link.scrape() for link in links), return_exceptions=True)
        return [(link.address, text) for link, text in zip(links, texts, strict=True) if isinstance(text, str)]
