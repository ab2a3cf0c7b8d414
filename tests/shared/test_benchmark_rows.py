"""What the benchmark sends, whom it runs, and what it reports. The engines here only pretend to take time."""

import contextlib
import importlib
import re
import statistics
from collections import Counter
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import COMMANDS
from benchmarks.harness import comparison, interface
from benchmarks.harness.comparison import Comparison, EnginePool, Trials
from benchmarks.harness.interface import Answer, Setup, Timetable, Traffic
from benchmarks.harness.results import Entry, Row, load_rows
from benchmarks.harness.workloads import RATE, WORKLOADS, PromptSource, Shape, poisson
from benchmarks.suites.peers import report
from benchmarks.suites.peers.sweep import GOOD_RATE, sweep

PROMPTS = PromptSource(50_000, list)


class Pretender:
    weight_bytes = 1

    def __init__(self, pace, runs, name):
        self.pace, self.runs, self.name = pace, runs, name

    def run(self, traffic):
        self.runs[self.name, traffic.lengths[0]] += 1
        if self.pace is None:
            raise RuntimeError("no such library")
        return [Answer(0, [self.pace * (1 + index) for index in range(length)]) for length in traffic.lengths]


def test_the_mixed_and_prefix_workloads_have_their_stated_shapes_and_never_the_same_tokens():
    first, second = (WORKLOADS["mixed"].full.traffic(PROMPTS) for _ in range(2))
    lengths = [len(prompt) for prompt in first.prompts]
    assert (len(lengths), first.in_flight) == (96, 32)
    assert statistics.median(lengths) == pytest.approx(200, rel=0.2)
    assert statistics.median(first.lengths) == pytest.approx(100, rel=0.2)
    assert max(lengths) <= 1500
    assert max(first.lengths) <= 400
    assert (lengths, first.lengths) == ([len(prompt) for prompt in second.prompts], second.lengths)
    assert first.prompts != second.prompts
    prompts = WORKLOADS["prefix"].full.traffic(PROMPTS).prompts
    assert list(Counter(tuple(prompt[:1024]) for prompt in prompts).values()) == [8] * 16
    assert len({tuple(prompt[1024:]) for prompt in prompts}) == 128


def test_every_benchmark_command_leads_to_code_that_imports():
    assert all(callable(importlib.import_module(f"benchmarks.{module}").main) for module, _ in COMMANDS.values())


def test_steady_arrivals_have_their_rate_and_exponential_gaps_and_wait_for_no_answer():
    traffic = poisson(Shape(4000, 1, 1, 1).traffic(PROMPTS), 50)
    gaps = [later - earlier for earlier, later in zip(traffic.arrivals, traffic.arrivals[1:], strict=False)]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((1 / 50, 1 / 50), rel=0.1)
    assert traffic.in_flight == 4000


def test_a_timetable_waits_for_an_arrival_only_while_the_engine_has_work(monkeypatch):
    now = [100]
    monkeypatch.setattr(interface, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    timetable = Timetable(Traffic([[1]] * 4, [1] * 4, 4, arrivals=[5, 7, 8, 60]))
    assert list(timetable.due(running=0)) == [(0, 100)]
    assert (list(timetable.due(running=1)), timetable.seconds_to_next()) == ([], 2)
    now[0] = 104
    assert list(timetable.due(running=1)) == [(1, 102), (2, 103)]
    assert list(timetable.due(running=0)) == [(3, 104)]
    assert timetable.is_over


def test_a_rate_counts_the_idle_time_that_a_timetable_skipped():
    traffic, mixed = Traffic([[1]] * 2, [2] * 2, 2, arrivals=[5, 13]), WORKLOADS["mixed"]
    answers = [Answer(100, [101, 102]), Answer(102, [103, 104])]  # the second was sent 6 s early
    assert mixed.read(mixed.full, traffic, answers)["tokens/s"] == 4 / 10


class Saturating:
    """Past its capacity in requests a second, first tokens come late."""

    weight_bytes = 1

    def __init__(self, capacity):
        self.capacity = capacity

    def run(self, traffic):
        is_late = traffic.arrivals and len(traffic.arrivals) / traffic.arrivals[-1] > self.capacity
        first = 5 if is_late else 0.1
        return [Answer(0, [first + 0.1 * index for index in range(length)]) for length in traffic.lengths]


def test_the_sweep_finds_the_highest_good_rate_of_each_engines_best_settings(monkeypatch):
    monkeypatch.setattr(comparison, "_SETTLE", 0)
    capacities = {("a", "slow"): 0.6, ("a", "fast"): 2.4, ("a", "middling"): 1.2, ("b", "only"): 0.6, ("c", "only"): 0}
    setups = [
        Setup(engine, "1", settings, partial(contextlib.nullcontext, Saturating(capacity)))
        for (engine, settings), capacity in capacities.items()
    ]
    entries = sweep(Shape(2000, 1, 1, 10), setups, EnginePool(), PROMPTS)  # alone, a request takes 1 s
    found = {engine: (entry.settings, entry.median(GOOD_RATE)) for engine, entry in entries.items()}
    assert found == {"a": ("fast", 2), "b": ("only", 0.5), "c": ("only", 0)}
    assert [entries["a"].median(f"{name} limit") for name in ("first token", "inter-token")] == [1, 0.5]


def test_long_context_counts_as_decoding_only_what_follows_the_last_first_token():
    shape = Shape(2, 2, 100, 3)
    answers = [Answer(10, [12, 13, 14.5]), Answer(10, [14, 14.5, 15])]
    figures = WORKLOADS["long"].read(shape, shape.traffic(PROMPTS), answers)
    assert figures == {"prompt tokens/s": 200 / 4, "decode tokens/s": 3 / 1}


def test_peers_run_at_their_best_settings_until_they_cannot_win_and_trials_are_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "_SETTLE", 0)
    runs = Counter()

    def setup(engine, settings, pace):
        return Setup(engine, "1", settings, lambda: contextlib.nullcontext(Pretender(pace, runs, settings)))

    peers = [setup("a", "good", 0.11), setup("a", "best", 0.1), setup("a", "absent", None), setup("a", "hopeless", 1)]
    peers += [setup("b", "behind", 0.13), setup("c", "outclassed", 0.2)]
    for _ in range(2):
        compared = Comparison(WORKLOADS["solo"], PROMPTS, EnginePool(), Trials(tmp_path / "trials.json"))
        chosen = compared.choose(peers)
    entries = compared.run([setup("tokenloom", "ours", 0.5)], chosen, 3)
    assert {name: (entry.settings, entry.figures[RATE]) for name, entry in entries.items()} == {
        "tokenloom": ("ours", [2] * 3),
        "a": ("best", [10] * 3),
        "b": ("behind", [7.6923]),
    }
    assert compared.left_out == {"c": "2.0x the best peer's time in the trial, with outclassed"}
    tried = {name: count for (name, length), count in runs.items() if length == WORKLOADS["solo"].trial.answer}
    assert tried == {"good": 1, "best": 1, "behind": 1, "outclassed": 1}


def test_an_engine_that_cannot_start_is_tried_once_and_is_an_error_in_every_row():
    starts = []

    def start():
        starts.append(1)
        raise RuntimeError("no kernel for this CPU")

    engines = EnginePool()
    for name in ("solo", "batch"):
        compared = Comparison(WORKLOADS[name], PROMPTS, engines)
        assert compared.choose([Setup("peer", "1", "W4A16", start)]) == []
        assert compared.left_out == {"peer": "failed: no kernel for this CPU"}
    assert starts == [1]


def solo_row(own, format="int8", machine="2 cores", **more):
    rates = {"tokenloom": own, "slow": 50, "fast": 100}
    entries = {name: Entry("1.0", "", 200, {RATE: [rate]}) for name, rate in rates.items()}
    return Row("135M", format, "solo", machine, "abc", 100, entries, **more)


def rendered(folder, *rows):
    for row in rows:
        row.save(folder)
    report.write_page(load_rows(folder), folder)
    return (folder / "README.md").read_text()


def test_the_page_compares_kept_rows_with_the_fastest_peer_and_the_ceiling_and_names_losses_and_gaps(tmp_path):
    ceilings = {RATE: 1000, "bandwidth": 4e10, "arithmetic": 2e11}
    text = rendered(tmp_path, solo_row(130, "16-bit", ceilings=ceilings), solo_row(90, "Q4_K_M", ceilings=ceilings))
    assert "| 135M | 16-bit | solo | 128 / 128 | 130.0 | fast | 100.0 | 1.30x | 13% | `abc` |" in text
    assert "| 135M, Q4_K_M, solo | tokens/s | fast | 90.0 | 100.0 |" in text
    assert "| 135M | Q4_K_M | batch, prefill |" in text
    assert "| 360M | int8 | all |" in text
    assert "0.90x fast" in ElementTree.parse(tmp_path / "2-cores.svg").getroot().itertext()


def test_a_row_from_another_machine_replaces_none_and_gets_a_section_of_its_own(tmp_path):
    rows = solo_row(150, "int8", "A(R) (big)"), solo_row(120, "int8", "B"), solo_row(130, "int4", "B")
    _, fuller, other = rendered(tmp_path, *rows).split("\n## On ")
    assert [re.findall(r"\| (\d\.\d\dx) \|", each) for each in (fuller, other)] == [["1.20x", "1.30x"], ["1.50x"]]
    assert "| 135M | int4 | all |" in other
    assert "1.50x fast" in ElementTree.parse(tmp_path / "A-big.svg").getroot().itertext()


def test_a_shortened_row_is_kept_beside_the_full_one_with_its_scale_and_size(tmp_path):
    text = rendered(tmp_path, solo_row(130), solo_row(90, scale=0.25))
    assert "| 135M | int8 | solo | 128 / 128 | 130.0 |" in text
    assert "| 135M | int8 | solo, scale 0.25 | 32 / 32 | 90.0 |" in text
    assert "| 135M, int8, solo, scale 0.25 | tokens/s | fast | 90.0 | 100.0 |" in text


def test_quality_is_printed_and_stays_off_the_page(tmp_path):
    entries = {"tokenloom": Entry("", "", 100, {"perplexity change": [0.01], "KL": [0.0123]})}
    quality = Row("135M", "int8", "quality", "2 cores", "abc", 100, entries)
    assert "| 135M | int8 | tokenloom | 1.000 | +1.00% | 0.0123 |" in report.tables([quality])
    assert "0.0123" not in rendered(tmp_path, solo_row(130), quality)
