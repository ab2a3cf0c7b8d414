"""The chart of `tokenloom bench --sweep`."""

from tokenloom.cli.bench import chart


def results(*points):
    return [
        {"concurrency": at_once, "request_p50_ms": ms, "output_tokens_per_second": rate} for at_once, ms, rate in points
    ]


def test_a_slower_load_lies_further_right_and_a_more_productive_one_higher():
    drawn = chart(results((1, 10, 100), (4, 20, 200), (16, 50, 200)), width=62)
    lines = drawn.splitlines()
    (x1, y1), (x4, y4), (x16, y16) = (
        next((line.index(label), row) for row, line in enumerate(lines) if label in line)
        for label in ("[1]", "[4]", "[16]")
    )
    assert round((x16 - x4) / (x4 - x1)) == 3
    assert y16 == y4 < y1
    assert max(map(len, lines)) <= 62
    assert drawn.isascii()
    assert "\x1b" not in drawn


def test_one_point_of_any_size_is_drawn():
    for value in (0.003, 1, 6, 7e6):
        assert "[1]" in chart(results((1, value, value)), width=80)
