"""MOSS, and CodeGen, whose architecture it has."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import gpt2
from tokenloom_worker.models.rotary import read_rotary
from tokenloom_worker.models.spec import Head, LayerNames, ModelSpec, Projection, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    spec, turning = gpt2.read_spec(config), config.count("rotary_dim", 64)
    if "head_dim" in config and spec.attention.head_size in (128, 256):
        raise config.error(
            "head_dim", "absent: it marks CodeGen2's 1B and 3.7B, whose fused heads are in another order"
        )
    if spec.attention.heads % 4:
        raise config.error("n_head", "a multiple of 4")
    if turning % 2 or turning > spec.attention.head_size:
        raise config.error("rotary_dim", f"even, and at most the head size, {spec.attention.head_size}")
    rotary = read_rotary(config, turning)
    spec = replace(spec, parallel_residual=True, rotary=rotary and replace(rotary, stored="interleaved"))
    layer = LayerNames(
        path="h.{}",
        attention_norm="ln_1",
        qkv=Projection(["attn.qkv_proj"]),
        qkv_layout="quartered",
        attention_out=Projection(["attn.out_proj"]),
        mlp_norm=None,
        mlp_in=Projection(["mlp.fc_in"], bias=True),
        mlp_out=Projection(["mlp.fc_out"], bias=True),
    )
    return spec, TensorNames("transformer.", "wte", layer, "ln_f", Head("lm_head", bias=True))
