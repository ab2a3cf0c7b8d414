"""Gauges in the forms that gateways and autoscalers read from vLLM."""

import statistics
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from prometheus_client.core import GaugeMetricFamily

from tokenloom.protocol.tokens import Load

_MOST_NAMES = 256


def vllm_gauges(models: Mapping[str, tuple[int, int, Sequence[Load]]]) -> Iterator[GaugeMetricFamily]:
    """Each model has its running requests, its waiting ones, and the loads of its workers."""
    running, waiting, usage = (
        GaugeMetricFamily(f"vllm:{name}", text, labels=["model_name"])
        for name, text in (
            ("num_requests_running", "Requests that have begun to answer."),
            ("num_requests_waiting", "Requests that have no token yet."),
            ("kv_cache_usage_perc", "Share of the KV cache that requests hold, from 0 to 1."),
        )
    )
    for model, (begun, queued, loads) in models.items():
        running.add_metric([model], begun)
        waiting.add_metric([model], queued)
        usage.add_metric([model], statistics.fmean([load.kv_cache_usage for load in loads] or [0]))
    yield from (running, waiting, usage)


def lora_info(prefix: str, slots: int, running: Collection[str], waiting: Collection[str]) -> GaugeMetricFamily:
    """One series at any time, whose value says how recent it is."""
    family = GaugeMetricFamily(
        f"{prefix}lora_requests_info",
        "The adapters that have requests, and the time.",
        labels=["max_lora", "running_lora_adapters", "waiting_lora_adapters"],
    )
    family.add_metric(
        [str(slots), *(",".join(sorted(names)[:_MOST_NAMES]) for names in (running, waiting))], time.time()
    )
    return family
