"""Finds the base when MODEL is an adapter."""

from dataclasses import replace
from pathlib import Path

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom_worker.adapters.files import CONFIG, PEFT_WEIGHTS, PREFIX_ENCODER, AdapterFolder, fetch_adapter
from tokenloom_worker.models.config import Config
from tokenloom_worker.weights.files import find_first_file, find_weight_files
from tokenloom_worker.weights.hub import HubSettings
from tokenloom_worker.weights.source import Source, open_source, read_json


def open_model(options: EngineOptions) -> tuple[Source, Config, AdapterFolder | None]:
    """The files and the config.json of the model or of its base; and MODEL's own, if it is an adapter."""
    hub = HubSettings.of(options)
    source = open_source(options.model, hub, options.subfolder, ["config.json", CONFIG])
    config = _read_config(source)
    if "pre_seq_len" in config:
        names = (name for file in find_weight_files(source, options.variant) for name in file.infos())
        key = "_name_or_path" if all(name.startswith(PREFIX_ENCODER) for name in names) else None
    elif not source.find(CONFIG, essential=True):
        return source, config, None
    elif config.values and find_first_file(source, options.variant):  # some trainers save the config.json alone
        if not _applies_bundled_adapter(source, options):
            return source, config, None
        key = None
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


def _applies_bundled_adapter(source: Source, options: EngineOptions) -> bool:
    """Nothing in the files tells whether the weights have the adapter in them, so the operator must."""
    if options.bundled_adapter:
        return options.bundled_adapter == "apply"
    places = [options.merge_adapter, *(each.partition("=")[2] for each in options.adapter)]
    named = any(
        Path(each).expanduser().resolve() == Path(source.name).expanduser().resolve() for each in places if each
    )
    if named or not any(source.find(file, essential=True) for file in PEFT_WEIGHTS):
        return False
    raise StartupError(
        f"{source.name} holds both weights and an adapter; pass --bundled-adapter apply to serve the adapter on those "
        "weights, or --bundled-adapter ignore if it is merged into them already"
    )
