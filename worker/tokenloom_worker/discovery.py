"""What can be known of a model before any weight is fetched."""

from __future__ import annotations

import importlib.util
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenloom.errors import StartupError
from tokenloom.options import EngineOptions
from tokenloom_worker.inputs.model_inputs import ModelInputs, find_inputs
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import FAMILIES, describe, find_family
from tokenloom_worker.models.share import Share, share_of
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.weights.hub import HubSettings
from tokenloom_worker.weights.source import Source, open_source, read_json

if TYPE_CHECKING:  # transformers takes seconds to import
    from tokenloom_worker.models.fallback.architecture import Architecture

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    source: Source
    config: Config
    spec: ModelSpec
    build: TensorNames | Architecture  # for the one decoder, or for a transformers module
    share: Share
    context: int
    inputs: ModelInputs


def find_model(options: EngineOptions, split: Split) -> Model:
    source = open_source(options.model, HubSettings.of(options), options.subfolder)
    config = Config(read_json(source, "config.json") or {})
    if not config.values:
        raise StartupError(f"model {source.name!r} has no config.json")
    build: TensorNames | Architecture
    if family := find_family(config):
        spec, build = describe(config, family)
    else:
        build = _find_architecture(source, config, options)
        spec = build.spec
    context = options.max_model_len or spec.max_positions
    if context > spec.max_positions:
        raise StartupError(f"--max-model-len is {context}, but the model has only {spec.max_positions} positions")
    inputs = find_inputs(source, config, spec, context, options)
    if inputs.images and not family:
        raise StartupError(f"{config.values['model_type']} has an image input but no family, and images need both")
    return Model(source, config, spec, build, share_of(spec, split), context, inputs)


def _find_architecture(source: Source, config: Config, options: EngineOptions) -> Architecture:
    if not importlib.util.find_spec("transformers"):
        raise config.error("model_type", f"one of {', '.join(FAMILIES)}, unless transformers is installed")
    from tokenloom_worker.models.fallback.architecture import find_architecture

    architecture = find_architecture(source, config, options)
    if options.pipeline_parallel_size > 1:
        raise architecture.refusal("such a module cannot be split with --pipeline-parallel-size")
    log.info("%s has no family here, so it runs as its transformers module, which is slower", architecture.name)
    return architecture
