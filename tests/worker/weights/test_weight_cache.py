"""The weight cache: used when it is right, rebuilt when it is not, and never in the way."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.checkpoints import edit_json, edit_tensors, load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.instruction_sets import INSTRUCTION_SETS, needs_kernels
from tokenloom_worker.models.families import describe
from tokenloom_worker.models.spec import Projection
from tokenloom_worker.weights.cache import Converted, WeightCache
from tokenloom_worker.weights.cache_file import HUGE_PAGE, MappedTensors, write_tensors
from tokenloom_worker.weights.stored import StoredCheckpoint

STORED = Path(__file__).parents[2] / "stored/weight-cache-1"
ASKED = request(random_tokens(20), logprobs=2)


class Starter:
    def __init__(self, folder, monkeypatch):
        self.model, self.cache, self.reads = save_tiny(folder / "model", "gpt_neox"), folder / "cache", []
        read = StoredCheckpoint.read
        monkeypatch.setattr(StoredCheckpoint, "read", lambda *given: self.reads.append(given[1]) or read(*given))

    def __call__(self, **options):
        """Whether it read the checkpoint, and what it then gave."""
        self.reads.clear()
        engine = engine_for(self.model, **{"weight_cache_dir": str(self.cache)} | options)
        return bool(self.reads), (engine.card.fingerprint, run(engine, ASKED))

    @property
    def entries(self):
        return sorted(self.cache.glob("*.weights"))


@pytest.fixture
def start(tmp_path, monkeypatch):
    return Starter(tmp_path, monkeypatch)


def test_a_second_start_reads_no_tensor_even_from_a_moved_cache(start):
    _, expected = start(weight_cache=False)
    assert not start.cache.exists()
    assert [start(), start()] == [(True, expected), (False, expected)]
    start.cache = start.cache.rename(start.cache.with_name("moved"))
    assert start(max_model_len=64, threads=3) == (False, expected)


def test_the_weights_are_the_files_own_pages_from_the_first_start_on(start):
    engine = engine_for(start.model, weight_cache_dir=str(start.cache))
    run(engine, ASKED)
    [mapping] = [each for each in psutil.Process().memory_maps() if each.path == str(start.entries[0])]
    assert (mapping.rss >= engine.weight_bytes[0] * 0.8, mapping.anonymous) == (True, 0)


def test_workers_that_start_together_convert_once(start):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: engine_for(start.model, weight_cache_dir=str(start.cache)), range(3)))
    assert (len(start.reads), len(start.entries)) == (len(set(start.reads)), 1)


@needs_kernels
def test_each_type_and_layout_has_an_entry_of_its_own(start, monkeypatch):
    assert [start()[0], start(dtype="float16")[0], start()[0]] == [True, True, False]
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", "reference")
    assert (start()[0], len(start.entries)) == (True, 3)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b"float32", b"float16", 1),
        lambda content: content[:16] + b"\x63" + content[17:],
        lambda content: content[:20] + b"\xff" * 4 + content[24:],
    ],
    ids=["empty", "short", "one bit", "header", "version", "length"],
)
def test_a_damaged_entry_is_rebuilt(start, caplog, damage):
    (_, expected), [entry] = start(), start.entries
    entry.write_bytes(damage(entry.read_bytes()))
    assert [start(), start()] == [(True, expected), (False, expected)]
    assert caplog.text.count(f"rebuilding {entry}") == 1


@pytest.mark.parametrize("same_time", [False, True])
def test_new_weights_replace_their_entry(start, same_time):
    (_, old), file = start(), start.model / "model.safetensors"
    before = file.stat()
    edit_tensors(start.model, lambda tensors: tensors | {"embed_out.weight": -tensors["embed_out.weight"]})
    if same_time:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start() == start(weight_cache=False) != (True, old)
    assert len(start.entries) == 1


def test_a_config_that_reads_the_same_weights_another_way_misses(start):
    start()
    edit_json(start.model / "config.json", num_attention_heads=2)
    assert start() == start(weight_cache=False)


def test_a_family_that_stacks_the_same_weights_another_way_misses(start, monkeypatch):
    def swapped(*given):
        spec, names = describe(*given)
        return spec, replace(names, layer=replace(names.layer, mlp_in=Projection(names.layer.mlp_in.modules[::-1])))

    start.model = save_tiny(start.model, "llama")
    _, before = start()
    monkeypatch.setattr("tokenloom_worker.loading.model.describe", swapped)
    assert start() == start(weight_cache=False) != (True, before)


@pytest.mark.parametrize(("ranks", "kept"), [(1, 1), (4, 0)])
def test_writers_side_by_side_keep_to_the_limit(tmp_path, ranks, kept):
    cache, converted = WeightCache(tmp_path, 3 << 20, ranks), Converted({"x": torch.ones(1 << 19)}, {})
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda recipe: cache.get([], recipe, lambda: converted), "abcd"))
    assert (len(list(tmp_path.glob("*.weights"))), [each.tensors["x"].sum() for each in results]) == (
        kept,
        [1 << 19] * 4,
    )


def test_the_least_recently_used_entries_make_room(start):
    start(dtype="float16")
    [used] = start.entries
    start(dtype="bfloat16")
    [unused] = set(start.entries) - {used}
    (left := start.cache / "entry.partial").touch()
    start(dtype="float16")
    start(weight_cache_size=int(3.4 * used.stat().st_size))
    assert [path.exists() for path in (used, unused, left)] + [len(start.entries)] == [True, False, False, 2]
    shutil.rmtree(start.cache)
    start(weight_cache_size=1000)
    assert start.entries == []


def test_a_cache_that_cannot_be_written_costs_a_warning_and_leaves_no_entry(start, monkeypatch, caplog):
    def fill_disk(file, *_):
        file.write(b"half")
        raise OSError("No space left on device")

    expected = start(weight_cache=False)
    assert start(weight_cache_dir=str(start.model / "config.json/cache")) == expected
    monkeypatch.setattr("tokenloom_worker.weights.cache.write_tensors", fill_disk)
    assert start() == expected
    assert {path.suffix for path in start.cache.iterdir()} == {".lock", ".passed", ".peak"}
    assert caplog.text.count("--weight-cache-dir") == 2


@pytest.mark.parametrize("kernels", ["reference", *INSTRUCTION_SETS])
def test_entries_of_format_1_still_open(start, monkeypatch, kernels):
    """These files stand for users' caches. A change that fails here needs a migration, not new files."""
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)
    monkeypatch.setattr("tokenloom_worker.weights.cache.source_state", lambda _: "unchanged")
    monkeypatch.setattr("tokenloom_worker.weights.cache._location", lambda path: path.name.encode())
    shutil.copytree(STORED / "cache", start.cache)
    engine = engine_for(STORED / "model", weight_cache_dir=str(start.cache))
    assert start.reads == []
    assert_matches_oracle(engine, load_oracle(STORED / "model"), [[3, 1, 4, 1, 5]], new_tokens=3, tolerance=0.05)


@pytest.mark.parametrize("kernels", [each for each in INSTRUCTION_SETS if "avx" in str(each)])
def test_bfloat16_entries_of_format_1_are_rebuilt_once(start, monkeypatch, kernels):
    """Their integers have 16 bits, which would overflow in today's kernels."""
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)
    monkeypatch.setattr("tokenloom_worker.weights.cache.source_state", lambda _: "unchanged")
    monkeypatch.setattr("tokenloom_worker.weights.cache._location", lambda path: path.name.encode())
    shutil.copytree(STORED / "words", start.cache)
    engine_for(STORED / "wide-model", weight_cache_dir=str(start.cache), dtype="bfloat16")
    assert start.reads
    start.reads.clear()
    engine = engine_for(STORED / "wide-model", weight_cache_dir=str(start.cache), dtype="bfloat16")
    assert start.reads == []
    assert_matches_oracle(engine, load_oracle(STORED / "wide-model"), [[3, 1, 4, 1, 5]], new_tokens=3, tolerance=0.05)


@pytest.mark.parametrize(("mode", "tolerance"), [("int8", 0.05), ("nf4", 0.4)])
def test_quantized_entries_of_format_1_still_open(start, monkeypatch, mode, tolerance):
    """As above, in the reference layout."""
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", "reference")
    monkeypatch.setattr("tokenloom_worker.weights.cache.source_state", lambda _: "unchanged")
    monkeypatch.setattr("tokenloom_worker.weights.cache._location", lambda path: path.name.encode())
    shutil.copytree(STORED / "quantized", start.cache)
    engine = engine_for(STORED / "model", weight_cache_dir=str(start.cache), quantize=mode)
    assert start.reads == []
    assert_matches_oracle(engine, load_oracle(STORED / "model"), [[3, 1, 4, 1, 5]], new_tokens=3, tolerance=tolerance)


def test_int4_entries_of_format_1_are_rebuilt_from_their_source(start, monkeypatch):
    """`int4` had 4 bits throughout then."""
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", "reference")
    monkeypatch.setattr("tokenloom_worker.weights.cache.source_state", lambda _: "unchanged")
    monkeypatch.setattr("tokenloom_worker.weights.cache._location", lambda path: path.name.encode())
    shutil.copytree(STORED / "quantized", start.cache)
    engine = engine_for(STORED / "model", weight_cache_dir=str(start.cache), quantize="int4")
    assert start.reads
    assert_matches_oracle(engine, load_oracle(STORED / "model"), [[3, 1, 4, 1, 5]], new_tokens=3, tolerance=0.4)


def test_a_damaged_entry_is_verified_once(start, monkeypatch):
    start()
    [entry], verified, verify = start.entries, [], MappedTensors.verify
    entry.write_bytes(entry.read_bytes()[:-4] + b"oops")
    monkeypatch.setattr(MappedTensors, "verify", lambda self: verified.append(self) or verify(self))
    assert (start()[0], len(verified)) == (True, 1)


def test_the_kernels_are_checked_until_they_pass_and_again_for_another_dtype(start, monkeypatch):
    verdicts = [["add"], [], [], []]
    monkeypatch.setattr("tokenloom_worker.ops.cpu.device.failing_ops", lambda *_: verdicts.pop(0))
    left = []
    for options in ({}, {}, {}, {"dtype": "float16"}, {"weight_cache": False}):
        start(**options)
        left.append(len(verdicts))
    assert left == [3, 2, 2, 1, 0]


def test_tensors_that_cross_huge_pages_come_back_whole(tmp_path):
    tensors = {str(size): torch.randint(256, (size,), dtype=torch.uint8) for size in (5, HUGE_PAGE, 7, 5 << 20)}
    with (tmp_path / "entry").open("wb", HUGE_PAGE) as file:
        write_tensors(file, tensors, {})
    torch.testing.assert_close(MappedTensors(tmp_path / "entry").tensors, tensors)
