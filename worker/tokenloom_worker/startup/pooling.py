"""From options to the engine of a model that embeds or reranks."""

import logging
from dataclasses import asdict

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom.identity import digest
from tokenloom.protocol.pooling import PoolRequest, Task
from tokenloom.protocol.tokens import ModelCard
from tokenloom.sizes import format_size
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.loading.weights import Weights, open_checkpoint
from tokenloom_worker.memory.cache_size import memory_fraction
from tokenloom_worker.memory.pooling import pooling_needs
from tokenloom_worker.models.decoder import Decoder
from tokenloom_worker.models.loader import Progress
from tokenloom_worker.parallel.world import World
from tokenloom_worker.runner.pooling import PoolingRunner
from tokenloom_worker.runner.pooling_engine import PoolingEngine
from tokenloom_worker.scheduling.texts import TextQueue
from tokenloom_worker.startup.stage import open_for

log = logging.getLogger(__name__)


def start_pooling(
    options: EngineOptions, model: ModelDescription, world: World, colocated: int, progress: Progress
) -> PoolingEngine:
    spec, files, text = model.spec, model.pooling, model.text(options).read()
    assert files
    assert spec.pooling
    if not text.tokenizer and not text.sentencepiece:
        raise StartupError(f"{options.model} has no tokenizer, and takes only text; give it one with --tokenizer")
    dimensions = spec.pooling.widths(spec.hidden_size)[-1] if files.task is Task.EMBED else 1
    rules = files.rules(dimensions, text.chat_template, model.config.values["model_type"])
    checkpoint = open_checkpoint(options, model)
    dtype, estimate, device = open_for(options, model, checkpoint, world.split, colocated)
    fetched = Weights(options, model, checkpoint, dtype, device, world, None, colocated).load(progress)
    assert isinstance(fetched.network, Decoder)

    needs = pooling_needs(options, model, dtype, estimate, device)
    needs = needs.within(device.free_memory(memory_fraction(options)), may_shorten=options.max_model_len is None)
    if needs.context < model.context:
        log.warning("memory holds a text of %d tokens, so the context is cut from %d", needs.context, model.context)
    runner = PoolingRunner(fetched.network, device, files.task, needs.short_tokens, needs.most_tokens)
    _warm_up(runner)
    device = device.check_weights(needs.step_tokens)
    # The context is in it because a text is truncated to that.
    identity = (sorted(fetched.checksums.items()), model.arithmetic, dtype, text, needs.context)
    card = ModelCard(
        name=options.served_model_name or options.model,
        fingerprint=digest((*identity, asdict(rules) | {"task": str(rules.task)})),
        dtype=str(dtype).removeprefix("torch."),
        quantization=estimate.quantization,
        max_model_len=needs.context,
        vocab_size=spec.vocab_size,
        **text.as_fields(),
        device=str(device.place),
        kernels=device.description,
        reproducible=device.reproducible,
        max_batch_size=options.max_batch_size or device.batch_size,
        pooling=rules,
    )
    sizes, fallbacks = [fetched.network.nbytes], tuple(sorted(device.fallbacks))
    engine = PoolingEngine(card, TextQueue(needs.step_tokens), runner, spec.token_types, fallbacks, sizes, world.leave)
    log.info(
        "loaded %s of %s weights, to %s texts of up to %d tokens",
        *(format_size(sizes[0]), card.quantization or card.dtype, files.task, card.max_model_len),
    )
    return engine


def _warm_up(runner: PoolingRunner) -> None:
    """So that the first request neither reads the weights from disk nor compiles a kernel."""
    queue = TextQueue(1)
    queue.add(0, PoolRequest(bytes(4), [1]))
    runner.run(queue.plan_short(0))
