"""GPT-2."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.spec import (
    AttentionSpec,
    Head,
    LayerNames,
    MlpSpec,
    ModelSpec,
    NormSpec,
    Projection,
    TensorNames,
)


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    spec = read_spec(config)
    if config.flag("scale_attn_by_inverse_layer_idx", False):
        scales = tuple(scale / number for number, scale in enumerate(spec.attention.scales or (), 1))
        spec = replace(spec, attention=replace(spec.attention, scales=scales))
    return spec, tensor_names(config, transposed=True)


def read_spec(config: Config) -> ModelSpec:
    hidden, heads, layers = config.count("n_embd"), config.count("n_head"), config.count("n_layer")
    scale = (heads / hidden) ** 0.5 if config.flag("scale_attn_weights", True) else 1.0
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=layers,
        max_positions=config.count("n_positions", 1024),
        attention=AttentionSpec(heads, heads, hidden // heads, (scale,) * layers),
        mlp=MlpSpec(config.count("n_inner", 4 * hidden), config.activation("activation_function", "gelu_new")),
        norm=NormSpec(config.number("layer_norm_epsilon", 1e-5), center=True, bias=True),
    )


def tensor_names(config: Config, transposed: bool) -> TensorNames:
    modules = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    qkv, attention_out, mlp_in, mlp_out = (Projection([module], True, transposed) for module in modules)
    layer = LayerNames("h.{}", "ln_1", qkv, attention_out, "ln_2", mlp_in, mlp_out)
    head = Head("lm_head", config.flag("tie_word_embeddings", True))
    return TensorNames("transformer.", "wte", layer, "ln_f", head, learned_positions="wpe")
