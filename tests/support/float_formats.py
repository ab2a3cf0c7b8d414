"""Tiny checkpoints in FP8, MXFP4 and NVFP4, packed by transformers and compressed-tensors."""

from functools import partial
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize, _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.architectures import GPT_OSS
from tests.support.checkpoints import edit_json, edit_tensors, load_oracle, save_tiny
from tests.support.quantized import (
    EVEN_SIZES,
    gptq_packer,
    pack_awq,
    repack,
    repack_files,
    save_floats,
)

BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def pack_fp8(weight, block=(128, 128), scale_fmt="float", kind="weight_scale_inv", **others):
    """transformers takes only whole blocks, so the last ones are filled with zeros as DeepSeek's are."""
    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    rows, depth = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight, (0, -depth % block[1], 0, -rows % block[0])) if block else weight
    codes, scales = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"a.weight": padded}).values()
    codes, scales = codes[..., :rows, :depth], scales if block else scales.view(())
    return {"weight": codes, kind: scales, **others}, _dequantize_fp8_weight(codes, scales, block, torch.float32)


def pack_static(weight, kind="weight_scale", input_kind="input_scale"):
    return pack_fp8(weight, None, kind=kind, **{input_kind: torch.tensor(0.02)})


def pack_fp4(weight, group=16):
    """By compressed-tensors, whose own restoring would round to bfloat16."""
    from compressed_tensors.compressors import MXFP4PackedCompressor, NVFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme("NVFP4" if group == 16 else "MXFP4", ["Linear"])
    factor = generate_gparam(weight.min(), weight.max()) if group == 16 else None
    scales, zeros = calculate_qparams(*weight.unflatten(1, (-1, group)).aminmax(dim=2), scheme.weights, factor)
    tensors = {"weight": weight, "weight_scale": scales}
    tensors |= {"weight_global_scale": factor, "input_global_scale": torch.ones(1)} if group == 16 else {}
    packed = (NVFP4PackedCompressor if group == 16 else MXFP4PackedCompressor).compress(tensors, scheme)
    return packed, fake_quantize(weight, scales, zeros, scheme.weights, global_scale=factor)


def pack_modelopt(weight):
    tensors, values = pack_fp4(weight)
    factors = {"weight_scale_2": 1 / tensors["weight_global_scale"].view(()), "input_scale": torch.tensor(0.1)}
    return {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"], **factors}, values


def compressed(format, **groups):
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ["lm_head"]}


NVFP4 = compressed("nvfp4-pack-quantized", all={"targets": ["Linear"], "weights": FP4, "input_activations": FP4})
MXFP4 = compressed("mxfp4-pack-quantized", all={"targets": ["Linear"], "weights": FP4 | {"group_size": 32}})
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
FORMATS = {
    "fp8 in blocks": (pack_fp8, BLOCKS),
    "ue8m0": (partial(pack_fp8, scale_fmt="ue8m0"), BLOCKS | {"scale_fmt": "ue8m0"}),
    "static fp8": (pack_static, STATIC),
    "nvfp4": (pack_fp4, NVFP4),
    "modelopt": (pack_modelopt, MODELOPT),
    "mxfp4": (partial(pack_fp4, group=32), MXFP4),
    "gptq": (gptq_packer(4, 32, "alike"), {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}),
    "awq": (pack_awq, {"quant_method": "awq", "bits": 4, "group_size": 64}),
}


def save_as(folder, name):
    pack, config = FORMATS[name]
    return repack(save_floats(folder), pack, quantization_config=config)


def save_gpt_oss(folder):
    """Random bytes, in the tensors of the release."""
    oracle = load_oracle(save_tiny(folder, "gpt_oss", **GPT_OSS | {"intermediate_size": 64}))
    stored, draws = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, stack in oracle.named_parameters():
        if stack.ndim == 3:
            count, depth, width = stored.pop(name).shape
            blocks = torch.randint(256, (count, width, depth // 32, 16), generator=draws, dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:3], generator=draws, dtype=torch.uint8)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_tensors(folder, lambda _: {name: each.clone() for name, each in stored.items()})
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return oracle


def save_family(folder, family, name):
    """One of `EVEN_SIZES`, with its routers in floats."""
    pack, config = FORMATS[name]
    routers = ("mlp.gate", "shared_expert_gate", "in_proj_ba")
    return repack_files(
        save_tiny(folder, family, **EVEN_SIZES[family]),
        lambda module: None if module.endswith(routers) else pack,
        quantization_config=config,
    )
