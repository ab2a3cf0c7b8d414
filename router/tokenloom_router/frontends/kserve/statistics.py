"""A model's statistics in Triton's form. They are the router's metrics, so they cover every protocol."""

from collections.abc import Sequence

from prometheus_client.core import Metric

from tokenloom.kserve.v2 import kserve_pb2 as pb
from tokenloom_router.frontends.kserve.tensors import VERSION


def statistics(families: Sequence[Metric], model: str, last_answer: float) -> pb.ModelStatistics:
    def total(name: str) -> float:
        samples = (each for family in families for each in family.samples if each.name == f"tokenloom_router_{name}")
        return sum(each.value for each in samples if each.labels["model"] == model)

    def duration(name: str) -> pb.StatisticDuration:
        return pb.StatisticDuration(count=round(total(f"{name}_count")), ns=round(1e9 * total(f"{name}_sum")))

    success, queue = duration("request_duration_seconds"), duration("queue_wait_seconds")
    instant = pb.StatisticDuration(count=success.count)
    return pb.ModelStatistics(
        name=model,
        version=VERSION,
        last_inference=round(1000 * last_answer),
        inference_count=success.count,
        execution_count=success.count,
        inference_stats=pb.InferStatistics(
            success=success,
            fail=pb.StatisticDuration(count=round(total("requests_total")) - success.count),
            queue=queue,
            compute_input=instant,
            compute_infer=pb.StatisticDuration(count=success.count, ns=max(0, success.ns - queue.ns)),
            compute_output=instant,
        ),
    )
