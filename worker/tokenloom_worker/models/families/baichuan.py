"""Baichuan 1 and 2.

No published key says which models use ALiBi, or normalize their head, so the published sizes do. A config.json of
another size must say so itself, with `alibi` and `norm_head`.
"""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama
from tokenloom_worker.models.spec import ModelSpec, Projection, TensorNames

_ALIBI_BY_HIDDEN_SIZE = {4096: False, 5120: True}
_FIRST_VOCABULARY, _SECOND_VOCABULARY = 64000, 125696


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    spec = llama.read_spec(config.aliased(max_position_embeddings="model_max_length"))
    names = llama.tensor_names(config)
    first_7b = config.values.get("architectures") == ["BaiChuanForCausalLM"]
    if config.flag("alibi", False if first_7b else _ALIBI_BY_HIDDEN_SIZE.get(spec.hidden_size)):
        spec = replace(spec, rotary=None, attention=replace(spec.attention, alibi=1.0))
    # Fine-tunes add tokens, so a vocabulary may be larger than its generation's.
    second = spec.vocab_size >= _SECOND_VOCABULARY if first_7b or spec.vocab_size >= _FIRST_VOCABULARY else None
    head = replace(names.head, unit_rows=config.flag("norm_head", second))
    return spec, replace(names, head=head, layer=replace(names.layer, qkv=Projection(["self_attn.W_pack"])))
