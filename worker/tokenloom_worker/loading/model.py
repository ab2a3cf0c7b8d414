"""What can be known of a model before any weight is fetched."""

from __future__ import annotations

import importlib.util
import json
import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tokenloom.config.engine import EngineOptions
from tokenloom.config.model import TextOptions
from tokenloom.config.presets import Preset
from tokenloom.config.scheduling import PROPOSERS
from tokenloom.errors import StartupError
from tokenloom.identity import spell
from tokenloom_worker.adapters.files import AdapterFolder
from tokenloom_worker.adapters.merging import Merge, read_merge
from tokenloom_worker.adapters.modules import Modules
from tokenloom_worker.adapters.origin import open_model
from tokenloom_worker.adapters.text import TextReader
from tokenloom_worker.inputs.contracts import TextInput
from tokenloom_worker.inputs.model_inputs import ModelInputs, find_inputs
from tokenloom_worker.inputs.tower import outline_tower
from tokenloom_worker.loading.drafter import DrafterDescription, find_drafter
from tokenloom_worker.loading.gguf import with_gguf_types
from tokenloom_worker.loading.pooling import PoolingFiles, find_pooling, with_pooling
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.drafters import eagle3
from tokenloom_worker.models.families import FAMILIES, describe, find_family
from tokenloom_worker.models.layer import LayerPlan, plan_layers, require_divisible
from tokenloom_worker.models.shard import Shard, shard_of
from tokenloom_worker.models.spec import ImageSpec, ModelSpec, TensorNames
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.text.files import TextFiles
from tokenloom_worker.weights.formats.registry import declares_quantization
from tokenloom_worker.weights.gguf.source import GgufSource
from tokenloom_worker.weights.hub import GGUF_HINT
from tokenloom_worker.weights.source import Source

if TYPE_CHECKING:  # transformers takes seconds to import
    from tokenloom_worker.models.fallback.architecture import Architecture

log = logging.getLogger(__name__)

# The options that a draft model shares with the served one.
_FOR_DRAFT = (
    *("device", "threads", "cuda_graphs", "block_size", "quantize", "load_format"),
    *("download_dir", "hub_token", "offline", "weight_cache", "weight_cache_dir", "weight_cache_size"),
)
_MOST_OF_A_KIND = 2048


@dataclass(frozen=True)
class ModelDescription:
    source: Source
    config: Config
    spec: ModelSpec
    build: TensorNames | Architecture  # for the one decoder, or for a transformers module
    shard: Shard
    context: int
    inputs: ModelInputs
    added_tokens: int | None = None  # that adapters may add; None on a worker without adapters
    own_adapter: AdapterFolder | None = None  # MODEL, if the rest is its base
    merge: Merge | None = None
    draft: tuple[EngineOptions, ModelDescription] | None = None
    pooling: PoolingFiles | None = None  # if it embeds or reranks
    drafter: DrafterDescription | None = None  # also one that it does without

    @property
    def adapted(self) -> bool:
        return self.added_tokens is not None

    @property
    def rotation_bytes(self) -> int:
        return sum(self.context * rotary.size * 4 for rotary in self.spec.rotaries)

    @property
    def layers(self) -> list[LayerPlan]:
        """Those of its shard."""
        return plan_layers(self.spec, self.shard)

    @property
    def arithmetic(self) -> str:
        """What it computes from its weights. The spec of a transformers module has only its sizes."""
        return (
            spell(self.spec) if isinstance(self.build, TensorNames) else json.dumps(self.config.values, sort_keys=True)
        )

    def on(self, split: Split) -> ModelDescription:
        require_divisible(self.spec, split)
        own = replace(self, shard=shard_of(self.spec, split, self.added_tokens or 0))
        if split.stages > 1:
            return own.without_drafter("with --pipeline-parallel-size, the hidden states are on other ranks")
        return own

    def without_drafter(self, obstacle: str) -> ModelDescription:
        """Raises if the drafter was asked for."""
        return replace(self, drafter=self.drafter.given_up(obstacle)) if self.drafter else self

    def drafter_model(self) -> ModelDescription | None:
        """The drafter that it uses, as a model of its own."""
        if not self.drafter or self.drafter.obstacle:
            return None
        spec, names = self.drafter.describe(self.drafter.stored)
        if self.shard.count > 1 and spec.drafter:  # no rank has whole tables to lend
            spec = replace(spec, drafter=replace(spec.drafter, borrowed=()))
        _require_plausible(spec)
        source, config, inputs = self.drafter.source, self.drafter.config, ModelInputs(TextInput(), (), None)
        return ModelDescription(source, config, spec, names, shard_of(spec, Split()), self.context, inputs)

    def modules(self) -> Modules:
        """Those that an adapter can name."""
        assert isinstance(self.build, TensorNames)
        images = self.inputs.images
        tower = outline_tower(images.processor) if images and images.max_images else None
        return Modules.of(self.spec, self.build, tower)

    def text(self, options: TextOptions, preset: Preset | None = None) -> TextReader:
        def read(source: Source, options: TextOptions, added: bool) -> TextFiles:
            tokens = self.spec.vocab_size + (self.added_tokens or 0) * added
            return self.inputs.text.processor(source, self.config, tokens, options, preset)

        reader = TextReader(self.source, options, read)
        if self.merge and self.merge.has_text:
            return replace(reader.under(self.merge.folder.source, reader.read()), adds=False)
        return reader


def find_model(options: EngineOptions, split: Split) -> ModelDescription:
    source, config, own_adapter = open_model(options)
    if not config.values:
        raise StartupError(f"model {source.name!r} has no config.json; {GGUF_HINT.format(source.name)}")
    if eagle3.is_named_head(config):
        raise StartupError(f"{source.name} only drafts tokens; give it as --speculate, and its own model as MODEL")
    build: TensorNames | Architecture
    if family := find_family(config):
        spec, build = describe(config, family)
    else:
        config, build = _find_architecture(source, config, options)
        spec = build.spec
    _require_plausible(spec)
    if isinstance(source, GgufSource) and isinstance(build, TensorNames):
        adapted = bool(own_adapter or options.adapter or options.adapter_dir or options.merge_adapter)
        config, build = with_gguf_types(source, config, spec, build, adapted)
    if files := find_pooling(source, config, options.task, spec.attention.bidirectional):
        if not isinstance(build, TensorNames):
            raise build.refusal(f"such a module cannot {files.task}; to generate text with it, give --task generate")
        _refuse_with_pooling(options, split, own_adapter)
        spec, build = with_pooling(files, source, config, replace(spec, images=ImageSpec()), build)
        context = _context(options, spec, files.longest_text(source, spec.max_positions))
        inputs = ModelInputs(TextInput(), (), None)
        return ModelDescription(source, config, spec, build, shard_of(spec, split), context, inputs, pooling=files)
    if spec.attention.bidirectional:
        raise StartupError(f"{source.name} has bidirectional attention, so it cannot generate; leave --task out")
    context = _context(options, spec, spec.max_positions)
    inputs = find_inputs(source, config, spec, context, options)
    if inputs.images and not family:
        raise StartupError(f"{config.values['model_type']} has an image input but no family, and images need both")
    if not (inputs.images and inputs.images.max_images):
        spec = replace(spec, images=ImageSpec())
    model = ModelDescription(
        source, config, spec, build, shard_of(spec, split), context, inputs, own_adapter=own_adapter
    )
    model = _tuned(model, options)  # a merged adapter may have resized the vocabulary
    drafter = find_drafter(options, source, config, model.spec, build if isinstance(build, TensorNames) else None)
    return replace(model, drafter=drafter, draft=None if drafter else _find_draft(options)).on(split)


def options_for_draft(options: EngineOptions, model: str, draft: ModelDescription | None = None) -> EngineOptions:
    """Those of a draft model or a drafter, from those of the served model."""
    own = EngineOptions(model, speculate="off", **{name: getattr(options, name) for name in _FOR_DRAFT})
    stored = draft and own.quantize and declares_quantization(draft.config.values, draft.source)
    return replace(own, limit_images_per_request=0, bundled_adapter="ignore", quantize=None if stored else own.quantize)


def _context(options: EngineOptions, spec: ModelSpec, usual: int) -> int:
    if (context := options.max_model_len or usual) > spec.max_positions:
        raise StartupError(f"--max-model-len is {context}, but the model has only {spec.max_positions} positions")
    return context


def _refuse_with_pooling(options: EngineOptions, split: Split, own_adapter: AdapterFolder | None) -> None:
    if own_adapter or options.adapter or options.adapter_dir or options.merge_adapter:
        raise StartupError("a model that embeds or reranks takes no adapters; merge one into its weights with peft")
    if split.ranks > 1:
        raise StartupError("a model that embeds or reranks runs on one device; start a worker for each device instead")


def _find_draft(options: EngineOptions) -> tuple[EngineOptions, ModelDescription] | None:
    if options.speculate in PROPOSERS:
        return None
    try:
        draft = find_model(options_for_draft(options, options.speculate), Split())
        own = options_for_draft(options, options.speculate, draft)
    except StartupError as error:
        raise StartupError(f"--speculate is neither ngram, mtp, off nor a usable model: {error}") from None
    if draft.adapted or draft.pooling or draft.spec.open_prompt or not isinstance(draft.build, TensorNames):
        raise StartupError(f"--speculate {options.speculate} cannot draft; that takes a causal model of a known family")
    return own, draft


def _require_plausible(spec: ModelSpec) -> None:
    """Work grows with these before the weights can contradict them."""
    widest = max(each.head_size for each in (spec.attention, *spec.other_attentions))
    sizes = {"layers": spec.layers, "heads": spec.attention.heads, "channels a head": widest}
    for name, size in sizes.items():
        if not 0 < size <= _MOST_OF_A_KIND:
            raise StartupError(f"config.json makes for {size} {name}; there must be 1 to {_MOST_OF_A_KIND}")


def _tuned(model: ModelDescription, options: EngineOptions) -> ModelDescription:
    named = bool(options.adapter or options.adapter_dir)
    if not (named or model.own_adapter or options.merge_adapter or options.delta_base):
        return model
    if not isinstance(model.build, TensorNames):
        raise model.build.refusal("such a module takes neither adapters nor a delta")
    if named and model.own_adapter:
        raise StartupError(f"{options.model} is an adapter; to serve others beside it, give its base as MODEL")
    if options.merge_adapter:
        merge = read_merge(options, model.modules(), model.text(options))
        model = replace(model, spec=replace(model.spec, vocab_size=merge.vocab_size), merge=merge)
    return replace(model, added_tokens=options.max_added_tokens) if named or model.own_adapter else model


def _find_architecture(source: Source, config: Config, options: EngineOptions) -> tuple[Config, Architecture]:
    if not importlib.util.find_spec("transformers"):
        raise config.error("model_type", f"one of {', '.join(FAMILIES)}, unless transformers is installed")
    from tokenloom_worker.models.fallback.architecture import find_architecture, in_transformers_terms

    config = in_transformers_terms(config)  # and so the fingerprint has what is computed
    architecture = find_architecture(source, config, options)
    if options.pipeline_parallel_size > 1:
        raise architecture.refusal("such a module cannot be split with --pipeline-parallel-size")
    log.info("%s has no family here, so it runs as its transformers module, which is slower", architecture.name)
    return config, architecture
