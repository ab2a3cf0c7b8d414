"""Granite 3: Llama with four multipliers. With experts, its files stack all those of a layer in one tensor."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama
from tokenloom_worker.models.layers.experts import read_experts, with_experts
from tokenloom_worker.models.spec import ModelSpec, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    bias = config.flag("attention_bias", False)
    return read_spec(config), llama.tensor_names(config, bias, bias, config.flag("mlp_bias", False))


def describe_moe(config: Config) -> tuple[ModelSpec, TensorNames]:
    spec = replace(read_spec(config), mlp=read_experts(config, llama.read_mlp(config), count=8, top_k=2))
    return spec, expert_names(config)


def expert_names(config: Config) -> TensorNames:
    bias, block = config.flag("attention_bias", False), "block_sparse_moe"
    router, first, second = f"{block}.router.layer", [f"{block}.input_linear.{{}}"], f"{block}.output_linear.{{}}"
    if config.section("quantization_config").get("quant_method") not in (None, "gguf"):
        # Quantizers take the stacks apart, into modules with scales of their own.
        *first, second = (f"{block}.experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))
    aliases = {f"{block}.input_linear.weight": first, f"{block}.output_linear.weight": [second]}
    names = llama.tensor_names(config, bias, bias)
    layer = replace(names.layer, aliases=aliases | {f"{block}.router.weight": [router]})
    return replace(names, layer=with_experts(layer, router, first, second, stacked=f"{block}.experts"))


def read_spec(config: Config) -> ModelSpec:
    spec = llama.read_spec(config)
    if not (divisor := config.number("logits_scaling", 1)):
        raise config.error("logits_scaling", "above 0")
    return replace(
        spec,
        attention=replace(spec.attention, scales=(config.number("attention_multiplier", 1),) * spec.layers),
        input_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / divisor,
    )
