"""Writes a model in compressed-tensors' W8A8 or W4A16, rounded to nearest: `python -m` this, MODEL OUT BITS.

vLLM does not quantize at load on a CPU. This runs in its environment.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32  # type: ignore[import-untyped]
from safetensors.torch import load_file, save_file
from torch import Tensor

_GROUP = 32  # as in tokenloom's int4 and llama.cpp's Q4_0
_STACKED = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}  # Granite's experts


def _unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The format has tensors for each expert."""
    if tensor.dim() < 3:
        yield name, tensor
        return
    block, module, _ = name.rsplit(".", 2)
    for index, expert in enumerate(tensor):
        for part, rows in zip(_STACKED[module], expert.chunk(len(_STACKED[module])), strict=True):
            yield f"{block}.experts.{index}.{part}.weight", rows


def _quantized(weight: Tensor, bits: int) -> dict[str, Tensor]:
    groups, largest = (
        weight.float().view(len(weight), -1, _GROUP if bits == 4 else weight.shape[1]),
        2 ** (bits - 1) - 1,
    )
    scales = (groups.abs().amax(2).clamp(min=1e-8) / largest).to(weight.dtype)
    codes = (groups / scales[..., None]).round().clamp(-largest, largest).to(torch.int8).view(weight.shape)
    if bits == 8:
        return {"": codes, "_scale": scales}
    return {"_packed": pack_to_int32(codes, bits).contiguous(), "_scale": scales, "_shape": torch.tensor(weight.shape)}


def _settings(bits: int) -> dict[str, object]:
    integers = {"type": "int", "num_bits": bits, "symmetric": True}
    scheme = {"weights": integers | {"strategy": "group", "group_size": _GROUP}}
    if bits == 8:
        activations = integers | {"strategy": "token", "dynamic": True}
        scheme = {"weights": integers | {"strategy": "channel"}, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "int-quantized" if bits == 8 else "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
        "ignore": ["lm_head", r"re:.*\.(gate|router(\.layer)?)$"],
    }


def main() -> None:
    model, out, bits = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    tensors: dict[str, Tensor] = {}
    for file in model.glob("*.safetensors"):
        for name, tensor in (each for stored in load_file(file).items() for each in _unstacked(*stored)):
            parts = _quantized(tensor, bits) if name.endswith("_proj.weight") else {"": tensor}
            tensors |= {name + suffix: part for suffix, part in parts.items()}
    out.mkdir(exist_ok=True)
    save_file(tensors, out / "model.safetensors")
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": _settings(bits)}
    (out / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
