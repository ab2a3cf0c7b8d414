"""The LoRA gauge in the form that the Gateway API's inference extension reads."""

import time
from collections.abc import Collection

from prometheus_client.core import GaugeMetricFamily

_MOST_NAMES = 256


def lora_info(prefix: str, slots: int, running: Collection[str], waiting: Collection[str]) -> GaugeMetricFamily:
    """One series at any time, whose value says how recent it is."""
    family = GaugeMetricFamily(
        f"{prefix}_lora_requests_info",
        "The adapters that have requests, and the time.",
        labels=["max_lora", "running_lora_adapters", "waiting_lora_adapters"],
    )
    family.add_metric(
        [str(slots), *(",".join(sorted(names)[:_MOST_NAMES]) for names in (running, waiting))], time.time()
    )
    return family
