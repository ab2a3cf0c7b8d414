"""The registry of families, by the `model_type` in config.json."""

from collections.abc import Callable

from tokenloom.errors import StartupError
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import gpt2, gpt_neox, llama
from tokenloom_worker.models.spec import ModelSpec, TensorNames

FAMILIES: dict[str, Callable[[Config], tuple[ModelSpec, TensorNames]]] = {
    "gpt2": gpt2.describe,
    "gpt_neox": gpt_neox.describe,
    "llama": llama.describe,
}


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    family = FAMILIES.get(str(config.values.get("model_type")))
    if family is None:
        raise config.error("model_type", f"one of {', '.join(FAMILIES)}")
    if "quantization_config" in config:
        raise StartupError("config.json has a quantization_config, and only unquantized checkpoints can be loaded")
    spec, names = family(config)
    if spec.attention.heads % spec.attention.kv_heads:
        raise StartupError(
            f"config.json has {spec.attention.heads} attention heads, "
            f"which its {spec.attention.kv_heads} KV heads do not divide"
        )
    return spec, names
