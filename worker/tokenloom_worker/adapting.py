"""Sets a worker up to serve adapters."""

import logging

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import InvalidArgumentError, StartupError
from tokenloom.sizes import format_size
from tokenloom.tokens import AdapterCard, ModelCard
from tokenloom_worker.adapters import budget
from tokenloom_worker.adapters.base import Base
from tokenloom_worker.adapters.catalog import Bounds, Catalog
from tokenloom_worker.adapters.modules import Modules
from tokenloom_worker.adapters.packing import Packing
from tokenloom_worker.adapters.reading import import_peft
from tokenloom_worker.adapters.registry import Registry
from tokenloom_worker.adapters.rescaled import find_rescaling
from tokenloom_worker.adapters.text import Texts
from tokenloom_worker.discovery import Model
from tokenloom_worker.loading import Loaded
from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.ops.adapter_line import LINE_BYTES
from tokenloom_worker.parallel.split import Split

log = logging.getLogger(__name__)


def find_adapters(options: EngineOptions, model: Model) -> Registry:
    """Before the weights are loaded, so that a mistyped name fails at once."""
    import_peft()
    if model.own_adapter:
        return Registry({model.own_adapter.name: model.own_adapter})
    return Registry.of(options, options.served_model_name or options.model)


def open_catalog(
    options: EngineOptions, model: Model, loaded: Loaded, registry: Registry, card: ModelCard, texts: Texts
) -> Catalog:
    pool, split = loaded.adapters, loaded.stage.split
    assert pool and loaded.format and isinstance(model.build, TensorNames)  # noqa: PT018
    modules = Modules.of(model.spec, model.build)
    shares = [model.on(Split(split.shards, split.stages, rank)).share for rank in range(split.ranks)]
    host_bytes = budget.host_bytes(options, loaded.weight_bytes[0])
    bounds = Bounds(pool.slots, pool.lines * LINE_BYTES, host_bytes, pool.max_rank, len(pool.tokens))
    log.info(
        "adapters have %d slots and %s on the device, and %s on the host",
        *(pool.slots, format_size(bounds.device_bytes), format_size(host_bytes)),
    )
    base, packing = Base(modules, loaded.format, find_rescaling(model.source)), Packing(modules, shares, loaded.dtype)
    return Catalog(registry, card, texts, base, packing, bounds)


def load_own_adapter(catalog: Catalog, name: str) -> AdapterCard:
    try:
        card = catalog.describe(name)
        catalog.keep(card.version)
    except InvalidArgumentError as error:
        raise StartupError(str(error)) from None
    return card
