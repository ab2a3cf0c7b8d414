"""GPT-NeoX: Pythia and StableLM-alpha."""

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import bloom
from tokenloom_worker.models.rotary import read_rotary
from tokenloom_worker.models.spec import AttentionSpec, Head, MlpSpec, ModelSpec, NormSpec, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    attention_bias = config.flag("attention_bias", True)
    theta, fraction = config.number("rotary_emb_base", 10000), config.number("rotary_pct", 0.25)
    spec = ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=config.count("num_hidden_layers"),
        max_positions=config.count("max_position_embeddings", 2048),
        attention=AttentionSpec(heads, heads, hidden // heads),
        mlp=MlpSpec(config.count("intermediate_size"), config.activation("hidden_act", "gelu")),
        norm=NormSpec(config.number("layer_norm_eps", 1e-5), center=True, bias=True),
        rotary=read_rotary(config, hidden // heads, theta, fraction),
        parallel_residual=config.flag("use_parallel_residual", True),
    )
    layer = bloom.layer_names("layers.{}", "attention", attention_bias, mlp_bias=True)
    head = Head("embed_out", config.flag("tie_word_embeddings", False))
    return spec, TensorNames("gpt_neox.", "embed_in", layer, "final_layer_norm", head)
