"""Translates a GGUF file's metadata into the config.json of a family.

What the metadata leaves out is read off the tensors: biases, tied heads, the widths of experts.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.errors import StartupError, quote
from tokenloom_worker.weights.containers.gguf_file import GgufTensor
from tokenloom_worker.weights.gguf.metadata import Metadata

Values = dict[str, Any]

_HALVES = {"F16": "float16", "BF16": "bfloat16"}
_SIGMOID = 2  # of expert_gating_func
_MOST_FREQUENCIES = 1024
# These go to every family that a file has them for. One that does not implement a key refuses it.
_NUMBERS = {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.clamp_kqv": "clip_qkv",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class _Model:
    """A file's keys for its architecture, and its tensors."""

    def __init__(self, metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> None:
        self.keys, self.tensors = metadata.under(metadata.text("general.architecture")), tensors
        self.layers = self.keys.count("block_count") - self.keys.count("nextn_predict_layers", 0, least=0)
        if not any(name.startswith(f"blk.{self.layers - 1}.") for name in tensors):
            raise StartupError(f"{metadata.file} says that it has {self.layers} layers, but lacks the last's tensors")
        self.hidden, self.heads = self.keys.count("embedding_length"), self.keys.count("attention.head_count")
        self.head_size = self.keys.count("attention.key_length", max(self.hidden // self.heads, 1))

    def layers_with(self, name: str) -> list[int]:
        return [index for index in range(self.layers) if f"blk.{index}.{name}" in self.tensors]

    def has(self, *names: str) -> bool:
        """Whether any layer has one of these tensors."""
        return any(map(self.layers_with, names))

    def inputs_of(self, module: str) -> int | None:
        """In the first layer that has it."""
        layers = self.layers_with(f"{module}.weight")
        return self.tensors[f"blk.{layers[0]}.{module}.weight"].shape[-1] if layers else None

    def by_layer(self, key: str, default: int) -> list[int]:
        listed = isinstance(self.keys.get(key), list)
        return self.keys.items(key, int, self.layers) if listed else [self.keys.count(key, default)] * self.layers

    def layer_types(self, name: str, kind: str) -> list[str]:
        """Layers that have this tensor are of this kind."""
        own = set(self.layers_with(name))
        return [kind if index in own else "full_attention" for index in range(self.layers)]

    def factors(self, name: str) -> list[float]:
        tensor = self.tensors.get(name)
        if not tensor or tensor.type != "F32" or tensor.count > _MOST_FREQUENCIES:
            raise StartupError(f"{self.keys.file} must have {name}, with a float32 for each rotary frequency")
        factors: list[float] = tensor.read(0, tensor.count).view(np.float32).tolist()
        return factors


@dataclass(frozen=True)
class Architecture:
    model_type: str  # unless a rule gives another
    rules: Sequence[Callable[[_Model], Values]] = ()  # what it has beyond `_common`
    paired: bool = False  # the converter puts rows i and i + size / 2 of each query and key side by side
    tiled: bool = False  # it sorts a delta net's value heads by their place within their key head


def find_architecture(metadata: Metadata) -> Architecture:
    if (name := metadata.text("general.architecture")) not in ARCHITECTURES:
        raise StartupError(
            f"{metadata.file} has the architecture {quote(name)}, which is not served from GGUF; give the model's "
            f"original checkpoint, or a file of one of {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]


def translate_config(metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> Values:
    architecture, model = find_architecture(metadata), _Model(metadata, tensors)
    if model.keys.get("pooling_type") or not model.keys.flag("attention.causal", True):
        raise StartupError(f"{metadata.file} is an embedding or reranking model; give its original checkpoint")
    if rotated := [key for key in metadata.values if ".hadamard." in key]:
        raise metadata.error(rotated[0], "absent, since weights under a Hadamard transform are not implemented")
    values = {"model_type": architecture.model_type} | _common(model)
    for rule in architecture.rules:
        values |= rule(model)
    return values


def _common(model: _Model) -> Values:
    """In Llama's spelling."""
    keys, norm = model.keys, "attention.layer_norm_rms_epsilon"
    if "token_embd.weight" not in model.tensors:
        raise StartupError(f"{keys.file} lacks the tensor token_embd.weight")
    eps = keys.number(norm if norm in keys else "attention.layer_norm_epsilon", None)
    values: dict[str, Any] = {
        "vocab_size": model.tensors["token_embd.weight"].shape[0],
        "hidden_size": model.hidden,
        "intermediate_size": model.inputs_of("ffn_down") or model.inputs_of("ffn_down_exps"),
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": max(model.by_layer("attention.head_count_kv", model.heads)) or 1,
        "head_dim": model.head_size,
        "max_position_embeddings": keys.count("context_length"),
        "rope_parameters": _rope(model, model.head_size),
        "attention_bias": model.has("attn_q.bias", "attn_qkv.bias", "attn_kv_a_mqa.bias"),
        "mlp_bias": model.has("ffn_down.bias"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "dtype": _dtype(model.tensors),
    }
    values |= dict.fromkeys(("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon"), eps)
    return values | {name: keys.number(key) for key, name in _NUMBERS.items() if keys.get(key)}


def _dtype(tensors: Mapping[str, GgufTensor]) -> str:
    """That of the largest 16-bit matrix, which so keeps its values."""
    if halves := [tensor for tensor in tensors.values() if tensor.type in _HALVES and len(tensor.shape) > 1]:
        return _HALVES[max(halves, key=lambda tensor: tensor.count).type]
    return "float32" if all(tensor.type == "F32" for tensor in tensors.values()) else "bfloat16"


def _rope(model: _Model, head_size: int) -> Values:
    keys, scaling = model.keys, model.keys.under("rope.scaling")
    turning = keys.count("rope.dimension_count", head_size, least=0)
    rope: Values = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 1e4)}
    rope["partial_rotary_factor"] = 1.0 if turning == head_size else (turning + 0.5) / head_size  # it is rounded down
    kind, factor = scaling.text("type", "linear"), scaling.number("factor", keys.number("rope.scale_linear", 1)) or 1
    trained = scaling.count("original_context_length", 0, least=0) or keys.count("context_length")
    if "rope_freqs.weight" in model.tensors:
        if kind != "none" and factor != 1:
            raise scaling.error("factor", "1, since the tensor rope_freqs scales the rotation already")
        return rope | {"rope_type": "divisors", "divisors": model.factors("rope_freqs.weight")}
    if "rope_factors_long.weight" in model.tensors or kind == "longrope":
        rope |= {f"{each}_factor": model.factors(f"rope_factors_{each}.weight") for each in ("short", "long")}
        rope |= {"rope_type": "longrope", "attention_factor": scaling.number("attn_factor", 1)}
    elif kind == "yarn":
        rope |= {"rope_type": "yarn", "factor": factor, "attn_factor": scaling.number("attn_factor", 1)}
        rope |= {key: scaling.number(f"yarn_{key}") for key in ("beta_fast", "beta_slow") if scaling.get(f"yarn_{key}")}
        rope["truncate"] = scaling.flag("yarn_truncate", keys.prefix != "gpt-oss.")
    elif kind == "linear" and factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    elif kind not in ("linear", "none"):
        raise scaling.error("type", "one of none, linear, yarn, longrope")
    return rope | {"original_max_position_embeddings": trained}


def _window(model: _Model) -> Values:
    return {"sliding_window": model.keys.count("attention.sliding_window", 0, least=0) or None}


def _windows(period: int) -> Callable[[_Model], Values]:
    """The last layer of each period has full attention, unless the file has a pattern."""

    def rule(model: _Model) -> Values:
        key, window = "attention.sliding_window_pattern", _window(model)
        if isinstance(model.keys.get(key), list):
            slides = model.keys.items(key, bool, model.layers)
        else:
            slides = [(index + 1) % model.keys.count(key, period) > 0 for index in range(model.layers)]
        kinds = ["sliding_attention" if on and window["sliding_window"] else "full_attention" for on in slides]
        return window | {"layer_types": kinds}

    return rule


def _rope_by_window(model: _Model, theta: float) -> Values:
    """Layers with a window are never scaled."""
    local = {"rope_type": "default", "rope_theta": model.keys.number("rope.freq_base_swa", theta)}
    return {"rope_parameters": {"full_attention": _rope(model, model.head_size), "sliding_attention": local}}


def _experts(model: _Model) -> Values:
    if not (routed := model.layers_with("ffn_gate_inp.weight")):
        return {"num_local_experts": 0}
    return {
        "num_local_experts": model.keys.count("expert_count"),
        "num_experts_per_tok": model.keys.count("expert_used_count"),
        "moe_intermediate_size": model.inputs_of("ffn_down_exps"),
        "shared_expert_intermediate_size": model.inputs_of("ffn_down_shexp"),
        "mlp_only_layers": sorted(set(range(model.layers)) - set(routed)),
    }


def _renormalized(model: _Model) -> Values:
    return {"norm_topk_prob": model.keys.flag("expert_weights_norm", True)}


def _grouped_routing(model: _Model) -> Values:
    keys, routed = model.keys, model.layers_with("ffn_gate_inp.weight")
    if not model.has("exp_probs_b.bias") or keys.get("expert_gating_func", _SIGMOID) != _SIGMOID:
        raise StartupError(f"{keys.file} does not route by sigmoids as DeepSeek V3 does, so it is not served from GGUF")
    return {
        "n_routed_experts": keys.count("expert_count"),
        "n_shared_experts": (model.inputs_of("ffn_down_shexp") or 0) // (model.inputs_of("ffn_down_exps") or 1),
        "first_k_dense_replace": min(routed, default=0),
        "n_group": keys.count("expert_group_count", 1, least=0) or 1,
        "topk_group": keys.count("expert_group_used_count", 1, least=0) or 1,
        "routed_scaling_factor": keys.number("expert_weights_scale", 1) or 1,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "use_qk_norm": model.has("attn_q_norm.weight"),
    }


def _latents(model: _Model) -> Values:
    keys, turning = model.keys, model.keys.count("rope.dimension_count")
    suffix = "_mla" if "attention.key_length_mla" in keys else ""  # early files have only the plain keys
    rope = _rope(model, turning)
    if rope["rope_type"] == "yarn" and (strength := keys.number("rope.scaling.yarn_log_multiplier", 0) * 10):
        rope |= {"mscale": strength, "mscale_all_dim": strength}
    return {
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "q_lora_rank": model.inputs_of("attn_q_b"),
        "qk_rope_head_dim": turning,
        "qk_nope_head_dim": keys.count(f"attention.key_length{suffix}") - turning,
        "v_head_dim": keys.count(f"attention.value_length{suffix}"),
        "rope_parameters": rope,
        "llama_4_scaling": keys.number("attention.temperature_scale", 0),
    }


def _llama(model: _Model) -> Values:
    if model.has("ffn_gate_inp.weight"):
        return {"model_type": "mixtral"} | _experts(model) | _window(model)
    return {"model_type": "mistral"} | _window(model) if model.keys.get("attention.sliding_window") else {}


def _mistral3(model: _Model) -> Values:
    rope = _rope(model, model.head_size)
    if rope["rope_type"] == "yarn" and (strength := model.keys.number("rope.scaling.yarn_log_multiplier", 0)):
        rope |= {"mscale": 1.0, "mscale_all_dim": strength}
    if not (gain := model.keys.number("attention.temperature_scale", 0)):
        return {"rope_parameters": rope}
    return {"model_type": "ministral3", "rope_parameters": rope | {"llama_4_scaling_beta": gain}}


def _smollm3(model: _Model) -> Values:
    key = "attention.rope_pattern"
    return {"no_rope_layers": list(map(int, model.keys.items(key, bool, model.layers)))} if key in model.keys else {}


def _gemma(layers_of_27b: int) -> Callable[[_Model], Values]:
    """No key has the scale of its scores. Only the largest model's is not that of its head size."""

    def rule(model: _Model) -> Values:
        size = model.hidden // model.heads if model.layers == layers_of_27b else model.head_size
        return {"query_pre_attn_scalar": size}

    return rule


def _gemma4(model: _Model) -> Values:
    keys, kinds = model.keys, _windows(6)(model)["layer_types"]
    sizes = {"full_attention": model.head_size, "sliding_attention": keys.count("attention.key_length_swa")}
    layers = zip(kinds, model.by_layer("attention.head_count_kv", model.heads), strict=True)
    by_layer = [{"head_dim": sizes[kind], "num_key_value_heads": heads} for kind, heads in layers]
    return _rope_by_window(model, 1e4) | {
        "per_layer_config": {str(index): each for index, each in enumerate(by_layer)},
        "attention_k_eq_v": bool({*model.layers_with("attn_k.weight")} - {*model.layers_with("attn_v.weight")}),
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0, least=0),
        "use_double_wide_mlp": len(set(model.by_layer("feed_forward_length", 1))) > 1,
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": model.tensors["token_embd.weight"].shape[0],
        "enable_moe_block": model.has("ffn_gate_inp.weight"),
        "num_experts": keys.get("expert_count"),
        "top_k_experts": keys.get("expert_used_count"),
    }


def _granite(model: _Model) -> Values:
    """The converter names Granite 4 by the layers that it has, and here that is the family with all of them."""
    keys, routed, shared = model.keys, model.inputs_of("ffn_down_exps"), model.inputs_of("ffn_down_shexp")
    values: Values = {"attention_multiplier": keys.number("attention.scale", 0) or model.head_size**-0.5}
    rotates, recurrent = keys.flag("rope.scaling.finetuned", True), model.has("ssm_in.weight")
    if rotates and not recurrent and not shared:
        return values | {"model_type": "granitemoe" if routed else "granite"}
    values |= {"model_type": "granitemoehybrid", "position_embedding_type": "rope" if rotates else "nope"}
    values["layer_types"] = model.layer_types("ssm_in.weight", "mamba")
    values["shared_intermediate_size"] = shared or model.inputs_of("ffn_down")
    if not recurrent:
        return values
    names = {"n_heads": "time_step_rank", "n_groups": "group_count", "d_state": "state_size", "d_conv": "conv_kernel"}
    values |= {f"mamba_{name}": keys.count(f"ssm.{key}") for name, key in names.items()}
    values |= {"mamba_conv_bias": model.has("ssm_conv1d.bias"), "mamba_proj_bias": model.has("ssm_in.bias")}
    return values | {"mamba_expand": keys.count("ssm.inner_size") // model.hidden}


def _delta_nets(model: _Model) -> Values:
    keys = model.keys.under("ssm")
    return {
        "layer_types": model.layer_types("ssm_out.weight", "linear_attention"),
        "linear_conv_kernel_dim": keys.count("conv_kernel"),
        "linear_num_key_heads": keys.count("group_count"),
        "linear_num_value_heads": keys.count("time_step_rank"),
        "linear_key_head_dim": keys.count("state_size"),
        "linear_value_head_dim": keys.count("inner_size") // keys.count("time_step_rank"),
    }


def _lfm2(model: _Model) -> Values:
    if model.keys.get("attention.sliding_window"):
        raise model.keys.error("attention.sliding_window", "absent, since this family has no window")
    return {
        "layer_types": model.layer_types("shortconv.conv.weight", "conv"),
        "conv_L_cache": model.keys.count("shortconv.l_cache"),
        "conv_bias": model.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _olmo(model: _Model) -> Values:
    if not model.keys.get("attention.sliding_window"):
        return {}
    theta = model.keys.number("rope.freq_base", 1e4)
    return {"model_type": "olmo3"} | _windows(4)(model) | _rope_by_window(model, theta)


def _phi3(model: _Model) -> Values:
    key = "original_max_position_embeddings"  # which this family takes from outside the rotary settings
    return {key: _rope(model, model.head_size).get(key)}


def _glm4(model: _Model) -> Values:
    if "rope.dimension_sections" in model.keys:
        raise model.keys.error("rope.dimension_sections", "absent, since GLM-4V is not served from GGUF")
    return {}


def _chatglm(model: _Model) -> Values:
    if model.keys.count("rope.dimension_count") != model.head_size // 2:
        raise model.keys.error("rope.dimension_count", f"half of the head size, {model.head_size}")
    common = _common(model)
    names = {"num_layers": "num_hidden_layers", "padded_vocab_size": "vocab_size", "kv_channels": "head_dim"}
    names |= {"ffn_hidden_size": "intermediate_size", "seq_length": "max_position_embeddings"}
    names |= {"multi_query_group_num": "num_key_value_heads", "add_qkv_bias": "attention_bias"}
    names |= {"layernorm_epsilon": "rms_norm_eps"}
    rope = {"rope_ratio": model.keys.number("rope.freq_base", 1e4) / 1e4, "rope_ratio_divides_positions": False}
    return {name: common[key] for name, key in names.items()} | rope | {"multi_query_attention": True}


def _qwen(model: _Model) -> Values:
    values = {"intermediate_size": 2 * (model.inputs_of("ffn_down") or 0), "kv_channels": model.head_size}
    return values | {"seq_length": model.keys.count("context_length"), "use_dynamic_ntk": False, "use_logn_attn": False}


def _baichuan(model: _Model) -> Values:
    """The published 13B models, which have 40 layers, use ALiBi. Baichuan 2 has the larger vocabulary."""
    return {"alibi": model.layers == 40, "norm_head": model.tensors["token_embd.weight"].shape[0] >= 125696}


def _gpt2_names(model: _Model) -> Values:
    context = model.keys.count("context_length")
    sizes = {
        "n_embd": model.hidden,
        "n_head": model.heads,
        "n_layer": model.layers,
        "n_inner": model.inputs_of("ffn_down"),
    }
    return sizes | {"n_positions": context, "seq_length": context}


def _falcon(model: _Model) -> Values:
    return {
        "new_decoder_architecture": True,  # of which the first layout is the case with one KV head and one norm
        "num_kv_heads": model.keys.count("attention.head_count_kv", 1),
        "num_ln_in_parallel_attn": 1 + model.has("attn_norm_2.weight"),
        "ffn_hidden_size": model.inputs_of("ffn_down"),
    }


def _neox(model: _Model) -> Values:
    return {"use_parallel_residual": model.keys.flag("use_parallel_residual", True)}


def _stablelm(model: _Model) -> Values:
    values = {
        "use_qkv_bias": model.has("attn_q.bias", "attn_qkv.bias"),
        "qk_layernorm": model.has("attn_q_norm.weight"),
    }
    return values | {"use_parallel_residual": not model.has("ffn_norm.weight")}


# By general.architecture.
ARCHITECTURES = {
    "baichuan": Architecture("baichuan", [_baichuan], paired=True),
    "bloom": Architecture("bloom", [_gpt2_names]),
    "chatglm": Architecture("chatglm", [_chatglm]),
    "deepseek2": Architecture("deepseek_v3", [_experts, _grouped_routing, _latents]),
    "falcon": Architecture("falcon", [_falcon]),
    "gemma2": Architecture("gemma2", [_windows(2), _gemma(46)]),
    "gemma3": Architecture("gemma3_text", [_windows(6), _gemma(62), lambda model: _rope_by_window(model, 1e4)]),
    "gemma4": Architecture("gemma4_text", [_windows(6), _experts, _gemma4]),
    "glm4": Architecture("glm4", [_glm4]),
    "glm4moe": Architecture("glm4_moe", [_experts, _grouped_routing]),
    "gpt-oss": Architecture("gpt_oss", [_windows(2), _experts]),
    "gpt2": Architecture("gpt2", [_gpt2_names]),
    "gptneox": Architecture("gpt_neox", [_neox]),
    "granite": Architecture("granite", [_experts, _granite], paired=True),
    "granitehybrid": Architecture("granitemoehybrid", [_experts, _granite], paired=True),
    "granitemoe": Architecture("granitemoe", [_experts, _granite], paired=True),
    "internlm2": Architecture("internlm2", paired=True),
    "lfm2": Architecture("lfm2", [_lfm2]),
    "llama": Architecture("llama", [_llama], paired=True),
    "mistral3": Architecture("llama", [_mistral3], paired=True),
    "olmo2": Architecture("olmo2", [_olmo]),
    "phi3": Architecture("phi3", [_window, _phi3]),
    "qwen": Architecture("qwen", [_qwen]),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", [_experts]),
    "qwen2vl": Architecture("qwen2"),  # for text, rotation on several axes is the usual one
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", [_delta_nets], tiled=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", [_delta_nets, _experts], tiled=True),
    "qwen3moe": Architecture("qwen3_moe", [_experts, _renormalized]),
    "qwen3next": Architecture("qwen3_next", [_delta_nets, _experts, _renormalized]),
    "qwen3vl": Architecture("qwen3"),
    "qwen3vlmoe": Architecture("qwen3_moe", [_experts, _renormalized]),
    "smollm3": Architecture("smollm3", [_smollm3], paired=True),
    "stablelm": Architecture("stablelm", [_stablelm]),
    "starcoder": Architecture("gpt_bigcode", [_gpt2_names]),
    "xverse": Architecture("xverse", paired=True),
}
