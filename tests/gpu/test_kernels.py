"""Each Triton kernel against the reference ops in float32, on ragged and edge shapes."""

import itertools
import math
from typing import get_args

import numpy as np
import pytest
import torch

from tests.support.kernel_kit import Kit, attend, check_attention
from tokenloom_worker.ops.batch import SamplingBatch, Sequences
from tokenloom_worker.ops.cuda.kernels.attention_work import Work
from tokenloom_worker.ops.interface import Activation, AttentionRule, Norm


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"),
    [(9, 3, 64), (2, 2, 80), (4, 2, 96), (8, 2, 128), (2, 1, 256), (71, 1, 64), (130, 1, 8), (3, 1, 20)],
)
def test_attention_on_a_mixed_batch_in_every_head_shape(kit, heads, kv_heads, size):
    long = 3 if heads > 64 else 45
    check_attention(kit, heads, kv_heads, size, [(1, 1), (long, 70), (1, 257), (2, 2), (1, 64), (3, 65)])


@pytest.mark.parametrize(("window", "alibi"), [(1, False), (64, False), (None, True), (100, True)])
def test_attention_with_a_sliding_window_and_alibi(kit, window, alibi):
    check_attention(kit, 4, 2, 64, [(1, 600), (70, 270), (1, 256), (5, 5)], window, alibi)


@pytest.mark.parametrize("window", [None, 100])
def test_attention_on_recomputed_answers_lone_prompt_rows_and_empty_sequences(kit, window):
    lengths = [(4, 258), (1, 300), (0, 0), (9, 513), (1, 70), (0, 0)]
    check_attention(kit, 2, 1, 32, lengths, window, decoded=[4, 0, 0, 2, 1, 0])


@pytest.mark.parametrize(("block_size", "window"), [(64, None), (128, 90)])
def test_the_copy_engine_brings_the_same_bits_and_none_past_the_last_key(kit, block_size, window):
    kit.block_size, rule = block_size, AttentionRule(0.125, window)
    ops, queries = kit.ops(4, 2, 64), kit.rows(41, 256)
    cache, sequences = kit.paged(ops, 2, 64, [(38, 200), (3, 3)])
    result = attend(ops, queries, cache, sequences, rule)
    assert ops.retreat("attention") == (kit.chip.is_large and kit.dtype != torch.float32)
    assert torch.equal(result, attend(ops, queries, cache, sequences, rule))


def test_attention_with_capped_scores_and_with_open_prompts(kit):
    lengths = [(100, 100), (1, 300), (5, 70), (1, 9), (3, 3)]
    check_attention(kit, 4, 2, 64, lengths, cap=3.0, opened=[98, 20, 70, 9, 0])


@pytest.mark.parametrize(("window", "causal"), [(9, False), (None, True)])
def test_attention_within_an_image_keeps_its_window_or_stays_causal(kit, window, causal):
    check_attention(kit, 2, 1, 32, [(70, 100), (1, 40)], window, opened=[90, 0], causal=causal)


@pytest.mark.parametrize("window", [None, 40])
def test_a_sink_counts_once_however_the_keys_are_split(kit, window):
    lengths, sinks = [(1, 600), (20, 70), (1, 1), (3, 3)], torch.tensor([-90.0, 0, 6, 90], device=kit.place)
    check_attention(kit, 4, 2, 64, lengths, window, sinks=sinks)


def test_attention_with_heads_of_512(kit):
    check_attention(kit, 4, 1, 512, [(1, 260), (9, 40)])


@pytest.mark.parametrize(("heads", "size"), [(1, 2), (11, 80), (9, 128)])
@pytest.mark.parametrize("center", [False, True])
def test_norm_of_each_head_copies_the_heads_past_its_weight(kit, heads, size, center):
    x, width = kit.rows(3, (heads + 2) * size).add_(1), heads * size
    norm = Norm(kit.floats(width), kit.floats(width) if center else None, 1e-5, center, size)
    kit.close(result := kit.ops().norm(x, norm), kit.reference.norm(x.float(), norm))
    assert torch.equal(result[:, width:], x[:, width:])


@pytest.mark.parametrize("window", [None, 300])
def test_attention_merges_the_splits_of_long_contexts(kit, window):
    check_attention(kit, 2, 1, 64, [(1, 4097), (1, 512), (1, 9000), (1, 513)], window)


def test_splits_lie_at_fixed_positions_and_cover_every_key_once(place):
    kit, keys = Kit(place, torch.float16), [1, 256, 257, 4096, 4097, 8192, 8193, 100_000, 1 << 17] + [300] * 260
    listed = torch.zeros(sum(-(-count // 16) for count in keys), dtype=torch.int32, device=place)
    sequences = Sequences(
        kit.ints([1] * len(keys)), kit.ints(keys), kit.ints([0] * len(keys)), listed, None, kit.ints([])
    )
    splits = Work(*kit.ops().schedule(sequences, len(keys)).work).splits.cpu()
    assert splits[0, 0] < len(splits)
    bounds = [*range(0, 4096, 256), *(size * step for size in (512, 1024, 2048, 4096, 8192) for step in range(8, 16))]
    expected = [
        [row, *pair]
        for row, count in enumerate(keys)
        for pair in itertools.pairwise([*(b for b in bounds if b < count), count])
    ]
    assert sorted(splits[1 : 1 + splits[0, 0], [0, 4, 5]].tolist()) == expected


@pytest.mark.parametrize("window", [None, 50])
def test_a_token_of_a_prompt_or_of_an_answer_gets_the_same_bits_in_any_chunk(kit, window):
    ops, rule = kit.ops(6, 2, 64), AttentionRule(0.125, window, kit.floats(6).abs() / 32)
    (cache, whole), queries = kit.paged(ops, 2, 64, [(76, 258)]), kit.rows(76, 6 * 64)
    ends, decoded = [183, 191, 192, 193, 255, 256, 258], kit.ints([0, 0, 0, 0, 1, 1, 2])  # after a prompt of 254
    counts = [end - start for start, end in itertools.pairwise([182, *ends])]
    chunks = Sequences(kit.ints(counts), kit.ints(ends), kit.ints([0] * len(ends)), whole.block_ids, None, decoded)
    whole = whole._replace(decoded_counts=kit.ints([4]))
    assert torch.equal(attend(ops, queries, cache, chunks, rule), attend(ops, queries, cache, whole, rule))


def test_nan_in_a_split_spoils_its_row_and_no_other(kit):
    ops = kit.ops(2, 1, 64)
    cache, sequences = kit.paged(ops, 1, 64, [(1, 300), (1, 300)])
    cache.keys[sequences.block_ids[0]] = math.nan
    result = attend(ops, kit.rows(2, 128), cache, sequences, AttentionRule(0.125))
    assert result.isnan().sum(1).tolist() == [128, 0]


@pytest.mark.parametrize("width", [1, 15, 576, 4096])
@pytest.mark.parametrize("center", [False, True])
def test_norm_alone_and_fused_with_the_residual(kit, width, center):
    x, update = kit.rows(3, width).mul_(300).add_(500), kit.rows(3, width)  # squares would overflow float16
    norm = Norm(kit.floats(width), kit.floats(width) if center else None, 1e-5, center)
    total, normed = kit.ops().add_norm(x, update, norm)
    assert torch.equal(total, x + update)
    kit.close(normed, kit.reference.norm(total.float(), norm))
    kit.close(kit.ops().norm(x, norm), kit.reference.norm(x.float(), norm))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "turning"),
    [(9, 3, 64, 64), (2, 2, 80, 20), (71, 1, 96, 96), (4, 2, 256, 2), (3, 3, 20, 0)],
)
def test_rotary_turns_queries_and_keys_and_writes_only_its_slots(kit, heads, kv_heads, size, turning):
    ops, qkv = kit.ops(), kit.rows(4, (heads + 2 * kv_heads) * size)
    rest = (kit.ints([8, 0, 3, 3]), kit.ints([17, 47, 0, 16]), kit.floats(9, turning) if turning else None)
    ours, theirs = caches = [each.allocate_cache((3, kv_heads, 16, size), kit.dtype) for each in (ops, kit.reference)]
    for cache in caches:
        cache.keys.fill_(7)
        cache.values.fill_(7)
    kit.close(ops.rotary(qkv, *rest, ours), kit.reference.rotary(qkv.float(), *rest, theirs))
    kit.close(ours.keys, theirs.keys)
    assert torch.equal(ours.values, theirs.values)
    queries, before = ops.rotary(qkv, *rest, ours), ours.keys.clone()
    assert torch.equal(ops.rotary(qkv[:, : heads * size], rest[0], None, rest[2], ours), queries)
    assert torch.equal(ours.keys, before)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations_are_accurate_over_their_whole_range(kit, activation):
    x = torch.cat([torch.linspace(-12, 12, 1501), torch.tensor([-1e4, -90, 0, 90, 1e4])]).to(kit.dtype)[:, None]
    ops, one = kit.ops(), torch.ones(1, 1, dtype=kit.dtype, device=kit.place)
    expected = kit.reference.linear(one.float(), kit.reference.pack(x.float()), activation)
    kit.close(ops.linear(one, ops.pack(x), activation), expected)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(("width", "depth"), [(1, 1), (7, 33), (64, 128), (1030, 70)])
def test_linear_with_bias_gate_and_residual(kit, width, depth, invariant):
    ops, count = kit.ops(invariant=invariant), 67 if width < 100 else 3
    x, residual = kit.rows(count, depth), kit.rows(count, width)
    if invariant:
        ops.retreat("linear")  # from cuBLAS to the Triton kernel
    for gated, activation, added in [(False, "none", None), (True, "silu", None), (False, "gelu", residual)]:
        weight = (torch.randn(width * (1 + gated), depth) / depth**0.5).to(kit.dtype)
        bias = torch.randn(len(weight)).to(kit.dtype).float()
        matrix = ops.pack(weight, bias, gated)
        whole = ops.linear(x, matrix, activation, added)
        kit.close(
            whole, kit.reference.linear(x.float(), kit.reference.pack(weight, bias, gated), activation, added), ulps=4
        )
        assert ops.linear(x[:0], matrix, activation).shape == (0, width)
        if invariant:
            assert torch.equal(
                ops.linear(x[-2:], matrix, activation, added if added is None else added[-2:]), whole[-2:]
            )


def settings(*rows, edits=()):
    """Rows of temperature, top_k, top_p, min_p, repetition_penalty and uniform, each with the same edits."""
    ids, offsets, repeated = zip(*edits * len(rows), strict=True) if edits else ((), (), ())
    starts = np.arange(len(rows) + 1, dtype=np.int32) * len(edits)
    columns = (np.array(ids, np.int32), np.array(offsets, np.float32), np.array(repeated, np.bool_))
    return SamplingBatch(np.array(rows, np.float64), starts, *columns)


@pytest.mark.parametrize("vocabulary", [1, 21, 8192, 20_011])
def test_sampling_draws_the_reference_tokens(kit, vocabulary):
    filters = [
        (0, 0, 1, 0),
        (0.5, 0, 1, 0),
        (1, 7, 1, 0),
        (1, 0, 0.8, 0),
        (1, 0, 1, 0.1),
        (1.5, 200, 0.9, 0.02),
        (1e6, 3, 1, 0),
    ]
    rows = [(*each, 1.7, uniform) for each in filters for uniform in (0.13, 0.58, 0.97)]
    logits = kit.rows(len(rows), vocabulary).mul_(3)
    before = logits.clone()
    edits = [(token, token % 5 - 2, token % 3 == 0) for token in range(0, min(vocabulary, 600), 2)]
    for batch in (settings(*rows), settings(*rows, edits=edits)):
        assert kit.ops().sample(logits, batch).tolist() == kit.reference.sample(logits, batch).tolist()
    assert torch.equal(logits, before)  # logprobs are read from these next


def test_a_mask_decides_which_tokens_can_be_drawn(kit):
    logits, allowed = kit.rows(4, 1000), np.random.default_rng(0).random((4, 1024)) < 0.1
    batch = settings((0, 0, 1, 0, 1, 0), *[(1, 0, 1, 0, 1, uniform) for uniform in (0.1, 0.5, 0.9)])
    expected = kit.reference.sample(
        logits.masked_fill(torch.from_numpy(~allowed[:, :1000]).to(logits.device), -1e4), batch
    )
    masks = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    for ops in (kit.ops(), kit.reference):
        assert ops.sample(logits, SamplingBatch(**vars(batch) | {"masks": masks})).tolist() == expected.tolist()


def test_sampling_at_the_edges(kit):
    low, last = -math.inf, 1 - 2**-53
    cases = [
        ([1, 3, 3, 0], (0, 0, 1, 0, 1, 0), 1),  # a tie goes to the lower token
        ([low, 2, 1, low], (1, 0, 1, 0, 1, 0), 1),  # the ends of the range take no banned token
        ([low, 2, 1, low], (1, 3, 1, 0, 1, last), 2),
        ([5, 0, 5, 5], (1, 1, 1, 0, 1, last), 3),  # filters keep ties
        ([5, 0, 5, 0], (1, 0, 1e-300, 0, 1, last), 2),
        ([-6e4, 6e4, 0, 0], (1e-5, 2, 0.5, 1, 1, last), 1),
        *(([0, bad, 1, 0], (heat, 2, 0.5, 0, 1, 0.5), -1) for bad in (math.nan, math.inf) for heat in (0, 1)),
        ([low] * 4, (1, 0, 1, 0, 1, 0.5), -1),
    ]
    logits, rows, expected = zip(*cases, strict=True)
    assert kit.ops().sample(torch.tensor(logits).to(kit.place, kit.dtype), settings(*rows)).tolist() == list(expected)


@pytest.mark.parametrize(("vocabulary", "count"), [(1, 1), (21, 20), (21, 0), (20_011, 5)])
def test_scores_match_their_reference_and_break_ties_by_token_id(kit, vocabulary, count):
    logits, tokens = kit.rows(3, vocabulary).mul_(4).round_(), kit.ints([0, vocabulary - 1, vocabulary // 2])
    got, expected = kit.ops().score(logits, tokens, count), kit.reference.score(logits, tokens, count)
    torch.testing.assert_close(got[::2], expected[::2], rtol=1e-5, atol=1e-5)
    assert torch.equal(got.top_ids, logits.argsort(descending=True, stable=True)[:, :count].int())
    assert kit.ops().score(logits.fill_(math.nan), tokens, count).logprobs.isnan().all()
