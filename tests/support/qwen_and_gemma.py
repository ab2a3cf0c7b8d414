"""Tiny random checkpoints of Qwen and Gemma with their vision towers, and transformers' processors for them."""

import copy
from unittest import mock

import torch
import transformers

from tests.support.architectures import (
    DELTA_NETS,
    FULL,
    GEMMA_4_FROM_KEYS,
    GEMMA_4_SHARING,
    GROUPED,
    QWEN_EXPERTS,
    SLIDING,
    SPARSE_DELTA_NETS,
)
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.tokenizers import BOS, EOS, byte_level
from tests.support.vision import IMAGE_ID, TEMPLATE, Oracle

_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [6, 4, 2]}}
_PARTIAL = {"rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_section": [3, 2, 1]}}
_QWEN = {"depth": 3, "hidden_size": 24, "intermediate_size": 44, "num_heads": 2, "patch_size": 3}
_QWEN |= {"out_hidden_size": GROUPED["hidden_size"], "num_position_embeddings": 25}
_DEEPSTACK = _QWEN | {"deepstack_visual_indexes": [0, 2]}
_TOWER = {"hidden_size": 24, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA_3 = GROUPED | {"head_dim": 24, "sliding_window": 20, "layer_types": [SLIDING, FULL, SLIDING]}
_GEMMA_4 = _TOWER | {"num_key_value_heads": 2, "head_dim": 12, "patch_size": 2, "position_embedding_size": 250}
_FIVE = {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, FULL, FULL], "pad_token_id": 7}
# The family, its text model and its tower. Every window is shorter than an image.
MODELS = {
    "qwen3_vl": ("qwen3_vl", GROUPED | _MROPE | {"head_dim": 24, "num_hidden_layers": 3}, _DEEPSTACK),
    "qwen3_vl_moe": ("qwen3_vl_moe", QWEN_EXPERTS | _MROPE, _DEEPSTACK),  # its last layer gets features too
    "qwen3_5": ("qwen3_5", DELTA_NETS | _PARTIAL, _QWEN),
    "qwen3_5_moe": ("qwen3_5_moe", SPARSE_DELTA_NETS | _PARTIAL, _QWEN),
    "gemma3": (
        "gemma3",
        _GEMMA_3 | {"num_hidden_layers": 3},
        _TOWER | {"image_size": 30, "patch_size": 3, "vision_use_head": False},
    ),
    "gemma4 causal": ("gemma4", GEMMA_4_SHARING | {"pad_token_id": 7}, _GEMMA_4 | {"use_clipped_linears": True}),
    "gemma4": (
        "gemma4",
        GEMMA_4_FROM_KEYS | _FIVE | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        _GEMMA_4 | {"standardize": True},
    ),
}


def save_model(folder, name):
    family, text, vision = copy.deepcopy(MODELS[name])
    text |= {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "max_position_embeddings": 1024}
    extra = {"mm_tokens_per_image": 25, "image_token_index": IMAGE_ID} if family == "gemma3" else {}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, **extra or {"image_token_id": IMAGE_ID}
    )
    model, generator = transformers.AutoModelForImageTextToText.from_config(config), torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and key.endswith("weight")
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.15 + is_gain
    for key, buffer in model.named_buffers():
        if key.endswith(("_min", "_max", "std_bias", "std_scale", "layer_scalar")):
            buffer.uniform_(0.5, 1.2, generator=generator).mul_(-1 if key.endswith("_min") else 1)
    model.save_pretrained(folder)
    processor = _processor(family)
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(processor.chat_template)
    return Oracle(folder, model.eval(), processor)


def _processor(family):
    """Without its processors of videos, which need torchvision, and of sound."""
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        if family == "gemma3":
            tokenizer = _tokenizer(image="<image_soft_token>", boi="<start_of_image>", eoi="<end_of_image>")
            images = transformers.Gemma3ImageProcessorPil(size={"height": 30, "width": 30})
            return transformers.Gemma3Processor(images, tokenizer, _template("<start_of_image>"), image_seq_length=25)
        if family == "gemma4":
            tokenizer = _tokenizer(image="<|image|>", boi="<|image>", eoi="<image|>", boa="<|audio>", eoa="<audio|>")
            images = transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70)
            return transformers.Gemma4Processor(None, images, tokenizer, None, _template("<|image|>"))
        names = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
        tokenizer = _tokenizer(**names, vision_start="<|vision_start|>", vision_end="<|vision_end|>")
        size = {"shortest_edge": 12 * 36, "longest_edge": 70 * 36}
        images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=3, image_std=[0.5, 0.4, 0.3])
        template = _template("<|vision_start|><|image_pad|><|vision_end|>")
        return transformers.Qwen3VLProcessor(images, tokenizer, None, template)


def _tokenizer(**tokens):
    """The first has `IMAGE_ID`."""
    backend, named = byte_level(), {f"{name}_token": text for name, text in tokens.items()}
    backend.add_special_tokens(list(tokens.values()))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", extra_special_tokens=named
    )


def _template(slot):
    return "{{ bos_token }}" + TEMPLATE.replace("<image>", slot)
