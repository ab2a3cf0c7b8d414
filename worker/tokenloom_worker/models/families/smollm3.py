"""SmolLM3: Llama in which every fourth layer has no position encoding."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, mistral
from tokenloom_worker.models.spec import ModelSpec, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    config = config.with_defaults({"num_key_value_heads": 4, "max_position_embeddings": 32768})
    spec, period = llama.read_spec(config, theta=2e6), config.count("no_rope_layer_interval", 4)
    rotates = [(index + 1) % period > 0 for index in range(spec.layers)]
    if "no_rope_layers" in config:  # in spite of its name, a 1 is a layer that rotates
        rotates = list(map(bool, config.numbers("no_rope_layers", spec.layers)))
    if config.flag("use_sliding_window", False) and "sliding_window" in config:
        spec = mistral.with_windows(spec, config, slides=lambda index: not rotates[index])
    plain = [index for index in range(spec.layers) if not rotates[index]]
    spec = replace(spec, other_layers=dict.fromkeys(plain, replace(spec.usual_layer, rotary=None)))
    bias = config.flag("attention_bias", False)
    return spec, llama.tensor_names(config, bias, bias, config.flag("mlp_bias", False), tied=True)
