"""Tiny random checkpoints, written by transformers and so in their true layout."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from tests.support.tokenizers import BOS, CHAT_TEMPLATE, EOS, byte_level

VOCAB_SIZE = 300  # more than the tokenizer has, as with a padded vocabulary
_LLAMA_STYLE = {"hidden_size": 96, "intermediate_size": 136, "num_hidden_layers": 2, "max_position_embeddings": 512}
_SHAPES = {
    "llama": _LLAMA_STYLE | {"num_attention_heads": 6, "num_key_value_heads": 2},
    "gpt_neox": _LLAMA_STYLE | {"num_attention_heads": 4},
    "gpt2": {"n_embd": 80, "n_head": 4, "n_layer": 3, "n_positions": 512},
}


def save_tiny(folder, family, seed=0, shard_size="1GB", auto=transformers.AutoModelForCausalLM, **options):
    settings = (
        _SHAPES.get(family, {})
        | {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS}
        | copy.deepcopy(options)
    )
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        # Large enough that attention is peaked, and that a norm's weight or a bias in the wrong place shows.
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.2 + is_gain
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.data = torch.randn(buffer.shape, generator=generator) * 0.2
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2, generator=generator)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_level().save(str(folder / "tokenizer.json"))
    chat = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(chat))
    return folder


def save_windowed(folder, kinds, window=24, context=512):
    """`kinds` has a letter for each layer: w if it has the window, and f if not."""
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    layer_types = [{"w": "sliding_attention", "f": "full_attention"}[kind] for kind in kinds]
    windows = {"use_sliding_window": True, "sliding_window": window, "layer_types": layer_types}
    return save_tiny(folder, "qwen2", **shape, **windows, num_hidden_layers=len(kinds), max_position_embeddings=context)


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def load_oracle(model, dtype=torch.float32):
    # Its sdpa path leaves Gemma 2's cap out, and adds Falcon's ALiBi in another way.
    plain = transformers.AutoConfig.from_pretrained(model).model_type in ("gemma2", "vaultgemma", "falcon")
    options = {"attn_implementation": "eager"} if plain else {}
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **options).eval()
    for module in oracle.modules():
        if isinstance(module, Conv1D):  # the same values; in GPT-2's own order, 16 bits take minutes on a CPU
            module.weight.data = module.weight.data.T.contiguous().T
    return oracle


@torch.inference_mode()
def oracle_logprobs(oracle, tokens):
    """[len(tokens) - 1, vocabulary]: row i is for the token after tokens[i]."""
    return oracle(torch.tensor([tokens])).logits[0, :-1].double().log_softmax(-1)
