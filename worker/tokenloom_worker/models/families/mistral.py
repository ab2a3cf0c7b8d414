"""Mistral and the first Ministral: Llama with a sliding window."""

from collections.abc import Callable
from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama
from tokenloom_worker.models.spec import ModelSpec, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    return with_windows(llama.read_spec(config), config), llama.tensor_names(config)


def with_windows(spec: ModelSpec, config: Config, slides: Callable[[int], bool] = lambda index: True) -> ModelSpec:
    """`slides` says which layers have the window, unless `layer_types` does. A null window is none."""
    if "sliding_window" in config.nulls:
        return spec
    window, types = config.count("sliding_window", 4096), {"full_attention": False, "sliding_attention": True}
    sliding = [slides(index) for index in range(spec.layers)]
    if (listed := config.values.get("layer_types")) is not None:
        if not isinstance(listed, list) or len(listed) != spec.layers or any(str(kind) not in types for kind in listed):
            raise config.error("layer_types", f"{' or '.join(types)} for each layer")
        sliding = [types[kind] for kind in listed]
    return replace(spec, attention=replace(spec.attention, windows=tuple(window if on else None for on in sliding)))
