"""Finds the drafter that a worker is to use: the MTP layer of its checkpoint, or an EAGLE-3 head that it is given."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tokenloom.config.engine import EngineOptions
from tokenloom.config.scheduling import PROPOSERS
from tokenloom.errors import StartupError
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.drafters import eagle3, mtp
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.weights.containers.safetensors_file import SafetensorsFile
from tokenloom_worker.weights.containers.weight_file import WeightFile
from tokenloom_worker.weights.files import find_weight_files
from tokenloom_worker.weights.gguf.source import GgufSource
from tokenloom_worker.weights.hub import HubSettings
from tokenloom_worker.weights.source import Source, open_source, read_json

Stored = Collection[str] | None  # the names of a checkpoint's tensors, if they are known


@dataclass(frozen=True)
class DrafterDescription:
    name: str  # for people
    source: Source
    variant: str | None
    config: Config
    describe: Callable[[Stored], tuple[ModelSpec, TensorNames]]
    stored: Stored
    optional: bool = False  # nobody asked for it, so a worker does without it rather than fail
    obstacle: str | None = None  # why it does

    def given_up(self, obstacle: str) -> "DrafterDescription":
        if not self.optional:
            raise StartupError(f"--speculate cannot draft with {self.name}: {obstacle}")
        return replace(self, obstacle=self.obstacle or obstacle)

    def files(self) -> list[WeightFile]:
        """llm-compressor adds an MTP layer to a checkpoint of one file as a second, which only a new index names."""
        files, prefixes = find_weight_files(self.source, self.variant), tuple(self.describe(None)[1].within or ())
        if any(name.startswith(prefixes) for file in files for name in file.infos()):
            return files
        listed = {str(file) for name, file in _index(self.source).items() if name.startswith(prefixes)}
        if paths := [path for file in sorted(listed) if (path := self.source.find(file, essential=True))]:
            return [*map(SafetensorsFile, paths)]
        raise StartupError(f"{self.source.name} has none of its tensors")

    @property
    def summary(self) -> str:
        return f"not drafting with {self.name}: {self.obstacle}" if self.obstacle else f"drafting with {self.name}"


def find_drafter(
    options: EngineOptions, source: Source, config: Config, spec: ModelSpec, names: TensorNames | None
) -> DrafterDescription | None:
    """The last four are the served model's. It has no `names` if it runs as a transformers module."""
    if options.speculate not in PROPOSERS:
        return _find_head(options, spec, names)
    layer = (
        _find_layer(options, source, config, spec, names) if names and options.speculate in ("auto", "mtp") else None
    )
    if options.speculate == "mtp" and not layer:
        raise StartupError(
            f"--speculate is mtp, but {source.name} has no MTP layer that can be read; those of Qwen3.5, Qwen3-Next, "
            "DeepSeek V3 and GLM-4 MoE can, though not from GGUF files"
        )
    return layer


def _find_layer(
    options: EngineOptions, source: Source, config: Config, spec: ModelSpec, names: TensorNames
) -> DrafterDescription | None:
    if not mtp.may_have_layer(config) or isinstance(source, GgufSource):
        return None
    if not mtp.has_layer(config, spec, stored := _stored_names(source, options.variant)):
        return None
    described, optional = mtp.describe(config, spec, names), options.speculate == "auto"
    name = "the checkpoint's MTP layer"
    layer = DrafterDescription(name, source, options.variant, config, lambda _: described, stored, optional)
    if options.load_format == "dummy" and optional:
        return layer.given_up("its weights would be random")
    return layer.given_up("the checkpoint is a delta") if options.delta_base else layer


def _find_head(options: EngineOptions, spec: ModelSpec, names: TensorNames | None) -> DrafterDescription | None:
    try:
        source = open_source(options.speculate, HubSettings.for_others(options))
        config = Config(read_json(source, "config.json") or {})
    except StartupError:  # that is reported as for a draft model
        return None
    if not eagle3.is_head(config):
        return None
    name = f"the EAGLE-3 head {options.speculate}"
    try:
        if not names or spec.open_prompt:
            raise StartupError("that takes a causal model of a known family")
        describe, stored = partial(eagle3.describe, config, spec, names), _stored_names(source, None)
        describe(stored)
    except StartupError as error:
        raise StartupError(f"--speculate cannot draft with {name}: {error}") from None
    return DrafterDescription(name, source, None, config, describe, stored)


def _stored_names(source: Source, variant: str | None) -> Stored:
    """As far as they can be known without fetching weights."""
    try:
        if listed := _index(source):
            return listed.keys()
        if Path(source.name).expanduser().is_dir():
            return {name for file in find_weight_files(source, variant) for name in file.infos()}
    except StartupError:  # a plan needs no weights, and loading says what is wrong with them
        pass
    return None


def _index(source: Source) -> Mapping[str, object]:
    """By tensor, its file."""
    places = (read_json(source, "model.safetensors.index.json") or {}).get("weight_map")
    return places if isinstance(places, dict) else {}
