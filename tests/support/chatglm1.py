"""A naive ChatGLM 1, written from its description, since transformers has none."""

import math

import torch
from torch.nn import functional

from tests.support.checkpoints import VOCAB_SIZE

MASK, GMASK, SOP = range(VOCAB_SIZE - 3, VOCAB_SIZE)
HIDDEN, HEADS, INNER, LAYERS = 96, 4, 136, 2
CONFIG = {
    "model_type": "chatglm",
    "position_encoding_2d": True,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "inner_hidden_size": INNER,
    "num_layers": LAYERS,
    "vocab_size": VOCAB_SIZE,
    "max_sequence_length": 256,
    "mask_token_id": MASK,
    "gmask_token_id": GMASK,
    "bos_token_id": SOP,
}


def random_weights():
    layer = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    layer |= {"attention.query_key_value": (3 * HIDDEN, HIDDEN), "attention.dense": (HIDDEN, HIDDEN)}
    layer |= {"mlp.dense_h_to_4h": (INNER, HIDDEN), "mlp.dense_4h_to_h": (HIDDEN, INNER)}
    modules = {f"layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(0)
    tensors = {"transformer.word_embeddings.weight": torch.randn(VOCAB_SIZE, HIDDEN, generator=generator) * 0.2}
    for name, shape in (modules | {"final_layernorm": (HIDDEN,)}).items():
        tensors[f"transformer.{name}.weight"] = torch.randn(shape, generator=generator) * 0.2 + (len(shape) == 1)
        tensors[f"transformer.{name}.bias"] = torch.randn(shape[0], generator=generator) * 0.2
    return tensors | {"lm_head.weight": tensors["transformer.word_embeddings.weight"].clone()}


def turn(x, positions):
    size = x.shape[-1]
    angles = torch.tensor(positions)[:, None, None] / 10000 ** (torch.arange(0, size, 2) / size).repeat(2)
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def logits(tensors, tokens, prefix=None):
    """A prefix is [tokens, layers, keys and values, heads, head size]."""

    def parameters(module):
        return tensors[f"transformer.{module}.weight"], tensors[f"transformer.{module}.bias"]

    def norm(x, module):
        return functional.layer_norm(x, (HIDDEN,), *parameters(module))

    start, count, alpha = tokens.index(SOP), len(tokens), math.sqrt(2 * 28)
    mask = tokens.index(GMASK if GMASK in tokens[:start] else MASK)
    places = [index if index < start else mask for index in range(count)]
    steps = [0 if index < start else index - start + 1 for index in range(count)]
    hidden_keys = torch.tensor([[key >= start and key > query for key in range(count)] for query in range(count)])
    prefix = torch.empty(0, LAYERS, 2, HEADS, HIDDEN // HEADS) if prefix is None else prefix
    hidden_keys = functional.pad(hidden_keys, (len(prefix), 0))
    x = tensors["transformer.word_embeddings.weight"][tokens]
    for layer, learned in zip((f"layers.{index}" for index in range(LAYERS)), prefix.unbind(1), strict=True):
        x = norm(x, f"{layer}.input_layernorm")
        fused = functional.linear(x, *parameters(f"{layer}.attention.query_key_value"))
        *turning, values = fused.view(count, HEADS, 3, -1).unbind(2)
        queries, keys = (torch.cat(list(map(turn, each.chunk(2, -1), (places, steps))), -1) for each in turning)
        keys, values = torch.cat([learned[:, 0], keys]), torch.cat([learned[:, 1], values])
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / math.sqrt(HIDDEN // HEADS)
        mixed = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden_keys, -math.inf).softmax(-1), values)
        x = alpha * x + functional.linear(mixed.flatten(1), *parameters(f"{layer}.attention.dense"))
        x = norm(x, f"{layer}.post_attention_layernorm")
        inner = functional.gelu(functional.linear(x, *parameters(f"{layer}.mlp.dense_h_to_4h")), approximate="tanh")
        x = alpha * x + functional.linear(inner, *parameters(f"{layer}.mlp.dense_4h_to_h"))
    return norm(x, "final_layernorm") @ tensors["lm_head.weight"].T
