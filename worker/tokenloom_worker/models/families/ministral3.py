"""Ministral 3: Mistral whose queries grow with each multiple of the trained length."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, mistral
from tokenloom_worker.models.spec import ModelSpec, TensorNames

_DEFAULTS = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5}


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    key = "rope_scaling" if config.section("rope_scaling") else "rope_parameters"
    rope = config.within(key)
    gain = (rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings"))
    config = Config(config.values | {key: rope.without("llama_4_scaling_beta").values}).with_defaults(_DEFAULTS)
    spec = llama.read_spec(config)
    spec = mistral.with_windows(spec, config) if "sliding_window" in config else spec
    return replace(spec, attention=replace(spec.attention, stepped_gain=gain)), llama.tensor_names(config)
