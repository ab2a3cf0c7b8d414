"""Gemma 2 and the text model of Gemma 3: norms on both sides of each block, and windows in most layers."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, mistral
from tokenloom_worker.models.rotary import read_rotary, with_rotary_by_window
from tokenloom_worker.models.spec import AttentionSpec, MlpSpec, ModelSpec, NormSpec, TensorNames


def describe_2(config: Config) -> tuple[ModelSpec, TensorNames]:
    spec, names = describe_block(config, vocab_size=256000, positions=8192, period=2, logit_cap=30.0)
    attention = replace(spec.attention, cap=_cap(config, "attn_logit_softcapping", 50.0))
    return replace(spec, attention=attention, rotary=read_rotary(config, attention.head_size)), names


def describe_3(config: Config) -> tuple[ModelSpec, TensorNames]:
    if "attn_logit_softcapping" in config:
        raise config.error("attn_logit_softcapping", "null, since Gemma 3 normalizes its queries and keys instead")
    period = config.count("sliding_window_pattern", 6)
    causal = config.without("use_bidirectional_attention")
    spec, names = describe_block(causal, vocab_size=262208, positions=131072, period=period, logit_cap=0.0)
    if config.flag("use_bidirectional_attention", False):  # EmbeddingGemma; half of a window lies on each side
        windows = spec.attention.windows and tuple(each and each // 2 + 1 for each in spec.attention.windows)
        spec = replace(spec, attention=replace(spec.attention, bidirectional=True, windows=windows))
    spec = with_rotary_by_window(
        spec, config, config.number("rope_theta", 1e6), config.number("rope_local_base_freq", 1e4)
    )
    # Unlike Llama's, its max_position_embeddings is the length after scaling.
    spec = replace(spec, rotary=spec.rotary and replace(spec.rotary, reach=0))
    return spec, replace(names, layer=replace(names.layer, head_norms=("self_attn.q_norm", "self_attn.k_norm")))


def describe_block(
    config: Config, vocab_size: int, positions: int, period: int, logit_cap: float
) -> tuple[ModelSpec, TensorNames]:
    """The last layer of each period has full attention. The other arguments are defaults."""
    if config.flag("use_bidirectional_attention", False):
        raise config.error("use_bidirectional_attention", "false, since tokens are generated one after another")
    hidden, layers = config.count("hidden_size", 2304), config.count("num_hidden_layers", 26)
    heads = (config.count("num_attention_heads", 8), config.count("num_key_value_heads", 4))
    scale = config.count("query_pre_attn_scalar", 256) ** -0.5
    activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
    spec = ModelSpec(
        vocab_size=config.count("vocab_size", vocab_size),
        hidden_size=hidden,
        layers=layers,
        max_positions=config.count("max_position_embeddings", positions),
        attention=AttentionSpec(*heads, config.count("head_dim", 256), scales=(scale,) * layers),
        mlp=MlpSpec(config.count("intermediate_size", 9216), activation, gated=True),
        norm=NormSpec(config.number("rms_norm_eps", 1e-6), offset=1.0),
        token_scale=hidden**0.5,
        logit_cap=_cap(config, "final_logit_softcapping", logit_cap),
    )
    bias = config.flag("attention_bias", False)
    names = llama.tensor_names(config, bias, bias, tied=True)
    after = ("post_attention_layernorm", "post_feedforward_layernorm")
    names = replace(names, layer=replace(names.layer, mlp_norm="pre_feedforward_layernorm", output_norms=after))
    return mistral.with_windows(spec, config, slides=lambda index: (index + 1) % period > 0), names


def _cap(config: Config, key: str, default: float) -> float | None:
    return None if key in config.nulls else config.number(key, default) or None
