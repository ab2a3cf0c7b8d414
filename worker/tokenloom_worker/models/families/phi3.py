"""Phi-3 and Phi-4: Llama with fused matrices."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, mistral
from tokenloom_worker.models.spec import ModelSpec, Projection, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    lengths = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    config = config.with_defaults(lengths | {"rms_norm_eps": 1e-5})
    for key in ("rope_scaling", "rope_parameters"):
        if (scaling := config.section(key)).get("rope_type", scaling.get("type")) in ("su", "yarn"):  # its first names
            config = Config(config.values | {key: scaling | {"rope_type": "longrope"}})
    spec, names = llama.read_spec(config), llama.tensor_names(config)
    spec = mistral.with_windows(spec, config) if "sliding_window" in config else spec
    layer = replace(names.layer, qkv=Projection(["self_attn.qkv_proj"]), mlp_in=Projection(["mlp.gate_up_proj"]))
    return spec, replace(names, layer=layer)
