"""The latency histograms that router and worker both keep. The buckets extend OpenTelemetry's."""

from prometheus_client import CollectorRegistry, Histogram

_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160)
_INTER_TOKEN = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 10)


def observe_tokens(histogram: Histogram, seconds: float, tokens: int) -> None:
    """Tokens that one step yields share the time since those before them."""
    for _ in range(tokens):
        histogram.observe(seconds / tokens)


def latency_histograms(prefix: str, registry: CollectorRegistry) -> tuple[Histogram, Histogram]:
    """Time to the first token, and time between tokens."""

    def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"{prefix}_{name}_seconds", text, ["model"], registry=registry, buckets=buckets)

    return (
        histogram("time_to_first_token", "From a request's arrival to its first token.", _FIRST_TOKEN),
        histogram("inter_token_latency", "Between one token of a choice and the next.", _INTER_TOKEN),
    )
