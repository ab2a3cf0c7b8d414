"""Measures the largest step that the scheduler can build, and gives the KV cache what is left."""

import contextlib
import hashlib
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tokenloom.errors import StartupError
from tokenloom.protocol.tokens import Sampling
from tokenloom.sizes import format_size
from tokenloom_worker.memory.cache_size import memory_fraction, size_cache
from tokenloom_worker.memory.needs import ALTERNATIVES, LISTED_TOKENS, Rank
from tokenloom_worker.ops.batch import SamplingBatch
from tokenloom_worker.ops.device import Device
from tokenloom_worker.parallel.world import World
from tokenloom_worker.runner.batch import build_step
from tokenloom_worker.runner.stage import Stage
from tokenloom_worker.scheduling.plan import Features, Limits, SamplingMetadata, Scoring, Slice
from tokenloom_worker.weights.cache import cache_folder

log = logging.getLogger(__name__)

_EVERY_FILTER = (0.9, 1000, 0.99, 0.001, 1.1, 0.5)  # a row of `SamplingBatch.settings`


def find_limits(rank: Rank, device: Device, world: World, build: Callable[[Limits], Stage]) -> Limits:
    """Every rank calls this once its weights are loaded, and all get the same limits."""
    options = rank.options
    needs, free = rank.needs(device.host_memory()), device.free_memory(memory_fraction(options))

    def agreed(blocks: int, context: int, states: int) -> Limits:
        own = (blocks, context, *rank.batch_limits(context, states), needs.host_blocks, states, needs.host_states)
        blocks, context, tokens, size, host_blocks, *slots = map(min, zip(*world.collect(own), strict=True))
        return Limits(blocks, options.block_size, context, tokens, size, host_blocks, rank.groups, *slots)

    if len(set(world.collect(repr(rank.groups)))) > 1:
        raise StartupError("the ranks lay their KV caches out differently; give every machine the same --max-model-len")

    # First by the estimate, since a host kills the process that finds out by trying.
    size_cache(rank, needs, free)
    limits = agreed(0, rank.context_in(free // needs.block_bytes), 0)
    blocks, states = -(-limits.max_batch_tokens // limits.block_size), min(rank.recurrent_layers, 1)
    limits = replace(limits, blocks=blocks, host_blocks=0, states=states, host_states=0)
    record = _record_path(rank, device, limits)
    peak = _recall(record)
    if any(world.collect(peak is None)):
        log.info("running the largest step, to measure its memory")
        with world.first_steps(options.step_timeout):
            peak = device.peak_memory(lambda: run_largest_step(build(limits)))
        peak = max(peak - blocks * needs.block_bytes - states * needs.state_bytes, 0)
        _remember(record, peak)
    if not device.on_host:  # NCCL and cuBLAS take their buffers on first use, and torch's peak does not count NCCL's
        free = min(free, device.free_memory(memory_fraction(options)))
    assert peak is not None
    log.info("the largest step takes %s; the plan says %s", format_size(peak), format_size(needs.step))

    # A host's allocator may serve the trial from pages that it already held.
    step = max(peak, needs.step) if device.on_host else peak
    size = size_cache(rank, replace(needs, activations=step, logits=0, image_work=0), free)
    if size.warning:
        log.warning("%s", size.warning)
    return agreed(size.blocks, size.context, size.states)


def run_largest_step(stage: Stage) -> None:
    """A full batch, with every token scored and every draw masked, filtered and edited. It spoils the caches.

    All ranks call it together. Sequences share blocks, so a small cache will do.
    """
    limits, device, spec, images = stage.limits, stage.device, stage.decoder.spec, stage.inputs.images
    context, size, prompt = limits.max_model_len, limits.max_batch_size, stage.inputs.dummy_prompt
    if stage.encoder:
        stage.encoder.run_dummies()
    tables = [[index % limits.blocks for index in range(-(-context // limits.block_size))]] * len(limits.groups)
    # Long keys cost a CPU seconds. Its kernel's memory does not depend on them, the reference's only on the longest.
    # A GPU's kernel sizes its buffers by the block tables, which are whole in any case.
    long = int(device.kernels == "reference" or "attention" in device.fallbacks or not device.on_host)
    slices, token_ids, spare = [], [], limits.max_batch_tokens - size
    for index in range(size):
        length = 1 + min(spare, context - 1)
        spare -= length - 1
        tokens, start = list(prompt[:length]), context - length if index < long else 0
        draw = SamplingMetadata(Sampling(max_tokens=1, logprobs=ALTERNATIVES), 0, length, length)
        features = [Features(row, 0, 1) for row in range(length)] if images and images.max_images else []
        opened = start + length if spec.open_prompt else 0
        slices.append(Slice(start, tokens, tables, draw, Scoring(0, tokens[1:], ALTERNATIVES), 0, opened, features))
        token_ids += tokens
    step = build_step(0, slices, token_ids, range(size), limits, [], spec.vocab_size)
    outputs = stage.forward(step)
    if stage.last:
        edits = min(context + LISTED_TOKENS, spec.vocab_size)
        sampling = SamplingBatch(
            np.array([_EVERY_FILTER] * size),
            np.arange(size + 1, dtype=np.int32) * edits,
            np.tile(np.arange(edits, dtype=np.int32), size),
            np.full(size * edits, -0.1, np.float32),
            np.ones(size * edits, np.bool_),
            np.full((size, -(-stage.vocabulary // 32)), -1, np.int32),
        )
        device.queue.download(stage.finish(step, *outputs, sampling))()
    device.queue.wait()


def _record_path(rank: Rank, device: Device, limits: Limits) -> Path | None:
    """A CPU takes seconds for the step, so its figure is kept. Elsewhere the step also compiles what will serve."""
    options, model, images = rank.options, rank.model, rank.model.inputs.images
    if not device.on_host or (folder := cache_folder(options)) is None:
        return None
    software = (torch.__version__, Path(__file__).stat().st_mtime_ns, device.name, device.kernels, device.fallbacks)
    inputs = images and (images.settings, images.max_images, images.max_pixels)
    facts = (software, model.config.values, model.shard, rank.split.shards, rank.dtype, rank.estimate, limits, inputs)
    drafter = rank.drafter and rank.drafter.model.spec.drafter
    return folder / f"{hashlib.sha256(repr((facts, drafter)).encode()).hexdigest()[:32]}.peak"


def _recall(path: Path | None) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        if path and (text := path.read_text()).endswith("\n"):  # or it was cut short
            return int(text)
    return None


def _remember(path: Path | None, peak: int) -> None:
    with contextlib.suppress(OSError):  # the next start measures again
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{peak}\n")
