"""What goes into a step, and how the step loop runs."""

import math
from dataclasses import dataclass

from tokenloom.config.flags import integer, number, option, seconds

PROPOSERS = ("auto", "off", "ngram", "mtp")  # any other value of --speculate names a model


def _stretch(text: str) -> float:
    if number(text) != 0 and not 1 < number(text) < math.inf:
        raise ValueError("expected a number above 1, or 0")
    return float(text)


def _not_empty(text: str) -> str:
    if not text:
        raise ValueError("expected a value")
    return text


@dataclass(frozen=True, kw_only=True)
class SchedulerOptions:
    max_batch_tokens: int | None = option(
        None,
        "Most tokens computed in one step. Unset: 384 on a CPU, else 4096; to embed or rerank, 768 and 16384.",
        integer(1, 65536),
        "N",
        heading="batching",
    )
    max_batch_size: int | None = option(
        None, "Most answers that are generated at once. Unset: 64 on a CPU, else 256.", integer(1, 4096), "N"
    )
    step_stretch: float | None = option(
        None,
        "The factor by which new prompts may slow down running streams; 0 for no limit. "
        "Unset: 0 on a GPU; on a CPU 2.25, and more beside over 8 streams.",
        _stretch,
        "X",
    )
    prefix_cache: bool = option(True, "Reuse the KV cache of prompt prefixes across requests.")
    keep_turns: float = option(
        120.0,
        "For how long a turn that ends in a tool call stays cached ahead of other prefixes; 0 for not at all.",
        seconds,
        "SECONDS",
    )


@dataclass(frozen=True, kw_only=True)
class SpeculationOptions:
    speculate: str = option(
        "auto",
        "Draft tokens ahead, which changes no answer: ngram (prompt lookup), mtp (the checkpoint's MTP layer), "
        "an EAGLE-3 head, a small draft model, or off. auto is mtp if there is such a layer, and ngram too on a CPU.",
        _not_empty,
        "ngram|mtp|MODEL",
        heading="batching",
    )


@dataclass(frozen=True, kw_only=True)
class StepLoopOptions:
    stream_interval: float = option(
        0.02,
        "Hold tokens back for up to this long, to send several in one message; 0 sends each at once.",
        seconds,
        "SECONDS",
        heading="batching",
    )
    step_timeout: float = option(
        300.0, "A worker whose step takes longer than this fails liveness and exits.", seconds, "SECONDS"
    )
