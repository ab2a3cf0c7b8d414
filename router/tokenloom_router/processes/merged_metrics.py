"""Makes one set of metrics of those that each of a router's processes has."""

from collections.abc import Callable, Iterable
from operator import add

from prometheus_client.core import Metric
from prometheus_client.samples import Sample

# By the end of a series' name. Every process sees the same workers, so those figures must not add up as the rest do.
_RULES: dict[tuple[str, ...], Callable[[float, float], float]] = {
    ("_workers_ready", "_batch_capacity", "_created", "_start_time_seconds"): min,
    ("_workers_known", "_workers_lost_total", "kv_cache_usage_ratio", "kv_cache_usage_perc", "_reload_failing"): max,
}
_ONE_SERIES = "lora_requests_info"  # its labels are its content


def merge_metrics(processes: Iterable[Iterable[Metric]]) -> list[Metric]:
    families: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for family in (family for process in processes for family in process):
        if family.name in families and family.name.endswith(_ONE_SERIES):
            continue
        _, series = families.setdefault(family.name, (family, {}))
        for sample in family.samples:
            if known := series.get(key := (sample.name, *sample.labels.items())):
                rule = next((rule for ends, rule in _RULES.items() if sample.name.endswith(ends)), add)
                series[key] = known._replace(value=rule(known.value, sample.value))
            else:
                series[key] = sample
    for family, series in families.values():
        family.samples = list(series.values())
    return [family for family, _ in families.values()]
