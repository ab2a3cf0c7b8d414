"""From options to an engine that is ready for requests. This is rank 0."""

import logging
import os
import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import torch

from tokenloom.config.engine import EngineOptions
from tokenloom.config.presets import apply_preset, find_preset
from tokenloom.errors import StartupError
from tokenloom.identity import digest
from tokenloom.protocol.tokens import ModelCard
from tokenloom.sizes import format_size
from tokenloom_worker.adapters.text import Texts
from tokenloom_worker.engine import Engine, check_tokens
from tokenloom_worker.grammars.background import BackgroundMasks
from tokenloom_worker.grammars.compiler import Compiler
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.models.loader import Progress
from tokenloom_worker.parallel.children import Children
from tokenloom_worker.parallel.split import find_split
from tokenloom_worker.parallel.world import World
from tokenloom_worker.runner.block_mover import BlockMover
from tokenloom_worker.runner.pooling_engine import PoolingEngine
from tokenloom_worker.runner.runner import Runner
from tokenloom_worker.scheduling.gate import Adapters, Gate
from tokenloom_worker.scheduling.pace import Pace
from tokenloom_worker.scheduling.scheduler import Scheduler
from tokenloom_worker.scheduling.tile_cache import TileCache, TileLayout
from tokenloom_worker.startup.adapters import find_adapters, load_own_adapter, open_catalog
from tokenloom_worker.startup.pooling import start_pooling
from tokenloom_worker.startup.speculation import check_draft, open_speculator
from tokenloom_worker.startup.stage import load_stage

log = logging.getLogger(__name__)


def _exit(reason: str) -> None:
    log.error("%s, so this worker exits", reason)
    os._exit(1)


def start_engine(
    options: EngineOptions,
    colocated: int = 1,
    progress: Progress = lambda done, total: None,
    lost: Callable[[str], None] = _exit,
) -> Engine:
    """Of a model that generates."""
    if not isinstance(engine := start_any_engine(options, colocated, progress, lost), Engine):
        raise StartupError(f"{options.model} is a model to {engine.card.task} with, and does not generate")
    return engine


def start_any_engine(
    options: EngineOptions,
    colocated: int = 1,
    progress: Progress = lambda done, total: None,
    lost: Callable[[str], None] = _exit,
) -> Engine | PoolingEngine:
    """Another thread calls `lost` when a rank is. The caller's thread may then be blocked for good."""
    world = World(find_split(options), lost, stop=lambda: os.kill(os.getpid(), signal.SIGTERM))
    with world.explaining():
        return _start(options, world, colocated, progress)


def _start(options: EngineOptions, world: World, colocated: int, progress: Progress) -> Engine | PoolingEngine:
    split, preset, options = world.split, find_preset(options.model), apply_preset(options)
    if split.launched and split.ranks > 1:
        world.join()  # first, so that other machines hear of whatever goes wrong
    model = find_model(options, split)
    if model.pooling:
        return start_pooling(options, model, world, colocated, progress)
    reader = model.text(options, preset)
    name = options.served_model_name or options.model
    text, registry = reader.read(), find_adapters(options, model, name) if model.adapted else None
    check_draft(options, model, text)
    if not split.launched and split.ranks > 1:
        world.start(Children(options, colocated))
    loaded = load_stage(options, model, world, colocated, progress)
    runner, device, limits = Runner(loaded.stage), loaded.stage.device, loaded.stage.limits
    with world.first_steps(options.step_timeout):
        runner.warm_up()

    identity = [loaded.digest, model.arithmetic, loaded.dtype, text]
    images, encoder, kernels, tiles = model.inputs.images, loaded.stage.encoder, device.description, None
    if images and encoder:
        identity.append(encoder.identity)
        # Unlike our kernels, torch's may sum in another order on more threads, or in another version.
        kernels += f", torch {torch.__version__}" + (f" on {torch.get_num_threads()} threads" if device.on_host else "")
        kernels += f", Pillow {version('pillow')}"  # whose versions may decode or resize an image differently
        per_step = options.max_batch_tiles or (1 if device.on_host else 8)
        (slots, slot_tokens, _), placing = encoder.features.shape, model.spec.images
        layout = TileLayout(images.rule, slot_tokens, bool(placing.bidirectional), bool(placing.axes))
        tiles = TileCache(slots, layout, per_step, encoder.cutter)
    card = ModelCard(
        name=name,
        fingerprint=digest(tuple(identity)),
        dtype=str(loaded.dtype).removeprefix("torch."),
        quantization=loaded.quantization,
        kv_cache_dtype=options.kv_cache_dtype.replace("auto", str(loaded.dtype).removeprefix("torch.")),
        max_model_len=limits.max_model_len,
        vocab_size=model.spec.vocab_size,
        **text.as_fields(),
        device=str(device.place),
        kernels=kernels,
        reproducible=loaded.reproducible,
        max_batch_size=limits.max_batch_size,
        image_rule=images.rule if images else None,
        max_images=images.max_images if images else 0,
        max_image_pixels=images.max_pixels if images and images.max_images else 0,
    )
    log.info(
        "loaded %s of %s weights; the KV cache holds %d tokens, and the context %d",
        " + ".join(map(format_size, loaded.weight_bytes)),
        *(card.quantization or card.dtype, limits.tokens_in(limits.blocks), limits.max_model_len),
    )
    catalog = open_catalog(options, model, loaded, registry, card, Texts(reader, text)) if registry else None
    served, own = catalog, None
    if catalog and model.own_adapter:
        served, adapter = None, load_own_adapter(catalog, model.own_adapter.name)
        card, own = replace(adapter.model, fingerprint=digest((*identity, adapter.version.digest))), adapter.version
    grammars = Compiler(card, served.describe if served else None)
    adapters = Adapters(catalog.queue, runner.upload, partial(check_tokens, limits.max_model_len)) if catalog else None
    gate = Gate(adapters, tiles, BackgroundMasks(grammars))
    pace = Pace.default(device.on_host) if options.step_stretch is None else Pace(options.step_stretch)
    speculator = open_speculator(loaded, colocated, pace)
    scheduler = Scheduler(
        limits, options.prefix_cache, split.stages, model.spec.read_prompt, gate, pace, speculator, options.keep_turns
    )
    sizes, mover = (loaded.fallbacks, loaded.weight_bytes), BlockMover(loaded.stage, scheduler)
    return Engine(card, scheduler, runner, grammars, *sizes, world.leave, served, own, mover)
