"""The workloads: the requests that each sends, and the figures that are read from the answers."""

import itertools
import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from benchmarks.harness.interface import Answer, Demands, Traffic
from tokenloom.cli.bench import percentile

RATE, PROMPT_RATE, DECODE_RATE = "tokens/s", "prompt tokens/s", "decode tokens/s"
_SIGMA = 0.8
_LONGEST_PROMPT, _LONGEST_ANSWER = 7.5, 4  # in medians
_TEXT_TOKENS = 512  # no copy-heavy prompt is longer

Figures = dict[str, float]


@dataclass(frozen=True)
class PromptSource:
    """What a model's prompts are made of."""

    vocab_size: int
    texts: Callable[[], Sequence[Sequence[int]]] = tuple


@dataclass(frozen=True)
class Shape:
    requests: int
    in_flight: int
    prompt: int  # tokens of a request's own; 0 for real text
    answer: int
    varied: bool = False  # the two lengths are log-normal medians
    prefixes: int = 0
    prefix: int = 0
    first_text: int = 0

    def scaled(self, factor: float) -> "Shape":
        """The same requests, shorter."""
        prompt, prefix = math.ceil(self.prompt * factor), math.ceil(self.prefix * factor)
        return replace(self, prompt=prompt, prefix=prefix, answer=max(min(self.answer, 2), int(self.answer * factor)))

    @property
    def demands(self) -> Demands:
        prompt, answer = (_LONGEST_PROMPT, _LONGEST_ANSWER) if self.varied else (1, 1)
        context = self.prefix + int((self.prompt or _TEXT_TOKENS) * prompt + self.answer * answer)
        plain = bool(self.prompt) and self.requests == self.in_flight and not self.varied and not self.prefixes
        return Demands(self.in_flight, context, plain, bool(self.prefixes), not self.prompt)

    def traffic(self, source: PromptSource) -> Traffic:
        """Lengths and order are the same every time, and the random tokens never."""
        fixed = random.Random(0)

        def lengths(median: int, longest: float) -> list[int]:
            factors = (
                min(fixed.lognormvariate(0, _SIGMA), longest) if self.varied else 1 for _ in range(self.requests)
            )
            return [math.ceil(median * factor) for factor in factors]

        def tokens(count: int) -> list[int]:
            return random.choices(range(source.vocab_size), k=count)

        own, answers = lengths(self.prompt, _LONGEST_PROMPT), lengths(self.answer, _LONGEST_ANSWER)
        if not self.prompt:
            return Traffic(source.texts()[self.first_text :][: self.requests], answers, self.in_flight)
        prefixes = [tokens(self.prefix) for _ in range(self.prefixes or 1)]
        shared = [prefixes[index % len(prefixes)] for index in range(self.requests)]
        fixed.shuffle(shared)
        return Traffic([each + tokens(count) for each, count in zip(shared, own, strict=True)], answers, self.in_flight)


def poisson(traffic: Traffic, rate: float) -> Traffic:
    """The same requests, arriving at random at `rate` a second, however many are under way."""
    draw = random.Random(0)
    arrivals = list(itertools.accumulate(draw.expovariate(rate) for _ in traffic.prompts))
    return replace(traffic, in_flight=len(arrivals), arrivals=arrivals)


def gaps(answers: Sequence[Answer], since: float = -math.inf, until: float = math.inf) -> list[float]:
    """The waits between two tokens of an answer that end between those times."""
    pairs = (pair for answer in answers for pair in itertools.pairwise(answer.tokens))
    return [later - earlier for earlier, later in pairs if since < later <= until]


def seconds(answers: Sequence[Answer]) -> float:
    return max(answer.tokens[-1] for answer in answers) - min(answer.sent for answer in answers)


def _output(shape: Shape, traffic: Traffic, answers: Sequence[Answer]) -> Figures:
    """It counts the idle time between arrivals, which a `Timetable` skips."""
    planned = traffic.arrivals[-1] - traffic.arrivals[0] if traffic.arrivals else 0
    skipped = max(planned - abs(answers[-1].sent - answers[0].sent), 0)
    return {RATE: sum(traffic.lengths) / (seconds(answers) + skipped)}


def _prefill(shape: Shape, traffic: Traffic, answers: Sequence[Answer]) -> Figures:
    return {PROMPT_RATE: sum(map(len, traffic.prompts)) / seconds(answers)}


def _mixed(shape: Shape, traffic: Traffic, answers: Sequence[Answer]) -> Figures:
    times = {"first token": [answer.tokens[0] - answer.sent for answer in answers], "inter-token": gaps(answers)}
    tails = {f"{name} p{rank}": percentile(each, rank / 100) for name, each in times.items() for rank in (50, 99)}
    return _output(shape, traffic, answers) | tails


def _long(shape: Shape, traffic: Traffic, answers: Sequence[Answer]) -> Figures:
    """The prompts are done, and decoding begins, when the last request has its first token."""
    start, turn = min(answer.sent for answer in answers), max(answer.tokens[0] for answer in answers)
    decoded = sum(time > turn for answer in answers for time in answer.tokens)
    return {
        PROMPT_RATE: sum(map(len, traffic.prompts)) / (turn - start),
        DECODE_RATE: decoded / (start + seconds(answers) - turn),
    }


def _prefix(shape: Shape, traffic: Traffic, answers: Sequence[Answer]) -> Figures:
    """The first request with each prefix is cold, and the others are warm."""
    waits: dict[tuple[int, ...], list[float]] = {}
    for prompt, answer in zip(traffic.prompts, answers, strict=True):
        waits.setdefault(tuple(prompt[: shape.prefix]), []).append(answer.tokens[0] - answer.sent)
    figures = _output(shape, traffic, answers) | {
        "cold first token": statistics.median(each[0] for each in waits.values()),
        "warm first token": statistics.median(wait for each in waits.values() for wait in each[1:]),
    }
    if answers[0].cached is not None:
        figures["hit rate"] = sum(answer.cached or 0 for answer in answers) / sum(map(len, traffic.prompts))
    return figures


@dataclass(frozen=True)
class Workload:
    full: Shape
    trial: Shape  # smaller, to choose among a peer's settings
    read: Callable[[Shape, Traffic, Sequence[Answer]], Figures]
    judged: tuple[str, ...] = (RATE,)

    def resized(self, requests: int) -> "Workload":
        """With this many in flight, and the total in proportion."""
        full = replace(self.full, requests=self.full.requests * requests // self.full.in_flight, in_flight=requests)
        return replace(self, full=full, trial=replace(self.trial, requests=requests, in_flight=requests))

    def scaled(self, factor: float) -> "Workload":
        return replace(self, full=self.full.scaled(factor), trial=self.trial.scaled(factor))


WORKLOADS = {
    "solo": Workload(Shape(1, 1, 128, 128), Shape(1, 1, 48, 48), _output),
    "batch": Workload(Shape(32, 32, 128, 128), Shape(32, 32, 24, 24), _output),
    "prefill": Workload(Shape(4, 4, 1024, 1), Shape(2, 2, 512, 1), _prefill, (PROMPT_RATE,)),
    "mixed": Workload(Shape(96, 32, 200, 100, varied=True), Shape(40, 32, 20, 10, varied=True), _mixed),
    "long": Workload(Shape(2, 2, 6000, 128), Shape(2, 2, 1200, 24), _long, (PROMPT_RATE, DECODE_RATE)),
    "prefix": Workload(
        Shape(128, 4, 32, 32, prefixes=16, prefix=1024), Shape(16, 4, 16, 12, prefixes=2, prefix=256), _prefix
    ),
    "copy": Workload(Shape(3, 1, 0, 160), Shape(1, 1, 0, 96), _output),
}
# What prompt lookup costs where there is nothing to copy. One stream takes prose, as answers to random ids repeat.
LOOKUP_COSTS = {
    "ngram-solo": replace(WORKLOADS["copy"], full=Shape(3, 1, 0, 128, first_text=3)),
    "ngram-batch": WORKLOADS["batch"],
}
