"""Seeds of a randomized test, of which only the first run by default."""

import pytest


def seeds(quick, in_all):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, in_all))]
