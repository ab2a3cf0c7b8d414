"""`tokenloom bench`: throughput and latency of a running router, at one load or at rising ones."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenloom.cli.target import Target, connect, generates, ready_models
from tokenloom.config.flags import Command, integer, option

Figures = dict[str, float]

_positive = integer(1, 2**31 - 1)
_FEWEST_REQUESTS = 4  # at one load of a sweep
_COLUMNS = (  # two lines of heading, a figure, and its decimals
    ("", "concurrency", "concurrency", 0),
    ("output", "tokens/s", "output_tokens_per_second", 1),
    ("request", "p50 ms", "request_p50_ms", 0),
    ("first token", "p50 ms", "first_token_p50_ms", 1),
    ("", "p99 ms", "first_token_p99_ms", 1),
    ("inter token", "p50 ms", "inter_token_p50_ms", 1),
    ("", "p99 ms", "inter_token_p99_ms", 1),
)


@dataclass(frozen=True)
class Workload:
    model: str = option("", "A model or an adapter. Needed only if the router has several models.", metavar="NAME")
    requests: int = option(32, "Requests to send. A sweep's lower loads send fewer, in proportion.", _positive, "N")
    concurrency: int = option(32, "Requests in flight at once.", _positive, "N")
    input_tokens: int = option(128, "Random tokens in each prompt.", _positive, "N")
    output_tokens: int = option(128, "Tokens in each answer.", _positive, "N")
    sweep: bool = option(False, "Run at 1, 2, 4 and so on up to --concurrency, and draw throughput against latency.")
    json: bool = option(False, "Print the figures as JSON; for a sweep, a list of them.")


def percentile(values: Sequence[float], share: float) -> float:
    """By nearest rank."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def _bench(workload: Workload, target: Target) -> None:
    import uvloop

    from tokenloom.load import drive, random_prompts

    with connect(target) as client:
        models = ready_models(client, target)
        vocab_size = min(model.vocab_size for model in [*filter(generates, models)] or models)

    def measure(requests: int, concurrency: int) -> Figures:
        prompts = random_prompts(requests, workload.input_tokens, vocab_size)
        load = prompts, workload.output_tokens, min(requests, concurrency), workload.model
        timings = uvloop.run(drive(target.address, *load, api_key=target.api_key, tls=target.client_tls()))
        figures = {
            "seconds": timings.seconds,
            "requests_per_second": requests / timings.seconds,
            "prompt_tokens_per_second": timings.prompt_tokens / timings.seconds,
            "output_tokens_per_second": timings.output_tokens / timings.seconds,
        }
        latencies = {"first_token": timings.first_token, "inter_token": timings.inter_token, "request": timings.whole}
        for name, values in latencies.items():
            figures |= {f"{name}_p{rank}_ms": 1000 * percentile(values, rank / 100) for rank in (50, 99) if values}
        return figures

    if workload.sweep:
        _sweep(workload, measure)
    elif workload.json:
        print(json.dumps(measure(workload.requests, workload.concurrency)))
    else:
        figures = measure(workload.requests, workload.concurrency)
        print(*(f"{name.replace('_', ' '):<26}{value:>10.2f}" for name, value in figures.items()), sep="\n")


def _sweep(workload: Workload, measure: Callable[[int, int], Figures]) -> None:
    def show(cells: Sequence[str]) -> None:
        if not workload.json:
            widths = (max(len(upper), len(lower), 8) for upper, lower, *_ in _COLUMNS)
            print("  ".join(map(str.rjust, cells, widths)).rstrip(), flush=True)

    measure(1, 1)  # so that the lowest load does not pay for a cold server
    show([column[0] for column in _COLUMNS])
    show([column[1] for column in _COLUMNS])
    top, results = workload.concurrency, []
    for level in (*(2**power for power in range((top - 1).bit_length())), top):
        requests = max(level, math.ceil(workload.requests * level / top), min(_FEWEST_REQUESTS, workload.requests))
        results.append(figures := {"concurrency": level, "requests": requests, **measure(requests, level)})
        show([f"{figures[name]:.{decimals}f}" if name in figures else "" for *_, name, decimals in _COLUMNS])
    if workload.json:
        print(json.dumps(results))
        return
    print(f"\n{chart(results, min(100, shutil.get_terminal_size().columns))}")


def chart(results: Sequence[Figures], width: int) -> str:
    """Throughput against latency, in ASCII. Each point is written as its concurrency."""
    import plotext

    times, rates = ([each[name] for each in results] for name in ("request_p50_ms", "output_tokens_per_second"))
    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.plot_size(width, 20)
    figure.axes(False)
    figure.title("output tokens/s, by concurrency")
    figure.label("median ms for a request", "x")
    figure.draw(figure.signal(times, rates, marker=".").lines())
    for each, time, rate in zip(results, times, rates, strict=True):
        figure.draw(figure.text(time, rate, f"[{each['concurrency']}]", alignment="center"))
    for axis, values in (("x", times), ("y", rates)):
        ticks = [float(f"{max(values) / 4:.1g}") * step for step in range(7)]
        figure.ruler(axis).lim(0, 1.1 * max(values)).ticks(ticks, [f"{tick:,.10g}" for tick in ticks])
    return "\n".join(line.rstrip() for line in figure.build().string(colorless=True).splitlines())


COMMAND = Command(
    "Load a running server with random prompts; report throughput and latency.",
    (Workload, Target),
    _bench,
    examples=("--requests 64 --concurrency 16", "--sweep"),
)
