"""GPTBigCode: StarCoder and StarChat."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import gpt2
from tokenloom_worker.models.spec import ModelSpec, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    spec, names = gpt2.read_spec(config), gpt2.tensor_names(config, transposed=False)
    if config.flag("multi_query", True):  # with one KV head, grouped and stacked are the same
        spec = replace(spec, attention=replace(spec.attention, kv_heads=1))
    return spec, replace(names, layer=replace(names.layer, qkv_layout="grouped"))
