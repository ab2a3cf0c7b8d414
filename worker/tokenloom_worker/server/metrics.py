"""The worker's Prometheus metrics. The scheduler's own counts are read at scrape time, and cost a step nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenloom.protocol.tokens import AdapterUse
from tokenloom.serving.gateway import lora_info
from tokenloom.serving.latency import latency_histograms

if TYPE_CHECKING:
    from tokenloom_worker.engine import Engine
    from tokenloom_worker.runner.pooling_engine import PoolingEngine

_PREFIX = "tokenloom_worker"


class WorkerMetrics:
    def __init__(self, model: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        requests = Counter(f"{_PREFIX}_requests", "Requests that ended.", ["model", "outcome"], registry=self.registry)
        self._outcomes = {outcome: requests.labels(model, outcome) for outcome in ("ok", "aborted", "error")}
        first_token, inter_token = latency_histograms(_PREFIX, self.registry)
        self._first_token, self._inter_token = first_token.labels(model), inter_token.labels(model)

    def watch(self, engine: Engine) -> None:
        self.registry.register(_EngineCollector(engine))

    def watch_pooling(self, engine: PoolingEngine) -> None:
        self.registry.register(_PoolingCollector(engine))

    def watch_adapters(self, model: str, use: Callable[[], AdapterUse]) -> None:
        self.registry.register(_AdapterCollector(model, use))

    def token(self, now: float, arrived: float | None, previous: float | None, count: int) -> None:
        if arrived is not None:
            self._first_token.observe(now - arrived)
        elif previous is not None:
            self._inter_token.observe(now - previous, count)

    def finished(self, outcome: str) -> None:
        self._outcomes[outcome].inc()

    def text(self) -> str:
        return generate_latest(self.registry).decode()


def _series(model: str, kind: Callable[..., Any], name: str, text: str, value: float) -> Metric:
    family = kind(f"{_PREFIX}_{name}", text, labels=["model"])
    family.add_metric([model], value)
    return cast("Metric", family)


class _AdapterCollector(Collector):
    """No series is an adapter's own, since there may be thousands."""

    def __init__(self, model: str, use: Callable[[], AdapterUse]) -> None:
        self._model = model
        self._use = use

    def collect(self) -> Iterator[Metric]:
        use, gauge, counter = self._use(), GaugeMetricFamily, CounterMetricFamily
        rows = [
            (gauge, "adapter_slots", "Most adapters on the device at once.", use.slots),
            (gauge, "adapters_loaded", "Adapters on the device.", len(use.loaded)),
            (gauge, "adapters_running", "Adapters with choices in the batch.", len(use.running)),
            (gauge, "adapters_waiting", "Adapters whose requests wait for weights or a slot.", len(use.waiting)),
            (gauge, "adapter_device_bytes", "Size of the adapters on the device.", use.device_bytes),
            (gauge, "adapter_host_bytes", "Size of the adapters in host memory.", use.host_bytes),
            (counter, "adapter_reads", "Times that an adapter was read from disk.", use.reads),
            (counter, "adapter_loads", "Times that an adapter was put on the device.", use.loads),
            (counter, "adapter_evictions", "Times that an adapter lost its slot.", use.evictions),
            (counter, "adapter_failures", "Times that an adapter could not be loaded.", use.failures),
        ]
        yield from (_series(self._model, *row) for row in rows)
        yield lora_info(f"{_PREFIX}_", use.slots, use.running, use.waiting)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        scheduler, model = self._engine.scheduler, self._engine.card.name
        load, totals, limits, host = scheduler.load, scheduler.totals, scheduler.limits, scheduler.cache.host
        gauge, counter, moved = GaugeMetricFamily, CounterMetricFamily, scheduler.transfers.totals
        rows = [
            (gauge, "requests_running", "Choices in the batch.", load.running),
            (gauge, "requests_waiting", "Choices that wait for a place in the batch.", load.waiting),
            (gauge, "kv_cache_usage_ratio", "Share of the KV cache that requests hold.", load.kv_cache_usage),
            (gauge, "kv_cache_capacity_tokens", "Size of the KV cache.", limits.tokens_in(limits.blocks)),
            (gauge, "swap_capacity_tokens", "Size of the swap space.", limits.tokens_in(host.size)),
            (gauge, "swap_usage_ratio", "Share of the swap space that holds blocks.", host.used / (host.size or 1)),
            (counter, "swapped_out_tokens", "Tokens copied to the swap space.", limits.tokens_in(host.saved)),
            (counter, "swapped_in_tokens", "Tokens copied back from it.", limits.tokens_in(host.loaded)),
            (counter, "prompt_tokens", "Prompt tokens of admitted requests.", totals.prompt_tokens),
            (counter, "prefix_cache_hit_tokens", "Prompt tokens that the cache supplied.", totals.cached_tokens),
            (counter, "generation_tokens", "Tokens generated.", totals.generated_tokens),
            (counter, "preemptions", "Times that a choice lost its blocks to another.", totals.preemptions),
            (counter, "kv_received_tokens", "Tokens whose blocks came from another worker.", moved.received_tokens),
            (counter, "kv_sent_tokens", "Tokens whose blocks were read for another worker.", moved.sent_tokens),
            (counter, "kv_transfer_failures", "Transfers whose tokens had to be computed here.", moved.failures),
            (counter, "guessed_tokens", "Draft tokens that speculation proposed.", totals.draft_tokens),
            (counter, "accepted_tokens", "Draft tokens that were accepted.", totals.accepted_tokens),
        ]
        if tiles := scheduler.gate.tiles:
            rows += [
                (gauge, "encoder_cache_usage_ratio", "Share of the encoder cache that holds tiles.", tiles.usage),
                (gauge, "encoder_cache_capacity_tiles", "Size of the encoder cache.", tiles.capacity),
                (counter, "encoder_cache_hit_tiles", "Image tiles that the encoder cache supplied.", tiles.hits),
                (counter, "encoded_tiles", "Image tiles that went through the vision tower.", tiles.encoded),
            ]
        yield from (_series(model, *row) for row in rows)
        config = gauge(
            f"{_PREFIX}_cache_config_info", "The KV cache's shape.", labels=["model", "block_size", "num_gpu_blocks"]
        )
        config.add_metric([model, str(limits.block_size), str(limits.blocks // len(limits.groups))], 1)
        yield config
        yield from _of_any_model(self._engine)


class _PoolingCollector(Collector):
    def __init__(self, engine: PoolingEngine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        load, totals = self._engine.queue.load, self._engine.totals
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        rows = [
            (gauge, "requests_running", "Choices in the batch.", load.running),
            (gauge, "requests_waiting", "Choices that wait for a place in the batch.", load.waiting),
            (counter, "prompt_tokens", "Prompt tokens of admitted requests.", totals.tokens),
            (counter, "pooled_texts", "Texts that were embedded, or pairs that were scored.", totals.texts),
            (counter, "pooling_steps", "Steps that those were batched into.", totals.steps),
        ]
        yield from (_series(self._engine.card.name, *row) for row in rows)
        yield from _of_any_model(self._engine)


def _of_any_model(engine: Engine | PoolingEngine) -> Iterator[Metric]:
    gauge, model = GaugeMetricFamily, engine.card.name
    fallback = gauge(f"{_PREFIX}_op_fallback", "1 for each op that runs as its reference op.", labels=["model", "op"])
    for op in engine.fallbacks:
        fallback.add_metric([model, op], 1)
    yield fallback
    weights = gauge(f"{_PREFIX}_weight_bytes", "Size of the weights that each rank holds.", labels=["model", "rank"])
    for rank, size in enumerate(engine.weight_bytes):
        weights.add_metric([model, str(rank)], size)
    yield weights
