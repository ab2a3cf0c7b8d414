"""From options to an engine that is ready for requests."""

import hashlib
import logging
import math

import torch

from tokenloom.errors import StartupError
from tokenloom.options import EngineOptions
from tokenloom.sizes import format_size
from tokenloom.tokens import ModelCard
from tokenloom_worker.engine import Engine
from tokenloom_worker.memory.cache_size import BLOCK_SIZE, count_blocks, fit_context
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import describe
from tokenloom_worker.models.loader import Loader
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.models.text_files import read_text_files
from tokenloom_worker.ops.check import Probe
from tokenloom_worker.ops.devices import open_device
from tokenloom_worker.ops.interface import Device
from tokenloom_worker.runner.runner import Runner
from tokenloom_worker.scheduling.plan import Slice, StepPlan
from tokenloom_worker.scheduling.scheduler import Limits, Scheduler
from tokenloom_worker.weights.checkpoint import Checkpoint, Progress
from tokenloom_worker.weights.formats.dense import DenseFormat
from tokenloom_worker.weights.source import open_source, read_json

log = logging.getLogger(__name__)


def start_engine(options: EngineOptions, colocated: int = 1, progress: Progress = lambda done, total: None) -> Engine:
    source = open_source(options.model)
    config = Config(read_json(source, "config.json") or {})
    if not config.values:
        raise StartupError(f"model {options.model!r} has no config.json")
    spec, names = describe(config)
    context = options.max_model_len or spec.max_positions
    if context > spec.max_positions:
        raise StartupError(f"--max-model-len is {context}, but the model has only {spec.max_positions} positions")
    text = read_text_files(source, config, spec.vocab_size)

    checkpoint = Checkpoint(source, names.prefix, progress)
    dtype: torch.dtype = checkpoint.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    attention = spec.attention
    probe = Probe(
        dtype, attention.heads, attention.kv_heads, attention.head_size, spec.rotary.size if spec.rotary else 0
    )
    device = open_device(options.device, options.threads, colocated, probe)

    loader = Loader(spec, names, checkpoint, DenseFormat(device.ops, dtype), device)
    shapes = loader.shapes()
    checkpoint.expect(shapes)
    weight_bytes = sum(map(math.prod, shapes.values())) * dtype.itemsize
    if weight_bytes > (free := device.free_memory()):
        raise StartupError(
            f"the weights need {format_size(weight_bytes)}, but {device.place} has {format_size(free)} free"
        )
    decoder = loader.load(context)
    limits = _limits(options, spec, dtype, device)
    runner = Runner(decoder, device, limits, dtype)
    runner.run(StepPlan(-1, [Slice(0, [0], [0])]))  # a device that cannot run the model fails now, not for a client

    identity = repr((checkpoint.digest, spec, dtype, text))
    card = ModelCard(
        name=options.served_model_name or options.model,
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:32],
        dtype=str(dtype).removeprefix("torch."),
        max_model_len=limits.max_model_len,
        vocab_size=spec.vocab_size,
        eos_token_ids=text.eos_token_ids,
        sampling_defaults=text.sampling_defaults,
        tokenizer=text.tokenizer,
        chat_template=text.chat_template,
        special_tokens=text.special_tokens,
        device=str(device.place),
        kernels=device.kernels,
        reproducible=device.reproducible,
        max_batch_size=limits.max_batch_size,
    )
    log.info(
        "loaded %s of %s weights; the KV cache holds %d tokens, and the context %d",
        *(format_size(weight_bytes), card.dtype, limits.blocks * limits.block_size, limits.max_model_len),
    )
    return Engine(card, Scheduler(limits, options.prefix_cache), runner, tuple(device.fallbacks))


def _limits(options: EngineOptions, spec: ModelSpec, dtype: torch.dtype, device: Device) -> Limits:
    block_bytes = 2 * spec.layers * spec.attention.kv_heads * spec.attention.head_size * BLOCK_SIZE * dtype.itemsize
    budget = options.kv_cache_memory
    if budget is None:
        context_blocks = -(-(options.max_model_len or spec.max_positions) // BLOCK_SIZE)
        budget = device.default_cache_memory(context_blocks * block_bytes)
    blocks = count_blocks(budget, device.free_memory(), block_bytes)
    tokens = options.max_batch_tokens or device.batch_tokens
    return Limits(
        blocks=blocks,
        block_size=BLOCK_SIZE,
        max_model_len=fit_context(options.max_model_len, spec.max_positions, blocks, block_bytes),
        max_batch_tokens=tokens,
        max_batch_size=min(options.max_batch_size or device.batch_size, tokens),
    )
