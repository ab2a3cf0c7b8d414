"""The text model of Qwen3-VL, which is Qwen3's; and how it and Qwen3.5 place the tokens of an image."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, qwen2, qwen3_moe
from tokenloom_worker.models.layers.experts import read_experts
from tokenloom_worker.models.spec import ImageSpec, ModelSpec, TensorNames

_THETA = 500000.0
_DENSE = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32}
_DENSE |= {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 128000}
_SPARSE = {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24}
_SPARSE |= {"num_attention_heads": 16, "max_position_embeddings": 128000}


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    config = config.with_defaults(_DENSE)
    return llama.read_spec(config, config.number("rope_theta", _THETA)), qwen2.qwen3_names(config)


def describe_moe(config: Config) -> tuple[ModelSpec, TensorNames]:
    config = config.with_defaults(_SPARSE).without("tie_word_embeddings")  # only the whole model's key counts
    if not config.flag("norm_topk_prob", True):
        raise config.unread({"norm_topk_prob": False})
    spec = llama.read_spec(config, config.number("rope_theta", _THETA))
    expert = replace(llama.read_mlp(config), width=config.count("moe_intermediate_size", 1408))
    experts = read_experts(config, expert, count=60, top_k=4, renormalize=True)
    spec, names = qwen3_moe.with_routed(config, spec, qwen2.qwen3_names(config), experts)
    inputs = {"mlp.experts.gate_up_proj": spec.hidden_size, "mlp.experts.down_proj": expert.width}
    return spec, replace(names, layer=replace(names.layer, stack_inputs=inputs))


def read_images(config: Config, spec: ModelSpec) -> ImageSpec:
    """`config` is the whole model's."""
    text, is_vl = config.within("text_config"), config.values["model_type"].startswith("qwen3_vl")
    rope = text.within("rope_scaling" if text.section("rope_scaling") else "rope_parameters")
    if not rope.flag("mrope_interleaved", True):
        raise rope.unread({"mrope_interleaved": False})
    sections = rope.numbers("mrope_section", 3) if "mrope_section" in rope else (24, 20, 20) if is_vl else (11, 11, 10)
    # The axes take turns until rows and columns have had their numbers of pairs.
    pairs = range(len(spec.rotary.frequencies) if spec.rotary else 0)
    axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs)
    vision = config.within("vision_config", {"deepstack_visual_indexes": [8, 16, 24]})
    return ImageSpec(axes, deepstack=len(vision.indices("deepstack_visual_indexes")) if is_vl else 0)
