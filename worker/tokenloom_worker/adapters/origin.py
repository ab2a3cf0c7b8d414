"""Finds the base when MODEL is an adapter."""

import logging
from dataclasses import replace

from tokenloom.errors import StartupError
from tokenloom.options import EngineOptions
from tokenloom_worker.adapters.files import CONFIG, MODEL_WEIGHTS, PREFIX_ENCODER, AdapterFolder, fetch_adapter
from tokenloom_worker.models.config import Config
from tokenloom_worker.weights.files import find_weight_files
from tokenloom_worker.weights.hub import HubSettings
from tokenloom_worker.weights.source import Source, open_source, read_json

log = logging.getLogger(__name__)


def open_model(options: EngineOptions) -> tuple[Source, AdapterFolder | None]:
    """The files of the model or of its base; and MODEL's own, if it is an adapter."""
    hub = HubSettings.of(options)
    try:
        source = open_source(options.model, hub, options.subfolder)
    except StartupError as error:
        try:
            source = open_source(options.model, hub, options.subfolder, first=CONFIG)
        except StartupError:
            raise error from None
    config = Config(read_json(source, "config.json") or {})
    if "pre_seq_len" in config:
        names = (name for file in find_weight_files(source, options.variant) for name in file.outlines())
        key = "_name_or_path" if all(name.startswith(PREFIX_ENCODER) for name in names) else None
    elif not source.find(CONFIG):
        return source, None
    elif config.values and _has_weights(source):  # some trainers save the base's config.json alone beside an adapter
        log.warning(
            "%s holds weights and an adapter; they may be merged already, so only --merge-adapter would apply it",
            source.name,
        )
        return source, None
    else:
        config, key = Config(read_json(source, CONFIG) or {}, CONFIG), "base_model_name_or_path"
    adapter = fetch_adapter(options.served_model_name or options.model, options.model, hub, options.subfolder)
    if key is None:  # the checkpoint holds its base too
        return source, adapter
    other = "; or serve the base, and give this as --adapter"
    if not isinstance(base := config.values.get(key), str) or not base:
        raise config.error(key, f"the name of its base{other}")
    try:
        return open_source(base, replace(hub, revision=config.values.get("revision"))), adapter
    except StartupError as error:
        raise StartupError(f"{options.model} is an adapter whose base cannot be opened: {error}{other}") from None


def _has_weights(source: Source) -> bool:
    return any(source.find(name) for file in MODEL_WEIGHTS for name in (f"{file}.index.json", file))
