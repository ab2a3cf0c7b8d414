"""Quantizes a model with a format's own library: python quantizers.py RECIPE SOURCE FOLDER

It runs in the libraries' environment, and imports nothing of tokenloom. Each recipe saves a checkpoint, and returns a
float32 model of the weights that the library restores from it. That model's logprobs go to FOLDER/expected.json.
"""

import copy
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

TEXT = (
    "Rivers carry sediment from the mountains to the sea, and where they slow down they drop it, building deltas, "
    "bars and flood plains. Over thousands of years a river may wander across its whole valley, leaving behind "
    "oxbow lakes and terraces that record where it once ran. Farmers have always been drawn to these soils."
)


def load(folder, dtype=torch.bfloat16, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)


def tokens_of(source):
    """The calibration text too: the check is of the file's layout, and not of its quality."""
    return transformers.AutoTokenizer.from_pretrained(source)(TEXT)["input_ids"][:64]


def with_linears(model, restore):
    """`restore` gives a quantized module's weight as [inputs, outputs], and None for any other module."""
    for name, module in list(model.named_modules()):
        if (weight := restore(module)) is not None:
            linear = torch.nn.Linear(*weight.shape, bias=False, device="meta")
            linear.weight = torch.nn.Parameter(weight.T.contiguous())
            linear.bias = None if module.bias is None else torch.nn.Parameter(module.bias)
            model.set_submodule(name, linear)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # a loader may have rounded it to 16 bits
    return model


def gptqmodel(source, folder, kind="GPTQConfig", backend="gptq_torch", **settings):
    import gptqmodel
    from gptqmodel.quantization import config
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    ids, settings = tokens_of(source), getattr(config, kind)(**settings, device="cpu", offload_to_disk=False)
    model = gptqmodel.GPTQModel.load(str(source), settings)
    calibration = [{"input_ids": ids, "attention_mask": [1] * len(ids)}]
    model.quantize(None if kind in ("RTNConfig", "FP8Config") else calibration, backend=gptqmodel.BACKEND(backend))
    model.save(str(folder))

    def restore(module):
        if hasattr(module, "weight_scale_inv"):
            return module.dequantize_weight(dtype=torch.float32)
        if not hasattr(module, "qweight"):
            return None
        if backend == "awq_torch":
            return dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, module.group_size)
        module.scales = module.scales.float()
        return module.dequantize_weight()

    saved = gptqmodel.GPTQModel.load(str(folder), backend=backend, device="cpu", dtype=torch.float16)
    return with_linears(saved.model, restore)


def llm_compressor(source, folder, ignore=(), **settings):
    from compressed_tensors.compressors.base import decompress_module
    from compressed_tensors.compressors.nvfp4 import base as fp4
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.utils.dev import load_context

    settings = settings if "config_groups" in settings else settings | {"targets": "Linear"}
    recipe = QuantizationModifier(ignore=["lm_head", *ignore], **settings)
    ids = torch.tensor([tokens_of(source)])
    batches = torch.utils.data.DataLoader([{"input_ids": ids, "attention_mask": torch.ones_like(ids)}], batch_size=None)
    with load_context(load_mtp=False):
        model = load(source)
    oneshot(model=model, recipe=recipe, dataset=batches, processor=transformers.AutoTokenizer.from_pretrained(source))
    model.save_pretrained(folder, save_compressed=True)

    # transformers would give some families' experts random weights, so the model that was saved is restored in place.
    model._apply(lambda tensor: tensor.float() if tensor.dtype == torch.bfloat16 else tensor)
    with mock.patch.object(fp4, "unpack_fp4_from_uint8", partial(fp4.unpack_fp4_from_uint8, dtype=torch.float32)):
        for module in model.modules():
            decompress_module(module, leave_decompressed=False)
    return model


def auto_round(source, folder, format="auto_round", **settings):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    settings = copy.deepcopy(settings) | {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True}
    rounding = AutoRound(str(source), device_map="cpu", **settings)
    rounding.quantize_and_save(str(nested := folder / "saved"), format=format)
    for file in next(nested.rglob("config.json")).parent.iterdir():
        file.rename(folder / file.name)
    shutil.rmtree(nested)

    def restore(module):
        if not hasattr(module, "qweight"):
            return None
        if "awq" in format:  # this module would multiply in float16
            return dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, settings["group_size"])
        module.scales, bias, module.bias = module.scales.float(), module.bias, None
        weight = module(torch.eye(getattr(module, "infeatures", None) or module.in_features))
        module.bias = bias
        return weight

    config = transformers.AutoRoundConfig(backend="torch")
    return with_linears(load(folder, torch.float32, device_map="cpu", quantization_config=config), restore)


def modelopt(source, folder, preset, attention=None):
    """It has no loader for what it exports, so its tensor classes restore the saved tensors."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    config, ids = copy.deepcopy(getattr(mtq, preset)), torch.tensor([tokens_of(source)])
    if attention:
        config["quant_cfg"] += [{"quantizer_name": f"*self_attn*{part}", "cfg": attention} for part in _QUANTIZERS]
    export_hf_checkpoint(mtq.quantize(load(source), config, lambda model: model(ids)), export_dir=folder)

    stored, restored = load_file(folder / "model.safetensors"), load_file(source / "model.safetensors")
    for name, weight in restored.items():
        if (scale := stored.get(f"{name}_scale")) is not None:
            own = (weight.shape, torch.float32, stored[name])
            if (factor := stored.get(f"{name}_scale_2")) is not None:
                restored[name] = NVFP4QTensor(*own).dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})
            else:
                restored[name] = FP8QTensor(*own).dequantize(scale=scale.view(-1, 1))
    model = transformers.AutoConfig.from_pretrained(source)
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(model)].from_pretrained(
        None, config=model, state_dict=restored, dtype=torch.float32
    )


def transformers_fp8(source, folder, **settings):
    """Only a GPU can quantize as it loads, but the op that does so runs anywhere."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(**settings)
    quantize, model = Fp8Quantize(SimpleNamespace(quantization_config=config)), load(source)
    model.save_pretrained(folder)
    stored = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    stored |= quantize.convert({name: each for name, each in stored.items() if name.endswith("_proj.weight")})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    model.config.quantization_config = config
    model.config.save_pretrained(folder)
    return load(folder, torch.float32)


_QUANTIZERS = ("_proj.weight_quantizer", "_proj.input_quantizer")
_E4M3 = {"num_bits": (4, 3), "axis": None}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64, "symmetric": False}
# Layers 0 to 9 keep 4 bits.
_BITS_BY_LAYER = {rf"+:.*\.{tens}\d\.{part}\.": {"bits": bits} for tens, part, bits in [(1, "mlp", 3), (2, "mlp", 8)]}
_DYNAMIC = _BITS_BY_LAYER | {r"+:.*\.1\.mlp\.": {"bits": 2, "group_size": 32}, r"-:.*\.0\.self_attn\.o_proj": {}}
_ROUTERS = [r"re:.*\.(gate|router|router\.layer|router\.proj|shared_expert_gate)$"]
_OWN_SETTINGS = {"mlp.down_proj": {"bits": 8}, "model.layers.1.self_attn.o_proj": {"bits": 16}}
_OWN_SETTINGS |= {"model.layers.0.mlp.up_proj": {"bits": 3, "group_size": 32}}

RECIPES = {
    "gptqmodel gptq": partial(gptqmodel, bits=4, group_size=64, sym=False, desc_act=True, dynamic=_DYNAMIC),
    "gptqmodel rtn": partial(gptqmodel, kind="RTNConfig", bits=4, group_size=32, sym=False),
    "gptqmodel awq": partial(gptqmodel, kind="AWQConfig", backend="awq_torch", bits=4, group_size=64, sym=False),
    "gptqmodel fp8": partial(gptqmodel, kind="FP8Config", backend="fp8_torch"),
    "llm-compressor w4a16": partial(
        llm_compressor, ignore=_ROUTERS, config_groups={"all": {"targets": ["Linear"], "weights": _INT4}}
    ),
    "llm-compressor w8a8": partial(llm_compressor, ignore=_ROUTERS, scheme="W8A8"),
    "llm-compressor fp8": partial(llm_compressor, ignore=_ROUTERS, scheme="FP8"),
    "llm-compressor fp8 in blocks": partial(llm_compressor, ignore=_ROUTERS, scheme="FP8_BLOCK"),
    "llm-compressor nvfp4": partial(llm_compressor, ignore=_ROUTERS, scheme="NVFP4"),
    "llm-compressor mxfp4": partial(llm_compressor, ignore=_ROUTERS, scheme="MXFP4A16"),
    "llm-compressor mxfp8": partial(llm_compressor, ignore=_ROUTERS, scheme="MXFP8A16"),
    "auto-round": partial(auto_round, group_size=64, layer_config=_OWN_SETTINGS),
    "auto-round asymmetric": partial(auto_round, group_size=32, sym=False, bits=3),
    "auto-round awq": partial(auto_round, format="auto_round:auto_awq", group_size=64, sym=False),
    "modelopt nvfp4 and fp8": partial(modelopt, preset="NVFP4_DEFAULT_CFG", attention=_E4M3),
    "modelopt nvfp4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt fp8": partial(modelopt, preset="FP8_DEFAULT_CFG"),
    "transformers fp8": partial(transformers_fp8, weight_block_size=(64, 64), scale_fmt="ue8m0"),
}


@torch.no_grad()
def main(recipe, source, folder):
    shutil.rmtree(folder, ignore_errors=True)  # of a run that was cut off
    folder.mkdir()
    ids, model = torch.tensor(tokens_of(source)), torch.nn.Module.float(RECIPES[recipe](source, folder)).eval()
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    (folder / "expected.json").write_text(json.dumps({"tokens": ids.tolist(), "logprobs": logprobs.tolist()}))
    if not (folder / "tokenizer.json").exists():
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
