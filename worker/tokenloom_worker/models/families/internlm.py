"""InternLM 1 and 2."""

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama
from tokenloom_worker.models.spec import Head, LayerNames, ModelSpec, Projection, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    # Early checkpoints of the second generation have the first's model_type.
    if config.values["model_type"] == "internlm2" or config.values.get("architectures") == ["InternLM2ForCausalLM"]:
        return _second(config)
    if rotary := config.section("rotary"):
        kind = "default" if rotary.get("type", "origin") == "origin" else rotary["type"]
        scaling = {"rope_type": kind, "rope_theta": rotary.get("base"), "factor": rotary.get("scaling_factor", 1)}
        config = Config(config.values | {"rope_scaling": scaling})
    bias = config.flag("bias", True)
    return llama.read_spec(config), llama.tensor_names(config, bias, bias)


def _second(config: Config) -> tuple[ModelSpec, TensorNames]:
    bias = config.flag("bias", False)
    layer = LayerNames(
        path="layers.{}",
        attention_norm="attention_norm",
        qkv=Projection(["attention.wqkv"], bias),
        qkv_layout="grouped",
        attention_out=Projection(["attention.wo"], bias),
        mlp_norm="ffn_norm",
        mlp_in=Projection(["feed_forward.w1", "feed_forward.w3"]),
        mlp_out=Projection(["feed_forward.w2"]),
    )
    head = Head("output", config.flag("tie_word_embeddings", False))
    return llama.read_spec(config), TensorNames("model.", "tok_embeddings", layer, "norm", head)
