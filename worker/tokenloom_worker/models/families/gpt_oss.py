"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped activation."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, mistral
from tokenloom_worker.models.layers.experts import read_experts, with_experts
from tokenloom_worker.models.spec import MlpSpec, ModelSpec, TensorNames
from tokenloom_worker.ops.interface import SWIGLU_LIMIT, SWIGLU_SLOPE

_DEFAULTS = {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "max_position_embeddings": 131072}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    for key, value in (("swiglu_limit", SWIGLU_LIMIT), ("swiglu_alpha", SWIGLU_SLOPE)):
        if config.number(key, value) != value:
            raise config.error(key, f"{value}, the only one that the kernels have")
    scaling = {} if "rope_scaling" in config else {"rope_parameters": _YARN}
    config = config.with_defaults(_DEFAULTS | scaling | {"rms_norm_eps": 1e-5})
    spec = llama.read_spec(config, theta=150000.0)
    expert = MlpSpec(config.count("intermediate_size"), "clamped_swiglu", gated=True)
    experts = read_experts(config, expert, count=128, top_k=4)
    spec = replace(spec, attention=replace(spec.attention, sinks=True), mlp=experts)
    return mistral.with_windows(spec, config, slides=lambda index: index % 2 == 0), _tensor_names(config)


def _tensor_names(config: Config) -> TensorNames:
    bias, own = config.flag("attention_bias", True), "mlp.experts.{}"
    names, first = llama.tensor_names(config, bias, bias), [f"{own}.gate_proj", f"{own}.up_proj"]
    layer = with_experts(names.layer, "mlp.router", first, f"{own}.down_proj", stacked="mlp.experts")
    matrices = {name: replace(each, bias=True) for name, each in layer.matrices.items()}
    return replace(names, layer=replace(layer, matrices=matrices, interleaved_stacks=True))
