"""Each instruction set against the reference ops, and against itself under other batch shapes."""

import itertools
import math
from typing import get_args

import pytest
import torch

from tests.support.cpu_ops import REFERENCE, close, ints, open_ops
from tokenloom_worker.ops.batch import Sequences
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.checks.trials import failing_ops
from tokenloom_worker.ops.interface import Activation, AttentionRule, Norm

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@every_dtype
def test_the_start_up_check_passes(ops, dtype):
    assert (
        failing_ops(ops, REFERENCE, Inputs(Probe(dtype, 6, 2, 80, 20, 512), torch.device("cpu"), torch.float32), 1e-4)
        == []
    )


@every_dtype
@pytest.mark.parametrize(
    ("width", "depth"),
    [(1, 1), (7, 33), (48, 64), (333, 770), pytest.param(1100, 1601, marks=pytest.mark.in_turns("dtype"))],
)
def test_linear_matches_its_reference_and_gives_a_row_the_same_bits_in_any_batch(ops, path, dtype, width, depth):
    alone = open_ops(path, 1)
    x, residual = torch.randn(200, depth), torch.randn(200, width)
    for gated, activation in [(False, "none"), (True, "silu")]:
        weight, bias = (
            (torch.randn(width * (1 + gated), depth) / depth**0.5).to(dtype),
            torch.randn(width * (1 + gated)),
        )
        matrix = ops.pack(weight, bias, gated)
        whole = ops.linear(x, matrix, activation, residual)
        close(whole, REFERENCE.linear(x, REFERENCE.pack(weight, bias, gated), activation, residual))
        for rows in (*range(14), 32, 97):
            part = slice(50, 50 + rows)
            for runner in (ops, alone):
                assert torch.equal(runner.linear(x[part], matrix, activation, residual[part]), whole[part])


def test_the_clamped_gate_follows_its_formula_on_both_sides_of_its_limits(ops):
    gate, up = torch.cartesian_prod(*[torch.linspace(-12, 12, 25)] * 2).unbind(1)
    low = gate.clamp(max=7)
    expected, x = (low * torch.sigmoid(1.702 * low) * (up.clamp(-7, 7) + 1))[:, None], torch.stack([gate, up], 1)
    for each in (ops, REFERENCE):
        close(each.linear(x, each.pack(torch.eye(2), gated=True), "clamped_swiglu"), expected)
        close(each.activate(x, "clamped_swiglu", True), expected)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations_are_accurate_over_their_whole_range(ops, activation):
    x = torch.cat([torch.linspace(-12, 12, 5001), torch.tensor([-1e4, -90, -1e-20, 0, 1e-20, 90, 1e4])])[:, None]
    one = torch.ones(1, 1)
    exact = REFERENCE.linear(x.double(), REFERENCE.pack(one.double()), activation)
    close(ops.linear(x, ops.pack(one), activation).double(), exact, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_sixteen_bit_value_widens_exactly_and_stays_two_bytes(ops, dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    matrix = ops.pack(table)
    assert matrix.data.nbytes == table.nbytes
    torch.testing.assert_close(ops.embed(ints(*range(256)), matrix), table.float(), rtol=0, atol=0, equal_nan=True)


@every_dtype
def test_values_enter_the_cache_rounded_as_torch_rounds_them(ops, dtype):
    edges = [
        0,
        -0.0,
        65504,
        65519.9,
        65520,
        1e30,
        math.inf,
        math.nan,
        6e-8,
        2.9e-8,
        3e-8,
        6.1e-5,
        1 + 2**-11,
        1 + 2**-8,
    ]
    values = torch.randn(16, 512) * 10 ** torch.linspace(-9, 5, 512)
    values[0, : len(edges)] = torch.tensor(edges)
    cache, slots = ops.allocate_cache((1, 1, 16, 512), dtype), ints(*range(16))
    ops.rotary(values.repeat(1, 3), slots, slots, None, cache)
    for stored in (cache.keys, cache.values):
        torch.testing.assert_close(stored[0, 0], values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [1, 15, 576])
@pytest.mark.parametrize("center", [False, True])
def test_norm_matches_its_reference(ops, width, center):
    x, norm = torch.randn(19, width) * 3 + 5, Norm(torch.randn(width), torch.randn(width), 1e-5, center)
    close(ops.norm(x, norm), REFERENCE.norm(x, norm))


@every_dtype
@pytest.mark.in_turns("dtype")
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"),
    [(9, 3, 64, 16), (2, 2, 80, 32), (8, 1, 128, 16), (2, 1, 20, 48), (100, 1, 8, 16), (1, 1, 512, 16)],
)
@pytest.mark.parametrize(("window", "alibi"), [(None, False), (1, False), (None, True), (70, True)])
def test_attention_matches_its_reference_and_gives_a_token_the_same_bits_in_any_chunk(
    ops, dtype, heads, kv_heads, size, block_size, window, alibi
):
    length, rule = 150, AttentionRule(size**-0.5, window, torch.rand(heads) / 8 if alibi else None)
    cache = ops.allocate_cache((20, kv_heads, block_size, size), dtype)
    cache.keys.fill_(math.nan)  # unused slots must never reach a result
    cache.values.fill_(math.nan)
    blocks, positions = torch.randperm(20).int(), torch.arange(length, dtype=torch.int32)
    slots = blocks[positions // block_size] * block_size + positions % block_size
    queries = ops.rotary(torch.randn(length, (heads + 2 * kv_heads) * size) * 2, positions, slots, None, cache)

    everything = Sequences(ints(length), ints(length), ints(0), blocks)
    whole = ops.attention(queries, cache, everything, rule)
    close(whole, REFERENCE.attention(queries, cache, everything, rule), 5e-5)
    # The same tokens as separate sequences, which see only the keys up to their own end.
    for ends in (range(1, length + 1), [2, 5, 63, 64, 65, 69, 127, 130, length]):
        counts = [end - start for start, end in itertools.pairwise([0, *ends])]
        chunks = Sequences(ints(*counts), ints(*ends), ints(*[0] * len(counts)), blocks)
        assert torch.equal(ops.attention(queries, cache, chunks, rule), whole)
    # A token that overflowed leaves those before it alone, whose blocks other requests may share.
    cache.values[blocks[66 // block_size], :, 66 % block_size] = math.inf
    assert torch.equal(ops.attention(queries, cache, everything, rule)[:66], whole[:66])


@pytest.mark.parametrize(("window", "causal"), [(None, False), (9, False), (70, False), (None, True)])
def test_a_bidirectional_run_sees_to_its_end_and_back_as_far_as_each_rows_window(ops, window, causal):
    length, size, rule = 300, 32, AttentionRule(0.2, window, causal=causal)
    cache, blocks = ops.allocate_cache((19, 1, 16, size), torch.float32), torch.arange(19, dtype=torch.int32)
    positions, qkv = torch.arange(length, dtype=torch.int32), torch.randn(length, 3 * size)
    queries = ops.rotary(qkv, positions, positions, None, cache)[100:]
    own, keys = positions[100:, None], positions
    seen = ((keys <= own) | (keys < (0 if causal else 280))) & (keys > own - (window or length))
    scores = (queries @ qkv[:, size : 2 * size].T * 0.2).masked_fill(~seen, -math.inf)
    run = Sequences(ints(200), ints(length), ints(0), blocks, ints(280))
    for each in (REFERENCE, ops):
        close(whole := each.attention(queries, cache, run, rule), scores.softmax(1) @ qkv[:, 2 * size :], 5e-5)
    assert torch.equal(ops.attention(queries[77:], cache, run._replace(query_counts=ints(123)), rule), whole[77:])


@pytest.mark.parametrize(
    ("window", "size", "sinks"),
    [(None, 64, None), (300, 20, None), (300, 64, torch.tensor([-200.0, 0, 5, 9, 14, 200]))],
)
def test_threads_that_share_a_long_context_give_the_bits_of_one_thread(path, window, size, sinks):
    alone, length, rule = open_ops(path, 1), 1100, AttentionRule(size**-0.5, window, sinks=sinks)
    cache, blocks = alone.allocate_cache((69, 2, 16, size), torch.bfloat16), torch.arange(69, dtype=torch.int32)
    slots = torch.arange(length, dtype=torch.int32)
    queries = alone.rotary(torch.randn(length, 10 * size) * 2, slots, slots, None, cache)[-100:]
    last = Sequences(ints(100), ints(length), ints(0), blocks)
    whole = alone.attention(queries, cache, last, rule)
    close(whole, REFERENCE.attention(queries, cache, last, rule), 5e-5)
    for threads in (2, 19):  # the larger pool has three teams
        ops = open_ops(path, threads)
        for start, end in [(0, 100), (23, 24), (24, 25), (20, 28), (99, 100)]:  # a segment starts at row 24
            chunk = Sequences(ints(end - start), ints(length - 100 + end), ints(0), blocks)
            assert torch.equal(ops.attention(queries[start:end], cache, chunk, rule), whole[start:end])


def test_timed_stages_name_their_ops_and_count_their_work(ops):
    matrix, norm = ops.pack(torch.randn(64, 40)), Norm(torch.randn(40), None, 1e-5, False)
    replay = ops.record(lambda x: ops.linear(ops.add_norm(x, x, norm)[1], matrix), torch.zeros(30, 40))
    assert ops.machine.time_stages(True) == []
    replay(torch.randn(7, 40))
    assert [(name, *cost) for name, _, *cost in ops.machine.time_stages(False)] == [
        ("checks", 0, 0),
        ("add, norm", 0, 0),
        ("matmul 40 to 64", 64 * 40 * 4, 2 * 7 * 64 * 40),
    ]
    replay(torch.randn(7, 40))
    assert ops.machine.time_stages(False) == []


@pytest.mark.parametrize("vocabulary", [1, 21, 50257])
def test_scores_match_their_reference_and_break_ties_by_token_id(ops, vocabulary):
    logits, count = torch.randn(5, vocabulary) * 4, min(vocabulary, 20)
    tokens = torch.randint(vocabulary, (5,), dtype=torch.int32)
    for got, expected in zip(ops.score(logits, tokens, count), REFERENCE.score(logits, tokens, count), strict=True):
        close(got, expected)
    tied = logits.round()
    assert torch.equal(
        ops.score(tied, tokens, count).top_ids, tied.argsort(descending=True, stable=True)[:, :count].int()
    )


def test_bad_shapes_and_indices_are_refused_before_any_kernel_runs(ops):
    matrix, x = ops.pack(torch.randn(5, 8)), torch.randn(2, 8)
    cache = ops.allocate_cache((2, 1, 16, 8), torch.float32)
    qkv, table = torch.randn(1, 24), torch.randn(4, 8)
    for error, call in [
        (IndexError, lambda: ops.embed(ints(5), matrix)),
        (IndexError, lambda: ops.gather(x, ints(-1))),
        (IndexError, lambda: ops.rotary(qkv, ints(0), ints(32), table, cache)),
        (IndexError, lambda: ops.rotary(qkv, ints(4), ints(0), table, cache)),
        (
            IndexError,
            lambda: ops.attention(x, cache, Sequences(ints(2), ints(2), ints(0), ints(2)), AttentionRule(1.0)),
        ),
        (
            IndexError,
            lambda: ops.attention(x, cache, Sequences(ints(2), ints(17), ints(0), ints(0)), AttentionRule(1.0)),
        ),
        (
            IndexError,
            lambda: ops.attention(x, cache, Sequences(ints(3), ints(3), ints(0), ints(0)), AttentionRule(1.0)),
        ),
        (IndexError, lambda: ops.score(x, ints(0, 8), 1)),
        (ValueError, lambda: ops.linear(torch.randn(2, 10), matrix)),
        (ValueError, lambda: ops.linear(x, matrix, residual=torch.randn(1, 5))),
        (ValueError, lambda: ops.linear(torch.randn(8, 2).T, matrix)),
        (TypeError, lambda: ops.linear(x.double(), matrix)),
    ]:
        with pytest.raises(error):
            call()


def test_a_recording_replays_on_any_row_count_with_the_bits_of_eager_ops(ops):
    matrix, norm = ops.pack(torch.randn(40, 40)), Norm(torch.randn(40), None, 1e-5, False)

    def layers(x):
        for _ in range(4):
            x = ops.linear(ops.norm(x, norm), matrix, "gelu", x)
        return x

    replay = ops.record(layers, torch.zeros(30, 40))
    for rows in (30, 1, 0, 17):
        x = torch.randn(rows, 40)
        assert torch.equal(replay(x), layers(x))
    with pytest.raises(ValueError, match="only pass tensors from one op to the next"):
        ops.record(lambda x: ops.norm(x * 2, norm), torch.zeros(30, 40))
