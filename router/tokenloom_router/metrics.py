"""The router's Prometheus metrics, and its workers' where it is asked to pass them on."""

import asyncio
import statistics
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from tokenloom.protocol.request import Usage
from tokenloom.serving.gateway import lora_info, vllm_gauges
from tokenloom.serving.latency import latency_histograms
from tokenloom.worker.v1.worker_pb2 import GetMetricsRequest, GetMetricsResponse
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.keys import Tenant
from tokenloom_router.processes.merged_metrics import merge_metrics
from tokenloom_router.processes.peers import Peers

_PREFIX = "tokenloom_router"
_OUTCOMES = ("ok", "resource_exhausted", "unavailable", "deadline_exceeded", "internal")  # those that alerts watch
_ROUTING_REASONS = ("prefix", "adapter", "spill", "load", "turn")
_LOSS_REASONS = ("closed", "silent", "failed", "drained")
_WAITS = (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class RouterMetrics:
    def __init__(self, fleet: Fleet, include_workers: bool, peers: Peers) -> None:
        self.registry = registry = CollectorRegistry()  # of this process
        self._fleet = fleet
        self._peers = peers
        self._workers = _WorkerCollector(fleet) if include_workers else None
        self._collecting = ThreadPoolExecutor(1)
        self._models: dict[str, ModelMetrics] = {}
        ProcessCollector(registry=registry)
        registry.register(_CpuCollector(peers.number))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"{_PREFIX}_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str, buckets: Iterable[float]) -> Histogram:
            return Histogram(f"{_PREFIX}_{name}_seconds", text, ["model"], registry=registry, buckets=list(buckets))

        self.requests = counter("requests", "Requests that ended.", "model", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that ended.", "model")
        self.cached_tokens = counter("prefix_cache_hit_tokens", "Those that a worker's cache supplied.", "model")
        self.generated_tokens = counter("generation_tokens", "Tokens in the answers of requests that ended.", "model")
        self.failovers = counter("failovers", "Times that a request went on after its worker was lost.", "model")
        self.resumed = counter("resumed", "Requests that went on here after their router was lost.", "model")
        self.failed = counter("failovers_failed", "Requests that ended for their worker's loss.", "model", "reason")
        self.decisions = counter("routing_decisions", "Times that a worker was chosen, and why.", "model", "reason")
        # These name tenants, so they stay out of the registry that anyone may read.
        self._key_requests = Counter(
            f"{_PREFIX}_key_requests", "Requests that ended, by API key.", ["key", "outcome"], registry=None
        )
        self._key_tokens = Counter(f"{_PREFIX}_key_tokens", "Their tokens.", ["key", "kind"], registry=None)
        self.first_token, self.inter_token = latency_histograms(_PREFIX, registry)
        doubling = (0.01 * 2**power for power in range(17))
        self.duration = seconds("request_duration", "From arrival to the end, for requests that succeeded.", doubling)
        self.pause = seconds("failover_pause", "From noticing a worker's loss to a request's next token.", _WAITS)
        self.queue_wait = seconds("queue_wait", "In the router, for a worker with room.", _WAITS)
        peers.provide("metrics", self._collect)
        peers.provide("last answer", lambda model: self.of(model).last_answer)

    def watch(self, requests: Callable[[], Iterable[tuple[str, bool]]]) -> None:
        """`requests` gives the model of each that is in progress, and whether it has a token. A thread calls it."""
        self.registry.register(_FleetCollector(self._fleet, requests))

    async def families(self, tenant: Tenant | None = None) -> list[Metric]:
        """The whole router's, as far as this tenant, or anyone, may read them."""
        processes = await self._peers.gather("metrics", tenant)
        return await asyncio.get_running_loop().run_in_executor(self._collecting, merge_metrics, processes)

    async def seen_by(self, tenant: Tenant | None) -> CollectorRegistry:
        """What a scrape with this tenant's key, or with none, may read. Collect it on a thread."""
        visible = CollectorRegistry(support_collectors_without_names=True)  # for scrapes with ?name[]=
        visible.register(_Collected(await self.families(tenant)))
        if self._workers:
            visible.register(self._workers)
        return visible

    async def last_answer(self, model: str) -> float:
        """In seconds since the epoch, or 0."""
        times: list[float] = await self._peers.gather("last answer", model)
        return max(times)

    def of(self, model: str) -> "ModelMetrics":
        return self._models.get(model) or self._models.setdefault(model, ModelMetrics(self, model))

    def finished(self, model: str, key: str, outcome: str, seconds: float, usage: Usage | None) -> None:
        self.requests.labels(model, outcome).inc()
        if key:
            self._key_requests.labels(key, outcome).inc()
        if usage:
            self.of(model).answered(usage, seconds if outcome == "ok" else None)
        if usage and key:
            self._key_tokens.labels(key, "prompt").inc(usage.prompt_tokens)
            self._key_tokens.labels(key, "generation").inc(usage.completion_tokens)

    async def _collect(self, tenant: Tenant | None) -> list[Metric]:
        by_key = [self._key_requests, self._key_tokens]
        visible = _TenantCollector(tenant, self.registry, by_key) if tenant else self.registry
        return await asyncio.get_running_loop().run_in_executor(self._collecting, lambda: list(visible.collect()))


class ModelMetrics:
    """One model's series. They all start at zero together, so that `rate` sees the first failover too."""

    def __init__(self, families: RouterMetrics, model: str) -> None:
        for outcome in _OUTCOMES:
            families.requests.labels(model, outcome)
        self.last_answer = 0.0  # seconds since the epoch
        self.first_token = families.first_token.labels(model)
        self.inter_token = families.inter_token.labels(model)
        self.pause = families.pause.labels(model)
        self.failovers = families.failovers.labels(model)
        self.resumed = families.resumed.labels(model)
        self._queue_wait = families.queue_wait.labels(model)
        self._duration = families.duration.labels(model)
        self._decisions = {reason: families.decisions.labels(model, reason) for reason in _ROUTING_REASONS}
        self._failed = {reason: families.failed.labels(model, reason) for reason in ("no_worker", "poison")}
        self._prompt_tokens = families.prompt_tokens.labels(model)
        self._cached_tokens = families.cached_tokens.labels(model)
        self._generated_tokens = families.generated_tokens.labels(model)

    def placed(self, reason: str, waited: float) -> None:
        self._decisions[reason].inc()
        self._queue_wait.observe(waited)

    def gave_up(self, reason: str) -> None:
        self._failed[reason].inc()

    def answered(self, usage: Usage, seconds: float | None) -> None:
        self.last_answer = time.time()
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        self._generated_tokens.inc(usage.completion_tokens)
        if seconds is not None:
            self._duration.observe(seconds)


class _Collected(Collector):
    def __init__(self, families: Sequence[Metric]) -> None:
        self._families = families

    def collect(self) -> Sequence[Metric]:
        return self._families


class _CpuCollector(Collector):
    """A process fills one core at most, and the sum over a router's processes would not show that one has."""

    def __init__(self, number: int) -> None:
        self._number = number

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(f"{_PREFIX}_cpu_seconds", "CPU time of each process.", labels=["process"])
        family.add_metric([str(self._number)], time.process_time())
        yield family


class _TenantCollector(Collector):
    def __init__(self, tenant: Tenant, public: Collector, by_key: Iterable[Collector]) -> None:
        self._tenant = tenant
        self._public = public
        self._by_key = by_key

    def collect(self) -> Iterator[Metric]:
        yield from self._public.collect()
        for family in (family for counter in self._by_key for family in counter.collect()):
            if self._tenant.metrics != "all":
                family.samples = [each for each in family.samples if each.labels["key"] == self._tenant.name]
            yield family


class _FleetCollector(Collector):
    """Read at scrape time, so that they cost a request nothing."""

    def __init__(self, fleet: Fleet, requests: Callable[[], Iterable[tuple[str, bool]]]) -> None:
        self._fleet = fleet
        self._requests = requests

    def collect(self) -> Iterator[Metric]:
        ready, requests = list(self._fleet.ready()), Tally(self._requests())
        models = sorted({*list(self._fleet.models), *(model for model, _ in requests)}) or [""]
        batches: Tally[str] = Tally()
        for session in ready:
            batches[session.card.name] += session.card.max_batch_size
        queued, running = ({model: requests[model, started] for model in models} for started in (False, True))
        for name, text, values in (
            ("requests_queued", "Requests that have no token yet", queued),
            ("requests_running", "Requests that have begun to answer", running),
            ("workers_ready", "Workers that take requests", Tally(session.card.name for session in ready)),
            ("batch_capacity", "Choices that those workers can run at once", batches),
        ):
            yield GaugeMetricFamily(f"{_PREFIX}_{name}", f"{text}.", sum(values.values()))
            family = GaugeMetricFamily(f"{_PREFIX}_model_{name}", f"{text}, by model.", labels=["model"])
            for model in models:
                family.add_metric([model], values[model])
            yield family
        yield GaugeMetricFamily(f"{_PREFIX}_workers_known", "Addresses, ready or not.", len(self._fleet.links))
        usage = statistics.fmean([session.load.kv_cache_usage for session in ready] or [0])
        yield GaugeMetricFamily(f"{_PREFIX}_kv_cache_usage_ratio", "The mean over ready workers.", usage)
        yield from vllm_gauges(
            {
                model: (running[model], queued[model], [each.load for each in ready if each.card.name == model])
                for model in models
                if model
            }
        )
        lost = CounterMetricFamily(f"{_PREFIX}_workers_lost", "Sessions with workers that ended.", labels=["reason"])
        for reason in _LOSS_REASONS:
            lost.add_metric([reason], self._fleet.losses[reason])
        yield lost
        if slots := sum(session.adapter_slots for session in ready):
            uses = [session.adapters for session in ready]
            names = {name for use in uses for name in use.running}, {name for use in uses for name in use.waiting}
            yield from (lora_info(prefix, slots, *names) for prefix in (f"{_PREFIX}_", "vllm:"))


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
        ready = list(self._fleet.ready())
        calls = (session.ask(session.stub.GetMetrics, GetMetricsRequest(), 2) for session in ready)
        answers = zip(ready, await asyncio.gather(*calls, return_exceptions=True), strict=True)
        return [(session.address, answer.text) for session, answer in answers if isinstance(answer, GetMetricsResponse)]
