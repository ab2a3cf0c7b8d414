"""How a device's memory is divided among several models."""

import pytest

from tokenloom.errors import StartupError
from tokenloom.memory_shares import Demand, divide

GIB = 1 << 30


def gibibytes(budget, *models):
    demands = [Demand(f"m{index}", budget * GIB, least * GIB, cache) for index, (least, cache) in enumerate(models)]
    return pytest.approx([share * budget for share in divide(demands)])


def test_an_embedder_gets_its_need_and_a_margin_and_a_generator_all_the_rest():
    assert gibibytes(80, (20, 1), (2, 0)) == [77, 3]


def test_generators_get_room_for_equally_many_requests_beside_their_own_needs():
    assert gibibytes(100, (50, 300), (10, 100)) == [80, 20]


def test_models_without_caches_and_models_that_barely_fit_divide_the_rest_by_their_size():
    assert gibibytes(12, (1, 0), (3, 0)) == [3, 9]
    assert gibibytes(11, (8, 1), (2, 0)) == [8.8, 2.2]


def test_models_that_do_not_fit_together_are_refused_with_the_needs_of_each():
    with pytest.raises(StartupError, match=r"need 9.* \(m0 6.*, m1 3.*\), but only 8.* may be filled"):
        gibibytes(8, (6, 1), (3, 0))
