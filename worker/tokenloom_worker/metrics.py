"""The worker's Prometheus metrics. The scheduler's own counts are read at scrape time, and cost a step nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenloom.serving.latency import latency_histograms

if TYPE_CHECKING:
    from tokenloom_worker.engine import Engine

_PREFIX = "tokenloom_worker"


class WorkerMetrics:
    def __init__(self, model: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        requests = Counter(f"{_PREFIX}_requests", "Requests that ended.", ["model", "outcome"], registry=self.registry)
        self._outcomes = {outcome: requests.labels(model, outcome) for outcome in ("ok", "aborted", "error")}
        self._first_token, self._inter_token = (
            each.labels(model) for each in latency_histograms(_PREFIX, self.registry)
        )

    def watch(self, engine: Engine) -> None:
        self.registry.register(_EngineCollector(engine))

    def token(self, now: float, arrived: float | None, previous: float | None) -> None:
        if arrived is not None:
            self._first_token.observe(now - arrived)
        elif previous is not None:
            self._inter_token.observe(now - previous)

    def finished(self, outcome: str) -> None:
        self._outcomes[outcome].inc()

    def text(self) -> str:
        return generate_latest(self.registry).decode()


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        scheduler, model = self._engine.scheduler, self._engine.card.name
        load, totals, limits, host = scheduler.load, scheduler.totals, scheduler.limits, scheduler.host
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        rows = [
            (gauge, "requests_running", "Choices in the batch.", load.running),
            (gauge, "requests_waiting", "Choices that wait for a place in the batch.", load.waiting),
            (gauge, "kv_cache_usage_ratio", "Share of the KV cache that requests hold.", load.kv_cache_usage),
            (gauge, "kv_cache_capacity_tokens", "Size of the KV cache.", limits.blocks * limits.block_size),
            (gauge, "swap_capacity_tokens", "Size of the swap space.", host.size * limits.block_size),
            (gauge, "swap_usage_ratio", "Share of the swap space that holds blocks.", host.used / (host.size or 1)),
            (counter, "swapped_out_tokens", "Tokens copied to the swap space.", host.saved * limits.block_size),
            (counter, "swapped_in_tokens", "Tokens copied back from it.", host.loaded * limits.block_size),
            (counter, "prompt_tokens", "Prompt tokens of admitted requests.", totals.prompt_tokens),
            (counter, "prefix_cache_hit_tokens", "Prompt tokens that the cache supplied.", totals.cached_tokens),
            (counter, "generation_tokens", "Tokens generated.", totals.generated_tokens),
            (counter, "preemptions", "Times that a choice lost its blocks to another.", totals.preemptions),
        ]
        if tiles := scheduler.tiles:
            rows += [
                (gauge, "encoder_cache_usage_ratio", "Share of the encoder cache that holds tiles.", tiles.usage),
                (gauge, "encoder_cache_capacity_tiles", "Size of the encoder cache.", tiles.size),
                (counter, "encoder_cache_hit_tiles", "Image tiles that the encoder cache supplied.", tiles.hits),
                (counter, "encoded_tiles", "Image tiles that went through the vision tower.", tiles.encoded),
            ]
        for kind, name, text, value in rows:
            family = kind(f"{_PREFIX}_{name}", text, labels=["model"])
            family.add_metric([model], value)
            yield family
        fallback = gauge(
            f"{_PREFIX}_op_fallback", "1 for each op that runs as its reference twin.", labels=["model", "op"]
        )
        for op in self._engine.fallbacks:
            fallback.add_metric([model, op], 1)
        yield fallback
        weights = gauge(
            f"{_PREFIX}_weight_bytes", "Size of the weights that each rank holds.", labels=["model", "rank"]
        )
        for rank, size in enumerate(self._engine.weight_bytes):
            weights.add_metric([model, str(rank)], size)
        yield weights
