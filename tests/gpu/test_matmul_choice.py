"""The start-up check on a model's own weights, given matmuls with the faults that a GPU's may have."""

import itertools
import json
from types import SimpleNamespace

import pytest
import torch

from tokenloom.errors import StartupError
from tokenloom_worker.ops.cuda import device as cuda
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.matmuls import Matmuls, Method, Product
from tokenloom_worker.ops.cuda.tiles import TILES_VARIABLE, Tile

QUEUE = SimpleNamespace(aside=lambda work: None, wait=lambda: None)


def checked(error, op="linear", invariant=True):
    """`error` gives what a method adds to a product of so many rows. Returns how it chooses, and the verdict."""
    matmuls = Matmuls(invariant)
    product = Product(op, "a weight", 4, lambda x, method, rows: 2 * x + error(method, rows), op == "linear")
    product.quantized = op != "linear"
    matmuls.choose(op, "shape", 1000, lambda: product)
    verdict = matmuls.check(QUEUE, torch.device("cpu"), torch.float32, 1e-3)
    return lambda rows, shape="shape": matmuls.choose(op, shape, rows, None), verdict, matmuls.choices


def test_torchs_matmul_is_given_only_numbers_of_rows_at_which_it_agreed():
    choose, verdict, _ = checked(lambda method, rows: 1e-6 * (method == Method.TORCH and rows in (1, 2, 77, 320)))
    assert verdict == (set(), True)
    padded = {0: 3, 1: 3, 3: 3, 77: 78, 256: 256, 257: 288, 300: 352, 1000: 1024, 5000: 1024}
    assert {rows: choose(rows) for rows in padded} == {rows: (Method.TORCH, more) for rows, more in padded.items()}
    assert choose(5, "a shape that was not checked")[0] == Method.TILES


@pytest.mark.parametrize("differs", [range(100), range(300, 700), range(1024, 1025)])
def test_where_that_would_take_much_padding_triton_runs_and_the_worker_differs_from_others(differs):
    choose, verdict, choices = checked(lambda method, rows: 1e-6 * (method == Method.TORCH and rows in differs))
    assert (verdict, choose(7), choose(1000)) == ((set(), True), (Method.TILES, 7), (Method.TILES, 1000))
    assert choices != checked(lambda *_: 0)[2]


def test_without_batch_invariance_torchs_matmul_takes_every_batch_as_it_is():
    choose, verdict, _ = checked(lambda method, rows: 1e-6 * rows, invariant=False)
    assert (verdict, choose(1), choose(999)) == ((set(), True), (Method.TORCH, 1), (Method.TORCH, 999))


def rarely(calls):
    return lambda method, rows: 1e-6 * (method == Method.TILES and next(calls) == 150)


@pytest.mark.parametrize(
    ("error", "invariant"),
    [
        (rarely(itertools.count()), True),
        (rarely(itertools.count()), False),
        (lambda method, rows: 1e-6 * (method == Method.TILES and rows > 64), True),
        (lambda method, rows: 0.1 * (method == Method.TILES), True),
        (lambda method, rows: 1 / (method != Method.TILES) - 1, True),
    ],
    ids=["a race", "a race without invariance", "tiles that differ", "always wrong", "no compilation"],
)
def test_a_quantized_kernel_that_fails_on_a_real_shape_gives_way_to_its_plainest_form(error, invariant):
    choose, verdict, _ = checked(error, "coded_linear", invariant)
    assert (verdict, choose(100)[0]) == (({"coded_linear"}, True), Method.CAREFUL)
    assert checked(lambda *_: 0, "coded_linear", invariant)[0](100)[0] == Method.TILES


def test_if_no_kernel_ignores_the_batch_the_check_says_so():
    assert checked(lambda method, rows: 1e-8 * rows)[1] == ({"linear"}, False)


def test_torch_takes_the_settings_that_forbid_split_sums(monkeypatch):
    matmul, asked = torch.backends.cuda.matmul, []
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", asked.append)
    try:
        cuda._forbid_split_sums()
        assert asked == ["cublaslt"]
        assert not matmul.allow_bf16_reduced_precision_reduction_split_k
        assert not matmul.allow_fp16_reduced_precision_reduction_split_k
    finally:
        matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = True


def test_a_table_of_tiles_replaces_the_entries_that_it_has(tmp_path, monkeypatch):
    usual, tile = Chip(89, 1).table, {"rows": 16, "columns": 32, "warps": 2, "stages": 7}
    (tmp_path / "tiles.json").write_text(json.dumps({"sm_89": {"matmul, 16 rows": tile, "torch": ["_int_mm"]}}))
    monkeypatch.setenv(TILES_VARIABLE, str(tmp_path / "tiles.json"))
    chip = Chip(89, 1)
    assert (chip.tile_for("matmul", 9), chip.table.torch_matmuls) == (Tile(**tile), ("_int_mm",))
    assert [chip.tile_for("matmul", rows) for rows in (17, 257)] == [
        usual.tiles[name] for name in ("matmul, 64 rows", "matmul")
    ]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"sm_80": {}}', "no entry 'sm_90'"),
        ('{"sm_90": {"scans": {}}}', "no tile 'scans'"),
        ('{"sm_90": {"scan": {"rows": 3, "columns": 1, "warps": 1, "stages": 1}}}', "powers of two"),
        ('{"sm_90": {"scan": {"rows": 4}}}', "columns"),
        ('{"sm_90": {"torch": ["mm"]}}', "but not mm"),
        ("{", "Expecting"),
    ],
)
def test_a_bad_table_is_refused_with_the_reason(tmp_path, monkeypatch, text, reason):
    (tmp_path / "tiles.json").write_text(text)
    monkeypatch.setenv(TILES_VARIABLE, str(tmp_path / "tiles.json"))
    with pytest.raises(StartupError, match=f"{TILES_VARIABLE}=.*{reason}"):
        Chip(90, 1).tile_for("scan", 1)
