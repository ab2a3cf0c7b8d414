"""A model's statistics in Triton's form. They are the router's metrics, so they cover every protocol."""

from prometheus_client import Counter, Histogram

from tokenloom.kserve.v2 import kserve_pb2 as pb
from tokenloom_router.frontends.kserve.tensors import VERSION
from tokenloom_router.metrics import RouterMetrics


def statistics(metrics: RouterMetrics, model: str) -> pb.ModelStatistics:
    def total(family: Counter | Histogram, suffix: str) -> float:
        samples = (sample for metric in family.collect() for sample in metric.samples)
        return sum(each.value for each in samples if each.name.endswith(suffix) and each.labels["model"] == model)

    def duration(family: Histogram) -> pb.StatisticDuration:
        return pb.StatisticDuration(count=round(total(family, "_count")), ns=round(1e9 * total(family, "_sum")))

    success, queue = duration(metrics.duration), duration(metrics.queue_wait)
    instant = pb.StatisticDuration(count=success.count)
    return pb.ModelStatistics(
        name=model,
        version=VERSION,
        last_inference=round(1000 * metrics.of(model).last_answer),
        inference_count=success.count,
        execution_count=success.count,
        inference_stats=pb.InferStatistics(
            success=success,
            fail=pb.StatisticDuration(count=round(total(metrics.requests, "_total")) - success.count),
            queue=queue,
            compute_input=instant,
            compute_infer=pb.StatisticDuration(count=success.count, ns=max(0, success.ns - queue.ns)),
            compute_output=instant,
        ),
    )
