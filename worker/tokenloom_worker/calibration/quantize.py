"""The course of `tokenloom quantize`: calibrate and write layer by layer, then load the result and measure it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from tokenloom.config.engine import EngineOptions
from tokenloom.config.presets import apply_preset, find_preset
from tokenloom.errors import StartupError
from tokenloom_worker.calibration.documents import read_documents
from tokenloom_worker.calibration.folding import StoredLayer
from tokenloom_worker.calibration.layers import quantize_layer
from tokenloom_worker.calibration.observing import observe
from tokenloom_worker.calibration.options import QuantizeOptions
from tokenloom_worker.calibration.output import MODEL_FILES, TOKENIZER_FILES, Draft, drafting
from tokenloom_worker.calibration.quality import Quality, compare
from tokenloom_worker.calibration.schemes import OutputScheme, choose_scheme, layer_matrices
from tokenloom_worker.calibration.walk import Opened, Walk
from tokenloom_worker.calibration.windows import Window, draw_windows, open_encoder
from tokenloom_worker.kv_cache.spec import CacheSpec
from tokenloom_worker.loading.model import ModelDescription, find_model
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import find_family
from tokenloom_worker.models.network import Network
from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.text.files import TOOL_TEMPLATE, tokenizer_source
from tokenloom_worker.weights.files import find_weight_files
from tokenloom_worker.weights.gguf.source import GgufSource
from tokenloom_worker.weights.hub import HubSettings
from tokenloom_worker.weights.source import open_source, read_json

Progress = Callable[[str, int, int], None]  # what is being done, the layers done, and all layers


@dataclass(frozen=True)
class Report:
    bytes_before: int  # of the weight files
    bytes_after: int
    calibration_tokens: int
    scored_tokens: int
    quality: Quality
    flags: Sequence[str]  # that serve the result as it was measured, since a checkpoint cannot say these


@torch.no_grad()
def quantize(options: QuantizeOptions, loading: EngineOptions, progress: Progress = lambda *_: None) -> Report:
    """Of `loading`, all counts but the model's name."""
    if not (options.model and options.out and options.text):
        raise StartupError("give a model, a folder and a file: tokenloom quantize MODEL OUT --text FILE")
    preset, loading = find_preset(options.model), apply_preset(replace(loading, model=options.model))
    documents = read_documents(options.text, options.text_encoding)
    with drafting(Path(options.out).expanduser()) as draft:
        model = _find_original(loading)
        scheme = choose_scheme(options, model)
        text = model.inputs.text.processor(model.source, model.config, model.spec.vocab_size, loading, preset)
        encoder = open_encoder(options.model, model.spec, text)
        calibration, held_out = draw_windows(documents, encoder, model.spec, options)
        del documents
        draft.copy(tokenizer_source(model.source, loading), TOKENIZER_FILES, "tokenizer_config.json")
        draft.copy(model.source, MODEL_FILES, "config.json")
        if text.chat_template and (loading.chat_template or loading.tokenizer or model.source.find(TOOL_TEMPLATE)):
            (draft.folder / "chat_template.jinja").write_text(text.chat_template, encoding="utf-8")

        context = max(map(len, calibration + held_out))
        original = Opened.of(loading, replace(model, context=context))
        before = Walk(original, held_out)
        head = _write(draft, original, scheme, calibration, before, progress)

        serving = replace(loading, model=str(draft.folder), subfolder=None, variant=None)
        serving = replace(serving, kv_cache_dtype=options.kv_scales or "auto", max_model_len=context)
        result = Opened.of(serving, find_model(serving, Split()))
        after, layers = Walk(result, held_out), model.spec.layers
        for index in range(layers):
            progress("measuring", index, layers)
            after.advance(fetched := result.load(range(index, index + 1)))
        quality = compare(before.logits(head), after.logits(fetched.network), before.targets())
        progress("measuring", layers, layers)
        if not math.isfinite(quality.divergence):
            raise StartupError(f"the model's logits are not finite in {options.scheme}, so nothing was written")
        sizes = (sum(path.stat().st_size for path in each.weights.checkpoint.paths) for each in (original, result))
        settings = {"dtype": loading.dtype, "kv-cache-dtype": serving.kv_cache_dtype}
        settings["chat-template"] = text.chat_format.name if text.chat_format else "auto"
        flags = [f"--{name}={value}" for name, value in settings.items() if value != "auto"]
        return Report(next(sizes), next(sizes), sum(map(len, calibration)), len(before.targets()), quality, flags)


def _find_original(loading: EngineOptions) -> ModelDescription:
    source = open_source(loading.model, HubSettings.of(loading), loading.subfolder)
    if isinstance(source, GgufSource):
        raise StartupError(f"{source.name} is a GGUF model; give its original checkpoint")
    values = read_json(source, "config.json") or {}
    for key in ("quantization_config", "quantization_bit", "wbits"):
        if values.get(key) not in (None, 0, 32):
            raise StartupError(f"{source.name} is quantized already (its config.json has {key}); give its original")
    if values and not find_family(Config(values)):
        raise StartupError(f"{values['model_type']} has no family here, so it cannot be calibrated")
    if (model := find_model(loading, Split())).own_adapter:
        raise StartupError(f"{loading.model} is an adapter; merge it into its base with peft, and give the result")
    if model.pooling:
        raise StartupError(f"a model that is to {model.pooling.task} cannot be calibrated; serve it with --quantize")
    if not all(isinstance(cache := layer.mixer.cache, CacheSpec) and not cache.latent for layer in model.layers):
        raise StartupError(
            f"{values['model_type']} has layers that are recurrent, latent or share a KV cache, which cannot be "
            "calibrated; serve it with --quantize instead"
        )
    if model.spec.attention.gated:  # two matrices then share one module, which could get only one's rounding
        raise StartupError("gated attention cannot be calibrated; serve the model with --quantize instead")
    return model


def _write(
    draft: Draft, original: Opened, scheme: OutputScheme, windows: Sequence[Window], held_out: Walk, progress: Progress
) -> Network:
    """Takes `held_out` along through the original's layers, and returns the last, which has the head."""
    model, checkpoint, place = original.weights.model, original.weights.checkpoint, original.weights.device.place
    names, spec, walk = model.build, model.spec, Walk(original, windows)
    assert isinstance(names, TensorNames)
    files = find_weight_files(model.source, original.weights.options.variant)
    unwritten = {name.removeprefix(names.prefix): name for file in files for name in file.infos()}
    for module in (module for source in layer_matrices(model) for module in source.modules):
        if (name := f"{module}.weight") not in unwritten and name in checkpoint and names.layer.aliases:
            raise StartupError(
                f"{model.source.name} keeps all the experts of a layer in one tensor, which compressed-tensors cannot "
                "hold; serve it with --quantize instead"
            )
        if name not in unwritten:
            raise StartupError(
                f"{model.source.name} has no {name}; give an unquantized checkpoint in transformers' layout"
            )

    def add(tensors: dict[str, Tensor]) -> None:
        first = next(name for name in unwritten if name.startswith(f"{names.layer.path.format(index)}."))
        prefix = unwritten[first].removesuffix(first)
        for name, tensor in tensors.items():
            draft.add(prefix + name, tensor)
            unwritten.pop(name.removesuffix("_packed"), None)

    for index, plan in enumerate(model.layers):
        progress("calibrating", index, spec.layers)
        held_out.advance(fetched := original.load(range(index, index + 1)))
        layer = StoredLayer(plan, names.layer, checkpoint, place)
        seen = observe(walk, fetched, layer.sources, sum(map(len, windows)))
        add(quantize_layer(layer, seen, scheme, checkpoint.dtype))
    progress("calibrating", spec.layers, spec.layers)
    for file in files:
        for stored in file.infos():
            if stored.removeprefix(names.prefix) in unwritten:
                with file.open(stored) as tensor:
                    draft.add(stored, tensor[...])
    config = read_json(model.source, "config.json") or {}
    if scheme.cache:  # compressed-tensors finds the shape of the scales by this key, which OPT lacks
        config["num_key_value_heads"] = spec.attention.kv_heads
    draft.finish(config | {"quantization_config": scheme.config(model)})
    return fetched.network
