"""Finds an architecture's transformers class, and refuses from its config what paged attention cannot serve."""

import inspect
import json
import logging
import re
import sys
import textwrap
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import transformers
from transformers import modeling_rope_utils

from tokenloom.config.model import ModelOptions
from tokenloom.errors import StartupError
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.rotary import unread_rotary_keys, yarn_amplitude
from tokenloom_worker.models.spec import AttentionSpec, MlpSpec, ModelSpec, NormSpec
from tokenloom_worker.models.unread_keys import exact_positions, refuse_unread_keys
from tokenloom_worker.weights.source import Source

log = logging.getLogger(__name__)

_LAYER_TYPES = ("full_attention", "sliding_attention")
# By code that all modules share.
_READ_FOR_ALL = ("rope_scaling", "rope_parameters", "partial_rotary_factor", "layer_types")


@dataclass(frozen=True)
class Architecture:
    name: str
    config: Any
    module_class: Any
    spec: ModelSpec  # its sizes and windows; the arithmetic is the module's

    def refusal(self, reason: str) -> StartupError:
        return _refusal(self.name, reason)


def _refusal(name: str, reason: str) -> StartupError:
    return StartupError(f"model_type {name!r} has no family here, and cannot run as a transformers module: {reason}")


def failure(error: Exception) -> str:
    """A reason for a refusal, from an error of any length."""
    return f"its code in transformers fails with {type(error).__name__}: {textwrap.shorten(str(error), 200)}"


def find_architecture(source: Source, given: Config, options: ModelOptions) -> Architecture:
    name = given.values["model_type"]
    try:
        return _examine(name, given, *_classes(source, given, options.trust_remote_code))
    except StartupError:
        raise
    except Exception as error:
        raise _refusal(name, failure(error)) from None


def _examine(name: str, given: Config, config: Any, module_class: Any) -> Architecture:
    if config.is_encoder_decoder:
        raise _refusal(name, "it is an encoder-decoder model")
    text = config.get_text_config()
    if text is not config and module_class.config_class is type(text):
        raise _refusal(name, f"it is a multimodal model, and {module_class.__name__} reads only a text model's files")
    if other := sorted(set(getattr(text, "layer_types", None) or ()) - set(_LAYER_TYPES)):
        raise _refusal(name, f"it has layers of type {', '.join(other)}")
    if getattr(text, "kv_lora_rank", None):
        raise _refusal(name, "it has latent attention")
    if not any(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in _files(module_class)):
        raise _refusal(name, f"{module_class.__name__} has no standard attention that ours could stand in for")
    own = given.within("text_config") if "text_config" in given else given
    _require_read(own, text, module_class)
    spec = _read_spec(name, text, module_class)
    spec = replace(spec, max_positions=exact_positions(own, spec.max_positions))
    return Architecture(name, config, module_class, spec)


def in_transformers_terms(config: Config) -> Config:
    """transformers ignores YaRN's attn_factor, so it is given the amplitude that results."""

    def restated(values: dict[str, Any]) -> dict[str, Any]:
        values = {key: restated(each) if isinstance(each, dict) else each for key, each in values.items()}
        settings = Config(values).aliased(rope_type="type")
        if settings.values.get("rope_type") != "yarn" or settings.number("attn_factor", 1) == 1:
            return values
        return values | {"attention_factor": yarn_amplitude(settings, settings.number("factor"))}

    return Config(restated(dict.fromkeys(config.nulls) | config.values))


def _require_read(given: Config, text: Any, module_class: type) -> None:
    """A key counts as read if the code of the module or of its config spells it."""
    files = {*_files(module_class), sys.modules[type(text).__module__]}
    words = {*_READ_FOR_ALL, *(word for file in files for word in re.findall(r"\w+", inspect.getsource(file)))}
    refuse_unread_keys(given, words.__contains__)
    words.update(re.findall(r'"(\w+)"', inspect.getsource(modeling_rope_utils)))
    for settings in _rotary_settings(text):
        if unread := {key: settings[key] for key in unread_rotary_keys(settings) if key not in words}:
            raise given.unread(unread)


def _rotary_settings(text: Any) -> list[dict[str, Any]]:
    """One set, or one for each type of layer."""
    rope = getattr(text, "rope_parameters", None) or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def _classes(source: Source, given: Config, trusted: bool) -> tuple[Any, Any]:
    name, remote = given.values["model_type"], given.section("auto_map")
    # transformers writes infinity as an object.
    text = json.dumps(given.values | dict.fromkeys(given.nulls))
    values = json.loads(text, object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each)
    if name in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[name].from_dict(values)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise _refusal(name, "it is not a causal language model")
        return config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not {"AutoConfig", "AutoModelForCausalLM"} <= remote.keys():
        raise _refusal(name, f"transformers {transformers.__version__} does not know it")
    if not trusted:
        raise _refusal(name, "it brings its own code, which runs only with --trust-remote-code")
    config_class, module_class = (_remote_class(source, remote[key]) for key in ("AutoConfig", "AutoModelForCausalLM"))
    return config_class.from_dict(values), module_class


def _remote_class(source: Source, reference: str) -> Any:
    """Its files are fetched by name, so that they come from the same commit as the weights."""
    from transformers import dynamic_module_utils as dynamic

    reference = reference.rpartition("--")[2]  # a fine-tune may name its base's repository, which is not followed
    wanted, paths = [reference.rpartition(".")[0]], {}
    for module in wanted:
        if not (path := source.find(f"{module}.py", essential=True)):
            raise StartupError(f"{source.name} lacks {module}.py, which its auto_map needs")
        paths[module] = path
        wanted += set(dynamic.get_relative_imports(path)) - set(wanted)
    return dynamic.get_class_from_dynamic_module(reference, paths[wanted[0]].parent)


def _files(module_class: type) -> list[ModuleType]:
    """That define it, short of what all models inherit."""
    own = set(module_class.__mro__) - {*transformers.PreTrainedModel.__mro__, transformers.GenerationMixin}
    return [sys.modules[each.__module__] for each in own]


def _read_spec(name: str, text: Any, module_class: type) -> ModelSpec:
    keys = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
    config = Config({key: getattr(text, key, None) for key in (*keys, "max_position_embeddings")})
    hidden, heads, layers = (config.count(key) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    positions = config.count("max_position_embeddings", 2048)
    for rope in (each for each in _rotary_settings(text) if each.get("rope_type") == "longrope"):
        positions = min(positions, rope["original_max_position_embeddings"])
        log.warning(
            "past %d positions %s would rotate a batch by its longest request, so that is the limit", positions, name
        )
    window = getattr(text, "sliding_window", None) if getattr(text, "use_sliding_window", True) else None
    if not any(hasattr(file, "create_sliding_window_causal_mask") for file in _files(module_class)):
        window = None  # some configs have one that their model ignores
    types = getattr(text, "layer_types", None) or _LAYER_TYPES[1:] * layers
    windows = tuple(window if kind == "sliding_attention" else None for kind in types)
    head_size = config.count("head_dim", hidden // heads)
    attention = AttentionSpec(heads, config.count("num_key_value_heads", heads), head_size, windows=windows)
    widths = (getattr(text, key, None) for key in ("intermediate_size", "ffn_dim", "n_inner"))
    width = next((each for each in widths if isinstance(each, int) and each > 0), 4 * hidden)
    mlp = MlpSpec(width, "none", gated=True)  # only the memory plan reads it
    return ModelSpec(config.count("vocab_size"), hidden, layers, positions, attention, mlp, NormSpec(0))
