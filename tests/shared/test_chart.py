from tokenloom.cli.chart import chart


def test_points_stand_over_their_ticks():
    drawn = chart([(10, 100, "1"), (20, 200, "4"), (50, 200, "16")], "ms", "rate", width=62)
    lines = drawn.splitlines()
    for x, y, label in ((10, 100, "1"), (20, 200, "4"), (50, 200, "16")):
        [row] = [line for line in lines if line.startswith(f"{y} +")]
        assert row[lines[-2].index(f" {x}") + 1 :].startswith(f"o {label}")
    assert max(map(len, lines)) <= 62


def test_one_point_of_any_size_is_drawn():
    for value in (0.003, 1, 6, 7e6):
        assert "o 1" in chart([(value, value, "1")], "x", "y", width=80)
