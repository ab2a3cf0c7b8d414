"""How the benchmark of the layer kinds takes turns, and what it writes. The engines here only pretend to take time."""

import contextlib

import pytest

from benchmarks.harness import comparison
from benchmarks.harness.interface import Answer, Setup
from benchmarks.harness.results import Row, load_rows
from benchmarks.harness.workloads import PromptSource
from benchmarks.suites.kinds import report
from benchmarks.suites.kinds.rows import WORKLOADS, measure


class Pretender:
    weight_bytes = 1

    def __init__(self, pace):
        self.pace = pace

    def run(self, traffic):
        return [Answer(0, [self.pace * (1 + index) for index in range(length)]) for length in traffic.lengths]


def setup(engine, settings, pace):
    return Setup(engine, "", settings, lambda: contextlib.nullcontext(Pretender(pace)))


@pytest.mark.parametrize(("pace", "cell"), [(0.05, "20.0 / 10.0 = 2.00x"), (0.125, "8.0 / 10.0 = **0.80x**")])
def test_the_page_holds_tokenloom_to_the_best_settings_of_llama_cpp(tmp_path, monkeypatch, pace, cell):
    monkeypatch.setattr(comparison, "_SETTLE", 0)
    own, peers = setup("tokenloom", "", pace), [setup("llama.cpp", "slow", 0.2), setup("llama.cpp", "fast", 0.1)]
    entries = measure(WORKLOADS["solo"], PromptSource(100), comparison.EnginePool(), own, peers, repeats=2)
    assert [len(entry.figures["tokens/s"]) for entry in entries.values()] == [3, 2]
    Row("convolution", "int4", "solo", "2 cores", "abc", 1_170_000_000, entries).save(tmp_path)
    report.write_page(load_rows(tmp_path), tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert f"| `convolution` | LFM2-1.2B: 1.17B | int4 | {cell} | not run | not run |" in text
    assert "| `batch` | 16 | 8 / 12 |" in text
