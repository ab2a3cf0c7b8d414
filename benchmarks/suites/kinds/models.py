"""For each kind of layer, random weights in the shape of a published model that has it.

A model of much over 1B weights loses layers, and perhaps experts. Its vocabulary shrinks with its layers, so that the
head keeps its share of the work, but not below that of SmolLM2, whose tokenizer the router gets.
"""

import json
import random
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

_POOL = 4_000_037  # random weights, which repeat; a prime, so that no two rows of a matrix are alike
_DEVIATION = 0.02


@dataclass(frozen=True)
class RandomModel:
    shape: str  # for people
    config: Mapping[str, Any]  # what differs from the defaults of transformers

    @property
    def name(self) -> str:
        """It changes with the config, so that files made from another are not taken for this one's."""
        return f"{self.config['model_type']}-{zlib.crc32(json.dumps(self.config).encode()):08x}"

    def write(self, folder: Path) -> None:
        """The same bytes every time."""
        with torch.device("meta"):
            config = transformers.AutoConfig.for_model(**self.config)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.to_empty(device="cpu").tie_weights()
        pool = torch.randn(2 * _POOL, generator=torch.Generator().manual_seed(0)).mul_(_DEVIATION).bfloat16()
        starts = random.Random(0)
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1 and name.endswith(("weight", "layer_scalar")):
                tensor.fill_(1)
                continue
            for piece in tensor.view(-1).split(_POOL):
                piece.copy_(pool[starts.randrange(_POOL) :][: len(piece)])
        transformers.logging.disable_progress_bar()
        model.save_pretrained(folder)
        # llama.cpp's converter cuts Gemma's embedding to the length of this, which nothing else reads.
        tokens = {"model": {"vocab": list(range(config.vocab_size))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokens))


MODELS = {
    "delta-net": RandomModel(
        "Qwen3.5-0.8B",
        {
            "model_type": "qwen3_5_text",
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
            "tie_word_embeddings": True,
        },
    ),
    "shared-kv": RandomModel(
        "Gemma 4 E2B, with 10 of 35 layers",
        {
            "model_type": "gemma4_text",
            "vocab_size": 74752,
            "vocab_size_per_layer_input": 74752,
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_hidden_layers": 10,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2,
            "num_attention_heads": 8,
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 5,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 30.0,
        },
    ),
    "sinks": RandomModel(
        "gpt-oss-20b, with 4 of 24 layers and 8 of 32 experts",
        {"model_type": "gpt_oss", "vocab_size": 49152, "num_hidden_layers": 4, "num_local_experts": 8},
    ),
    "latent": RandomModel(
        "Moonlight-16B-A3B, with 5 of 27 layers and 16 of 64 experts",
        {
            "model_type": "deepseek_v3",
            "vocab_size": 49152,
            "hidden_size": 2048,
            "intermediate_size": 11264,
            "num_hidden_layers": 5,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "q_lora_rank": None,
            "first_k_dense_replace": 1,
            "moe_intermediate_size": 1408,
            "n_routed_experts": 16,
            "n_shared_experts": 2,
            "num_experts_per_tok": 6,
            "n_group": 1,
            "topk_group": 1,
            "scoring_func": "sigmoid",
            "num_nextn_predict_layers": 0,
        },
    ),
    "mamba": RandomModel(
        "Granite-4.0-H-1B, with 24 of 40 layers",
        {
            "model_type": "granitemoehybrid",
            "vocab_size": 60160,
            "hidden_size": 1536,
            "intermediate_size": 4096,
            "shared_intermediate_size": 4096,
            "num_hidden_layers": 24,
            "layer_types": ["attention" if index % 10 == 5 else "mamba" for index in range(24)],
            "num_attention_heads": 12,
            "num_key_value_heads": 4,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "mamba_n_heads": 48,
            "mamba_d_state": 128,
            "position_embedding_type": "nope",
            "attention_multiplier": 0.0078125,
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22,
            "logits_scaling": 6.0,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
        },
    ),
    "convolution": RandomModel(
        "LFM2-1.2B",
        {"model_type": "lfm2", "hidden_size": 2048, "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    ),
}
