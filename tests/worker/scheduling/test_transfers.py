"""Blocks from another worker give the bits of computing them here, and so does every way in which that can fail."""

import itertools
from dataclasses import replace

import pytest

from tests.support.adapters import lora, prefix_tuning, save_adapter, using
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.overlapping import overlap
from tests.support.transfers import run_split
from tokenloom_worker.runner import block_mover

pytestmark = needs_kernels

LONG = request(random_tokens(200, 1), 6, seed=1, logprobs=1)
SMALL = {"max_model_len": 256, "max_batch_tokens": 48, "threads": 1}


def pair(model, **options):
    return [engine_for(model, **SMALL | options) for _ in range(2)]


def totals(engine):
    return engine.scheduler.transfers.totals


@pytest.mark.parametrize(
    "options",
    [{"kv_cache_dtype": "int8"}, {"kv_cache_dtype": "fp8"}, {"prefix_cache": False}, {"block_size": 64}],
    ids=str,
)
def test_the_receiver_computes_only_the_last_block(tiny, options):
    sender, receiver = pair(tiny, **options)
    assert run_split(sender, receiver, LONG) == run(sender, replace(LONG, cache_salt="alone"))
    assert totals(sender).sent_tokens == totals(receiver).received_tokens == 192


@pytest.mark.parametrize("config", [lora(), prefix_tuning(35)], ids=["lora", "prefix"])
@pytest.mark.parametrize("is_the_model", [False, True])
def test_an_adapters_blocks_move_too(tiny, tmp_path, config, is_the_model):
    save_adapter(folder := tmp_path / "one", tiny, config)
    sender, receiver = pair(folder) if is_the_model else pair(tiny, adapter_dir=str(tmp_path))
    adapted = LONG if is_the_model else using(sender, "one", LONG)
    assert run_split(sender, receiver, adapted) == run(sender, replace(adapted, cache_salt="alone"))
    assert totals(receiver).received_tokens >= 192


def test_blocks_leave_while_later_chunks_are_still_to_be_computed(tiny):
    (sender, receiver), computed = pair(tiny), []

    def carry(transfer, piece):
        computed.extend(each.blocks.computed for each in sender.scheduler.queue.running)
        transfer.add(piece)

    run_split(sender, receiver, LONG, carry=carry)
    assert min(computed) <= 96


def test_short_and_cached_prompts_stay_here_and_a_salt_shares_nothing(tiny):
    sender, receiver = pair(tiny)
    run_split(sender, receiver, request(random_tokens(32, 2)))
    assert totals(receiver).received_tokens == 0
    for salt, received in (("a", 192), ("a", 192), ("b", 384)):
        run_split(sender, receiver, replace(LONG, cache_salt=salt))
        assert totals(receiver).received_tokens == received
    assert sender.scheduler.totals.cached_tokens == 0


@pytest.mark.parametrize("fault", ["the connection breaks", "a piece is short", "a piece is too long"])
def test_a_failed_transfer_is_computed_here_and_leaves_nothing_in_the_cache(tiny, fault):
    (sender, receiver), number = pair(tiny), itertools.count()

    def carry(transfer, piece):
        if (place := next(number)) == 0:
            transfer.add(piece._replace(data=b"\xff" * len(piece.data)))  # NaN, which must not outlast the failure
        elif place == 1 and fault == "the connection breaks":
            transfer.has_failed = True
        else:
            transfer.add(piece._replace(data=piece.data[:-4]) if "short" in fault else piece._replace(parts=99))

    assert run_split(sender, receiver, LONG, carry=carry) == run(sender, replace(LONG, cache_salt="alone"))
    assert (totals(receiver).failures, totals(receiver).received_tokens) == (1, 0)
    assert sender.scheduler.cache.usage == receiver.scheduler.cache.usage == 0


def test_a_crowd_in_caches_that_swap_preempt_and_run_ahead(tiny, monkeypatch):
    crowd = [
        replace(request(random_tokens(60 + 15 * seed, seed // 2), 60, seed=seed, logprobs=0), priority=-seed % 3)
        for seed in range(9)
    ]
    expected = run(alone := engine_for(tiny, **SMALL), *crowd)
    block_bytes = sum(alone.runner.stage.copies.widths(False))
    monkeypatch.setattr(block_mover, "_PIECE_BYTES", block_bytes)
    overlap(monkeypatch)
    sender, receiver = pair(tiny, kv_cache_memory=24 * block_bytes, swap_space=64 * block_bytes)
    for _ in range(2):
        assert run_split(sender, receiver, *crowd) == expected
    assert min(receiver.scheduler.totals.preemptions, receiver.scheduler.cache.host.loaded) > 0
    assert (totals(receiver).failures, totals(receiver).received_tokens > 500) == (0, True)
    assert sender.scheduler.cache.usage == receiver.scheduler.cache.usage == 0
