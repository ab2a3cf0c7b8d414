"""GGUF files that the `gguf` package writes: a small random Llama, and vocabularies alone."""

import gguf
import numpy as np
import torch
import transformers

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.ggml import random_blocks
from tests.support.tokenizers import BOS, CHAT_TEMPLATE, EOS, byte_level

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
# As in Q4_K_M, the parts of one fused matrix differ.
MIXED = {"token_embd": "Q8_0", "output": "Q6_K", "attn_q": "Q4_K", "attn_k": "Q5_0", "attn_v": "Q6_K"}
MIXED |= {"attn_output": "Q5_K", "ffn_gate": "IQ4_XS", "ffn_up": "Q3_K", "ffn_down": "Q4_0"}


def write_gguf(path, values, tensors=None, **options):
    """`tensors` are arrays, or pairs of bytes and their type. A value of None is left out. Returns the first file."""
    writer = gguf.GGUFWriter(path, values.get("general.architecture", "llama"), **options)
    for key, value in values.items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def vocabulary(model, tokens, types, **others):
    values = {"model": model, "tokens": tokens, "token_type": types} | others
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def tiny_vocabulary():
    """That of the tiny checkpoints, padded as the converter does."""
    known = sorted((ids := byte_level().get_vocab()), key=ids.get)
    tokens = [*known, *(f"[PAD{token}]" for token in range(len(known), VOCAB_SIZE))]
    types = [CONTROL] * 2 + [NORMAL] * (len(known) - 2) + [UNUSED] * (VOCAB_SIZE - len(known))
    merges = ["N D", "E ND", "I N", "IN G", "END ING"]
    named = {"bos_token_id": BOS, "eos_token_id": EOS, "add_bos_token": True}
    values = vocabulary("gpt2", tokens, types, pre="gpt-2", merges=merges, **named)
    return values | {"tokenizer.chat_template": CHAT_TEMPLATE}


def random_matrix(kind, rows, depth, seed):
    values = np.random.default_rng(seed).normal(0, 1.5 * depth**-0.5, (rows, depth)).astype(np.float32)
    try:
        return gguf.quants.quantize(values, gguf.GGMLQuantizationType[kind]), kind
    except NotImplementedError:
        return random_blocks(kind, rows, depth, seed)[0].numpy(), kind


def llama_parts(types="F32", hidden=256):
    """Metadata and tensors. `types` is that of all matrices, or one for each."""
    sizes = {"embedding_length": hidden, "feed_forward_length": hidden, "block_count": 2, "context_length": 256}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2, "rope.dimension_count": hidden // 4}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 5e4, "vocab_size": VOCAB_SIZE}
    rows = {"attn_k": hidden // 2, "attn_v": hidden // 2}
    rows |= dict.fromkeys(("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), hidden)
    modules = {f"blk.{layer}.{name}": count for layer in range(2) for name, count in rows.items()}
    modules |= dict.fromkeys(("token_embd", "output"), VOCAB_SIZE)
    tensors = {}
    for seed, (module, count) in enumerate(modules.items()):
        kind = types if isinstance(types, str) else types[module.rpartition(".")[2]]
        tensors[f"{module}.weight"] = random_matrix(kind, count, hidden, seed)
    norms = ["output_norm", *(f"blk.{layer}.{name}_norm" for layer in range(2) for name in ("attn", "ffn"))]
    for seed, module in enumerate(norms):
        tensors[f"{module}.weight"] = np.random.default_rng(seed).uniform(0.1, 0.4, hidden).astype(np.float32)
    return {f"llama.{key}": value for key, value in sizes.items()} | tiny_vocabulary(), tensors


def save_llama(path, types="F32", hidden=256, values=None, **options):
    usual, tensors = llama_parts(types, hidden)
    return write_gguf(path, usual | (values or {}), tensors, **options)


def load_gguf_oracle(path):
    """transformers reads GGUF with code of its own, and widens every weight."""
    options = {"gguf_file": path.name, "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_pretrained(path.parent, **options).eval()
