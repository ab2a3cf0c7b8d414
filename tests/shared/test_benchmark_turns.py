"""Which of a peer's settings a benchmark repeats, and which it reports."""

from collections import Counter

from benchmarks.turns import measure
from benchmarks.workloads import Contender, Workload


def test_only_settings_that_could_still_win_are_repeated_and_the_best_of_each_engine_is_reported():
    runs, workload = Counter(), Workload(1, 128, 100)

    def timed(engine, settings, *seconds):
        def run(given):
            runs[settings] += 1
            return seconds[runs[settings] - 1] * given.output_tokens / 100

        return Contender(engine, settings, run)

    ours, slow_starter = timed("ours", "only", 9, 10, 10, 10), timed("peer", "slow starter", 1.5, 1.1, 0.5, 0.5)
    others = [timed("peer", "steady", 1, 1, 1, 1), timed("peer", "slower", 1.5, 1.5), timed("peer", "hopeless", 3)]
    results = measure([ours, slow_starter, *others], workload, 3, workload.quarter)
    assert results == {ours: [10, 10, 10], slow_starter: [100 / 1.1, 200, 200]}
    assert runs == {"only": 4, "slow starter": 4, "steady": 4, "slower": 2, "hopeless": 1}
