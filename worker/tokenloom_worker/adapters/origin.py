"""Finds the base when MODEL is an adapter."""

import logging
from dataclasses import replace

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom_worker.adapters.files import CONFIG, MODEL_WEIGHTS, PREFIX_ENCODER, AdapterFolder, fetch_adapter
from tokenloom_worker.models.config import Config
from tokenloom_worker.weights.files import find_weight_files
from tokenloom_worker.weights.hub import HubSettings
from tokenloom_worker.weights.source import Source, open_source, read_json

log = logging.getLogger(__name__)


def open_model(options: EngineOptions) -> tuple[Source, Config, AdapterFolder | None]:
    """The files and the config.json of the model or of its base; and MODEL's own, if it is an adapter."""
    hub = HubSettings.of(options)
    source = open_source(options.model, hub, options.subfolder, ["config.json", CONFIG])
    config = _read_config(source)
    if "pre_seq_len" in config:
        names = (name for file in find_weight_files(source, options.variant) for name in file.outlines())
        key = "_name_or_path" if all(name.startswith(PREFIX_ENCODER) for name in names) else None
    elif not source.find(CONFIG):
        return source, config, None
    elif config.values and _has_weights(source):  # some trainers save the base's config.json alone beside an adapter
        log.warning(
            "%s holds weights and an adapter; they may be merged already, so only --merge-adapter would apply it",
            source.name,
        )
        return source, config, None
    else:
        config, key = Config(read_json(source, CONFIG) or {}, CONFIG), "base_model_name_or_path"
    adapter = fetch_adapter(options.served_model_name or options.model, options.model, hub, options.subfolder)
    if key is None:  # the checkpoint holds its base too
        return source, config, adapter
    other = "; or serve the base, and give this as --adapter"
    if not isinstance(base := config.values.get(key), str) or not base:
        raise config.error(key, f"the name of its base{other}")
    try:
        source = open_source(base, replace(hub, revision=config.values.get("revision")))
    except StartupError as error:
        raise StartupError(f"{options.model} is an adapter whose base cannot be opened: {error}{other}") from None
    return source, _read_config(source), adapter


def _read_config(source: Source) -> Config:
    return Config(read_json(source, "config.json") or {})


def _has_weights(source: Source) -> bool:
    return any(source.find(name) for file in MODEL_WEIGHTS for name in (f"{file}.index.json", file))
