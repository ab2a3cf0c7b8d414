"""What `tokenloom quantize` shows: its progress, then size and quality before and after."""

import logging
import shlex
import signal
import sys
import time

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID
from rich.table import Column, Table

from tokenloom.config.engine import EngineOptions
from tokenloom.sizes import format_size
from tokenloom_worker.calibration.options import QuantizeOptions
from tokenloom_worker.calibration.quantize import Report, quantize

log = logging.getLogger(__name__)

_LOG_EVERY = 5.0  # seconds


def run(options: QuantizeOptions, loading: EngineOptions) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the draft is taken away
    bars = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True), transient=True)
    tasks: dict[str, TaskID] = {}
    due = 0.0

    def progress(doing: str, done: int, total: int) -> None:
        nonlocal due
        if sys.stderr.isatty():
            if doing not in tasks:
                tasks[doing] = bars.add_task(f"{doing.capitalize()} layers", total=total)
                bars.start()  # not before, since the hub client draws its own bars
            bars.update(tasks[doing], completed=done)
        elif time.monotonic() >= due or done in (0, total):
            due = time.monotonic() + _LOG_EVERY
            log.info("%s: %d of %d layers", doing, done, total)

    try:
        report = quantize(options, loading, progress)
    finally:
        if tasks:
            bars.stop()
    _show(report, options)


def _show(report: Report, options: QuantizeOptions) -> None:
    quality, (before, after) = report.quality, (report.bytes_before, report.bytes_after)
    scheme = options.scheme + (f", {options.kv_scales} cache" if options.kv_scales else "")
    table = Table("", *(Column(name, justify="right") for name in ("original", scheme, "change")), box=None)
    table.add_row("weights", format_size(before), format_size(after), f"{after / before - 1:+.0%}")
    perplexities = (f"{each:.3f}" for each in (quality.original_perplexity, quality.perplexity))
    table.add_row("perplexity", *perplexities, f"{quality.change:+.2%} +/- {quality.error:.2%}")
    table.add_row("KL divergence", "", f"{quality.divergence:.4f}")
    table.add_row("same best token", "", f"{quality.agreement:.1%}")
    print(f"Calibrated on {report.calibration_tokens} tokens, and measured on {report.scored_tokens} others.")
    Console().print(table)
    print("Serve it with:", shlex.join(["tokenloom", "serve", options.out, *report.flags]))
