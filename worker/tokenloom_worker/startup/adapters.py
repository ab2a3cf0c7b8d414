"""Sets a worker up to serve adapters."""

import logging

from tokenloom.config.adapters import AdapterOptions
from tokenloom.errors import InvalidArgumentError, StartupError
from tokenloom.protocol.tokens import AdapterCard, ModelCard
from tokenloom.sizes import format_size
from tokenloom_worker.adapters import budget
from tokenloom_worker.adapters.base import Base
from tokenloom_worker.adapters.catalog import AdapterCatalog, Bounds
from tokenloom_worker.adapters.packing import Packing
from tokenloom_worker.adapters.reading import import_peft
from tokenloom_worker.adapters.registry import Registry
from tokenloom_worker.adapters.rescaled import find_rescaling
from tokenloom_worker.adapters.text import Texts
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.ops.adapter_line import LINE_BYTES
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.startup.stage import Loaded

log = logging.getLogger(__name__)


def find_adapters(options: AdapterOptions, model: ModelDescription, name: str) -> Registry:
    """Before the weights are loaded, so that a mistyped name fails at once. `name` is the model's."""
    import_peft()
    if model.own_adapter:
        return Registry({model.own_adapter.name: model.own_adapter})
    return Registry.of(options, name)


def open_catalog(
    options: AdapterOptions, model: ModelDescription, loaded: Loaded, registry: Registry, card: ModelCard, texts: Texts
) -> AdapterCatalog:
    pool, split = loaded.adapters, loaded.stage.split
    assert pool and loaded.format and isinstance(model.build, TensorNames)  # noqa: PT018
    modules = model.modules()
    shards = [model.on(Split(split.shards, split.stages, rank)).shard for rank in range(split.ranks)]
    host_bytes = budget.host_bytes(options, loaded.weight_bytes[0], split.ranks)
    bounds = Bounds(pool.slots, pool.lines * LINE_BYTES, host_bytes, pool.max_rank, len(pool.tokens))
    log.info(
        "adapters have %d slots and %s on the device, and %s on the host",
        *(pool.slots, format_size(bounds.device_bytes), format_size(host_bytes)),
    )
    base, packing = Base(modules, loaded.format, find_rescaling(model.source)), Packing(modules, shards, loaded.dtype)
    return AdapterCatalog(registry, card, texts, base, packing, bounds)


def load_own_adapter(catalog: AdapterCatalog, name: str) -> AdapterCard:
    try:
        card = catalog.describe(name)
        catalog.keep(card.version)
    except InvalidArgumentError as error:
        raise StartupError(str(error)) from None
    return card
