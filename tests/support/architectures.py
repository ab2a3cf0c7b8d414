"""A tiny checkpoint of every architecture and layout, each with an independent oracle.

Where transformers has no class, a model of one that it has is rewritten in the family's own names and layout.
"""

import json
import math
import re
from functools import partial
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from tests.support import chatglm1
from tests.support.checkpoints import VOCAB_SIZE, edit_json, edit_tensors, load_oracle, save_tiny

WIDE = {"hidden_size": 96, "intermediate_size": 136, "num_hidden_layers": 2, "max_position_embeddings": 512}
GROUPED = WIDE | {"num_attention_heads": 6, "num_key_value_heads": 2, "pad_token_id": None}
UNGROUPED = GROUPED | {"num_key_value_heads": 6}
SIZES = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
GPT = {"n_embd": 128, "n_head": 8, "n_layer": 2, "n_positions": 512}
OPT = SIZES | {"ffn_dim": 136, "max_position_embeddings": 512, "word_embed_proj_dim": 96}
GEMMA = GROUPED | {"head_dim": 24, "sliding_window": 20, "query_pre_attn_scalar": 9}
LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA_3 = GEMMA | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": LINEAR | {"rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300},
    },
}
STEPPED_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}
STEPPED_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
QWEN_EXPERTS = GROUPED | {"head_dim": 24, "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA_4 = GROUPED | {"head_dim": 16, "global_head_dim": 40, "sliding_window": 20, "final_logit_softcapping": 4.0}
GEMMA_4_SHARING = GEMMA_4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
GEMMA_4_FROM_KEYS = GEMMA_4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "layer_types": [SLIDING, FULL],
}
GEMMA_4_EXPERTS = GEMMA_4_FROM_KEYS | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
GEMMA_4_EXPERTS |= {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 40}
GPT_OSS = GROUPED | {"head_dim": 24, "sliding_window": 20, "num_local_experts": 5, "num_experts_per_tok": 3}
MULTIPLIERS = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 2}
ROUTED = {"num_hidden_layers": 3, "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
ROUTED |= {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "n_shared_experts": 2}
LATENT = WIDE | ROUTED | {"num_attention_heads": 5, "num_key_value_heads": 5, "kv_lora_rank": 76, "q_lora_rank": 44}
LATENT |= {"qk_nope_head_dim": 20, "qk_rope_head_dim": 12, "v_head_dim": 28}
DEEPSEEK_YARN = {"factor": 16.0, "original_max_position_embeddings": 32, "mscale": 1.0, "mscale_all_dim": 0.7}
DELTA_NETS = GROUPED | {"head_dim": 24, "num_hidden_layers": 3, "full_attention_interval": 2}
DELTA_NETS |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA_NETS |= {"linear_key_head_dim": 21, "linear_value_head_dim": 37}
SPARSE_DELTA_NETS = QWEN_EXPERTS | DELTA_NETS | {"shared_expert_intermediate_size": 52}
MAMBA = GROUPED | MULTIPLIERS | {"num_hidden_layers": 3, "shared_intermediate_size": 52, "mamba_chunk_size": 32}
MAMBA |= {"layer_types": ["mamba", "attention", "mamba"], "mamba_n_heads": 4, "mamba_d_state": 19}
CONVOLUTIONS = GROUPED | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 11}
FALCON = SIZES | {"max_position_embeddings": 512}


def native(family, config=None, drop=(), **options):
    """Saved by transformers, perhaps with its config.json then spelled another way."""

    def save(folder):
        oracle = load_oracle(save_tiny(folder, family, **options))
        edit_json(folder / "config.json", drop=drop, **config or {})
        return oracle

    return save


def rewritten(family, options, config, fused=None, renamed=(), prepare=lambda oracle: oracle):
    """`fused` is a module name, and a function of the query, key and value tensors."""

    def rewrite(tensors):
        for name in [name for name in tensors if fused and "q_proj" in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{kind}_proj")) for kind in "qkv"]
            tensors[name.replace("q_proj", fused[0])] = fused[1](*parts)
        for old, new in renamed:
            tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
        return tensors

    def save(folder):
        oracle = prepare(load_oracle(save_tiny(folder, family, **options)))
        edit_tensors(folder, rewrite)
        (folder / "config.json").write_text(json.dumps({"vocab_size": VOCAB_SIZE, "eos_token_id": 1} | config))
        return oracle

    return save


def stacked(*parts):
    return torch.cat(parts)


def grouped(*parts, groups):
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


def unit_head(oracle):
    oracle.lm_head.weight.data /= oracle.lm_head.weight.data.norm(dim=1, keepdim=True)
    return oracle


def with_alibi(oracle):
    """Position 0 turns nothing. These are the slopes of six heads."""
    slopes = 2 ** -torch.tensor([2.0, 4, 6, 8, 1, 3])

    def call(ids):
        distance = torch.arange(ids.shape[1]) - torch.arange(ids.shape[1])[:, None]
        mask = (slopes[:, None, None] * distance).masked_fill(distance > 0, -math.inf)
        return oracle(ids, position_ids=torch.zeros_like(ids), attention_mask=mask[None])

    return call


def at_positions(scale):
    return lambda oracle: lambda ids: oracle(ids, position_ids=torch.arange(ids.shape[1])[None] * scale)


def baichuan(prepare=lambda oracle: oracle, **config):
    base = WIDE | {"model_type": "baichuan", "num_attention_heads": 6, "architectures": ["BaichuanForCausalLM"]}
    return rewritten("llama", UNGROUPED, base | config, ("W_pack", stacked), prepare=prepare)


def chatglm(theta=10000, prepare=lambda oracle: oracle, kv_heads=2, **config):
    rope = {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": 0.5}
    options = GROUPED | {"head_dim": 16, "num_key_value_heads": kv_heads, "rms_norm_eps": 1e-5, "rope_parameters": rope}
    base = {"model_type": "chatglm", "hidden_size": 96, "num_layers": 2, "ffn_hidden_size": 136, "kv_channels": 16}
    base |= {"num_attention_heads": 6, "padded_vocab_size": VOCAB_SIZE, "seq_length": 512, "add_qkv_bias": True}
    base |= {"multi_query_attention": kv_heads < 6, "multi_query_group_num": 2}
    names = {"model.embed_tokens": "transformer.embedding.word_embeddings", "model.norm": "model.final_layernorm"}
    names |= {r"^model\.": "transformer.encoder.", "self_attn": "self_attention", "o_proj": "dense"}
    names |= {"gate_up_proj": "dense_h_to_4h", "down_proj": "dense_4h_to_h", "lm_head": "transformer.output_layer"}
    layout = stacked if kv_heads < 6 else partial(grouped, groups=6)
    return rewritten("glm", options, base | config, ("query_key_value", layout), names.items(), prepare)


def internlm2(**config):
    names = {"embed_tokens": "tok_embeddings", "input_layernorm": "attention_norm", "self_attn": "attention"}
    names |= {"o_proj": "wo", "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward", "lm_head": "output"}
    names |= {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    options, fused = GROUPED | {"rope_parameters": {"rope_theta": 1e6}}, ("wqkv", partial(grouped, groups=2))
    return rewritten("llama", options, GROUPED | {"rope_theta": 1000000, "bias": False} | config, fused, names.items())


def qwen(**config):
    names = {"model.embed_tokens": "model.wte", "model.norm": "model.ln_f", "model.layers": "model.h"}
    names |= {r"^model\.": "transformer.", "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2"}
    names |= {"self_attn": "attn", "o_proj|down_proj": "c_proj", "gate_proj": "w2", "up_proj": "w1"}
    base = SIZES | {"model_type": "qwen", "intermediate_size": 272, "kv_channels": 16, "seq_length": 256}
    return rewritten(
        "qwen2", UNGROUPED, base | {"max_position_embeddings": 512} | config, ("c_attn", stacked), names.items()
    )


def first_chatglm(folder):
    save_tiny(folder, "llama")  # for its tokenizer
    tensors = chatglm1.random_weights()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(chatglm1.CONFIG))
    return lambda ids: SimpleNamespace(logits=chatglm1.logits(tensors, ids[0].tolist())[None])


OLD_FALCON = {"drop": ["num_hidden_layers", "num_attention_heads", "new_decoder_architecture", "num_kv_heads"]}
FAMILIES = {
    "llama": native("llama"),
    "gpt2": native("gpt2"),
    "gpt_neox": native("gpt_neox"),
    "mistral": native("mistral", **GROUPED, sliding_window=20),
    "mistral with no window": native("mistral", **GROUPED, sliding_window=None, head_dim=24),
    "qwen2": native("qwen2", **GROUPED, tie_word_embeddings=True),
    "qwen2 with an unused window": native("qwen2", {"sliding_window": 9}, ["layer_types"], **GROUPED),
    "qwen2 with a late window": native(
        "qwen2", drop=["layer_types"], **GROUPED, use_sliding_window=True, sliding_window=9, max_window_layers=1
    ),
    "qwen3": native("qwen3", **GROUPED, head_dim=24),
    "qwen3 with biases and layer types": native(
        "qwen3",
        **GROUPED,
        head_dim=8,
        attention_bias=True,
        use_sliding_window=True,
        sliding_window=70,
        layer_types=["sliding_attention", "full_attention"],
    ),
    "opt": native("opt", **OPT),
    "opt 350m": native("opt", **OPT | {"word_embed_proj_dim": 40}, do_layer_norm_before=False),
    "opt with nothing spare": native(
        "opt", **OPT, enable_bias=False, layer_norm_elementwise_affine=False, _remove_final_layer_norm=True
    ),
    "stablelm": native("stablelm", **GROUPED),
    "stablelm 2": native("stablelm", **GROUPED, use_qkv_bias=True, qk_layernorm=True, use_parallel_residual=True),
    "stablelm_epoch": native(
        "stablelm",
        {"model_type": "stablelm_epoch", "rope_pct": 0.5, "norm_eps": 0.1},
        ["rope_parameters", "partial_rotary_factor", "layer_norm_eps"],
        **GROUPED,
        partial_rotary_factor=0.5,
        layer_norm_eps=0.1,
    ),
    "bloom": native("bloom", **SIZES),
    "bloom with normed residuals": native(
        "bloom",
        {"n_embed": 96, "num_attention_heads": 6},
        ["hidden_size", "n_head"],
        **SIZES,
        apply_residual_connection_post_layernorm=True,
    ),
    "falcon 7b": native("falcon", **FALCON),
    "falcon 7b with odd heads": native("falcon", **FALCON | {"num_attention_heads": 3}),
    "falcon 40b": native("falcon", **FALCON, new_decoder_architecture=True, num_kv_heads=2),
    "falcon 11b": native("falcon", **FALCON, new_decoder_architecture=True, num_kv_heads=2, num_ln_in_parallel_attn=1),
    "falcon rw": native("falcon", **FALCON, multi_query=False, parallel_attn=False, alibi=True, bias=True),
    "RefinedWebModel": native(
        "falcon", {"model_type": "RefinedWebModel", "n_layer": 2, "n_head": 6}, **OLD_FALCON, **FALCON
    ),
    "RefinedWeb": native(
        "falcon",
        {"model_type": "RefinedWeb", "n_layer": 2, "n_head": 6, "n_head_kv": 2},
        **OLD_FALCON,
        **FALCON,
        new_decoder_architecture=True,
        num_kv_heads=2,
    ),
    "starcoder": native("gpt_bigcode", **GPT),
    "gpt_bigcode with every head": native("gpt_bigcode", **GPT, multi_query=False),
    "moss": native("codegen", {"model_type": "moss", "wbits": 32}, **GPT, rotary_dim=8),
    "chatglm1": first_chatglm,
    "chatglm2": chatglm(),
    "chatglm2 32k": chatglm(prepare=at_positions(1 / 16), rope_ratio=16, seq_length=32768),
    "chatglm3 32k": chatglm(theta=500000, rope_ratio=50, seq_length=32768),
    "chatglm2 with every head": chatglm(kv_heads=6),
    "baichuan 7b": baichuan(architectures=["BaiChuanForCausalLM"]),
    "baichuan 13b": baichuan(
        with_alibi, alibi=True, norm_head=False, model_max_length=512, max_position_embeddings=None
    ),
    "baichuan2 7b": baichuan(unit_head, alibi=False, norm_head=True),
    "baichuan2 13b": baichuan(lambda oracle: with_alibi(unit_head(oracle)), alibi=True, norm_head=True),
    "internlm": rewritten(
        "llama",
        UNGROUPED | {"attention_bias": True, "rope_parameters": {"rope_theta": 500}},
        UNGROUPED | {"model_type": "internlm", "rotary": {"base": 500, "type": "dynamic"}},
    ),
    "internlm2": internlm2(model_type="internlm2", rope_scaling={"type": "dynamic", "factor": 2.0}),
    "early internlm2": internlm2(model_type="internlm", architectures=["InternLM2ForCausalLM"]),
    "aquila": rewritten("llama", GROUPED, GROUPED | {"model_type": "aquila"}),
    "xverse": rewritten("llama", UNGROUPED, WIDE | {"model_type": "xverse", "num_attention_heads": 6}),
    "qwen": qwen(),
    "the first qwen": qwen(
        **dict.fromkeys([*SIZES, "intermediate_size"]), n_embd=96, n_head=6, n_layer=2, ffn_hidden_size=272
    ),
    "gemma2": native("gemma2", **GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=4.0),
    "gemma3": native("gemma3_text", **GEMMA_3),
    "gemma3 as first published": native(
        "gemma3_text",
        {"rope_theta": 5e5, "rope_local_base_freq": 300, "rope_scaling": LINEAR, "sliding_window_pattern": 3},
        ["rope_parameters", "layer_types"],
        **GEMMA_3,
    ),
    "gemma4 with shared KV": native("gemma4_text", **GEMMA_4_SHARING),
    "gemma4 with experts, as published": native(
        "gemma4_text", {"global_head_dim": 40, "num_global_key_value_heads": 1}, ["per_layer_config"], **GEMMA_4_EXPERTS
    ),
    "gemma4_unified": native("gemma4_unified_text", **GEMMA_4_FROM_KEYS, attention_bias=True),
    "granite": native("granite", **GROUPED, **MULTIPLIERS, attention_bias=True, mlp_bias=True),
    "smollm3": native("smollm3", **GROUPED, no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=20),
    "phi3": native("phi3", **GROUPED, partial_rotary_factor=0.75, sliding_window=20),
    "olmo2": native("olmo2", **GROUPED | {"num_key_value_heads": 1}),
    "olmo3": native("olmo3", **GEMMA_3 | {"head_dim": 16, "query_pre_attn_scalar": None}),
    "glm4": native("glm4", **GROUPED, head_dim=24),
    "ministral": native(
        "ministral", **GROUPED, head_dim=24, sliding_window=20, layer_types=["full_attention", "sliding_attention"]
    ),
    "ministral3": native("ministral3", **GROUPED, head_dim=24, rope_parameters=STEPPED_YARN),
    "mixtral": native("mixtral", **GROUPED, num_local_experts=4, sliding_window=30),
    "qwen2_moe": native("qwen2_moe", **QWEN_EXPERTS, shared_expert_intermediate_size=52),
    "qwen3_moe": native("qwen3_moe", **QWEN_EXPERTS, norm_topk_prob=True),
    "qwen3_moe with a plain layer": native("qwen3_moe", **QWEN_EXPERTS, mlp_only_layers=[0]),
    "gpt_oss": native("gpt_oss", **GPT_OSS),
    "glm4_moe": native("glm4_moe", **GROUPED | ROUTED, head_dim=24, use_qk_norm=True, attention_bias=True),
    "deepseek_v3": native("deepseek_v3", **LATENT, attention_bias=True, rope_interleave=False, rms_norm_eps=0.01),
    "kimi_k2": native(
        "deepseek_v3",
        {"model_type": "kimi_k2", "rope_theta": 5e4, "rope_scaling": DEEPSEEK_YARN | {"type": "yarn"}}
        | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
        ["rope_parameters", "rope_interleave", "head_dim", "qk_head_dim"],
        **LATENT | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "norm_topk_prob": False},
        rope_parameters=DEEPSEEK_YARN | {"rope_type": "yarn", "rope_theta": 5e4},
    ),
    "glm4_moe_lite": native("glm4_moe_lite", **LATENT, mlp_layer_types=["sparse", "dense", "sparse"]),
    "granitemoe": native("granitemoe", **GROUPED, **MULTIPLIERS, num_local_experts=5, tie_word_embeddings=True),
    "qwen3_5": native("qwen3_5_text", **DELTA_NETS, attention_bias=True),
    "qwen3_5_moe": native("qwen3_5_moe_text", **SPARSE_DELTA_NETS, linear_conv_kernel_dim=3),
    "qwen3_next": native("qwen3_next", **SPARSE_DELTA_NETS, mlp_only_layers=[0], norm_topk_prob=False),
    "qwen3_next with one key": native(
        "qwen3_next", {"full_attention_interval": 2}, ["layer_types"], **SPARSE_DELTA_NETS | {"linear_num_key_heads": 1}
    ),
    "granitemoehybrid": native(
        "granitemoehybrid",
        {"layer_types": MAMBA["layer_types"], "position_embedding_type": "nope"},
        **MAMBA,
        num_local_experts=5,
    ),
    "granitemoehybrid without experts": native(
        "granitemoehybrid",
        **MAMBA | {"mamba_n_groups": 2, "mamba_proj_bias": True, "time_step_limit": (0.3, 1.5)},
        num_local_experts=0,
        position_embedding_type="rope",
    ),
    "lfm2": native("lfm2", **CONVOLUTIONS, conv_bias=True, block_ffn_dim_multiplier=1.3, tie_word_embeddings=False),
    "lfm2 as first published": native(
        "lfm2",
        {"block_ff_dim": 136, "rope_theta": 1e6},
        ["intermediate_size", "layer_types", "rope_parameters", "tie_word_embeddings"],
        **CONVOLUTIONS,
    ),
}
MODULES = {
    "gemma": native("gemma", **GROUPED, head_dim=24),
    "vaultgemma": native("vaultgemma", **GEMMA, attn_logit_softcapping=2.0),
    "phi": native("phi", **GROUPED),
    "phimoe": native("phimoe", **GROUPED, num_local_experts=4),
}
ARCHITECTURES = FAMILIES | MODULES
# transformers rounds this one's ALiBi to bfloat16.
TOLERANCES = {"falcon rw": 0.05}


def prompts_for(name, prompts):
    if name != "chatglm1":
        return prompts
    plain = [[token for token in prompt if token < chatglm1.MASK] for prompt in prompts]
    *others, last = plain
    return [[*each, chatglm1.GMASK, chatglm1.SOP] for each in others] + [
        [*last[:9], chatglm1.MASK, *last[9:], chatglm1.SOP, 5]
    ]
