"""Qwen3-Next and Qwen3.5: three gated delta nets to each layer of gated attention, with an MLP or with experts."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, qwen2, qwen3_moe
from tokenloom_worker.models.layers.delta_net import DeltaNetSpec
from tokenloom_worker.models.layers.experts import read_experts
from tokenloom_worker.models.layers.recurrent import read_head_size, read_taps, with_recurrent_layers
from tokenloom_worker.models.spec import ModelSpec, Projection, TensorNames

_DENSE = {"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32}
_DENSE |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768}
_SPARSE = _DENSE | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
_NEXT = _SPARSE | {"vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48}
# A text model that was taken out of a multimodal checkpoint is saved under the names that it had there.
_PREFIXES = {"model.language_model.": "model.", "": ""}


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    config = config.with_defaults(_DENSE)
    return _with_delta_nets(_read_spec(config), config), _names(config, ["qkv", "z"], ["b", "a"])


def describe_moe(config: Config) -> tuple[ModelSpec, TensorNames]:
    config = config.with_defaults(_SPARSE).without("decoder_sparse_step", "mlp_only_layers", "norm_topk_prob")
    return _with_experts(config, _names(config, ["qkv", "z"], ["b", "a"]), count=256, top_k=8)


def describe_next(config: Config) -> tuple[ModelSpec, TensorNames]:
    config = config.with_defaults(_NEXT)
    return _with_experts(config, _names(config, ["qkvz"], ["ba"]), count=512, top_k=10)


def _read_spec(config: Config) -> ModelSpec:
    if not config.flag("attn_output_gate", True):
        raise config.unread({"attn_output_gate": False})
    spec = llama.read_spec(config, rotating=0.25)
    return replace(spec, attention=replace(spec.attention, gated=True), norm=replace(spec.norm, offset=1.0))


def _with_experts(config: Config, names: TensorNames, count: int, top_k: int) -> tuple[ModelSpec, TensorNames]:
    expert = replace(llama.read_mlp(config), width=config.count("moe_intermediate_size", 512))
    experts = read_experts(config, expert, count, top_k, config.flag("norm_topk_prob", True))
    spec, names = qwen3_moe.with_shared_and_routed(config, _read_spec(config), names, experts, shared_width=512)
    return _with_delta_nets(spec, config), names


def _with_delta_nets(spec: ModelSpec, config: Config) -> ModelSpec:
    heads, key_heads = config.count("linear_num_value_heads", 32), config.count("linear_num_key_heads", 16)
    if heads % key_heads:
        raise config.error("linear_num_value_heads", f"a multiple of linear_num_key_heads, {key_heads}")
    if config.activation("hidden_act", "silu") != "silu":
        raise config.error("hidden_act", "silu")
    key_size, value_size = (read_head_size(config, f"linear_{part}_head_dim", 128) for part in ("key", "value"))
    mixer = DeltaNetSpec(heads, key_heads, key_size, value_size, read_taps(config, "linear_conv_kernel_dim", 4))
    period = config.count("full_attention_interval", 4)
    return with_recurrent_layers(spec, config, mixer, ["linear_attention"], lambda index: (index + 1) % period == 0)


def _names(config: Config, inputs: list[str], controls: list[str]) -> TensorNames:
    names = qwen2.qwen3_names(config)
    matrices = {
        "delta_in": Projection([f"linear_attn.in_proj_{each}" for each in inputs]),
        "delta_controls": Projection([f"linear_attn.in_proj_{each}" for each in controls]),
        "delta_out": Projection(["linear_attn.out_proj"]),
    }
    return replace(names, layer=replace(names.layer, matrices=matrices), within=_PREFIXES)
