"""What each scheme rounds to, which models it can be written for, and its spelling in compressed-tensors."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.calibration.options import QuantizeOptions
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.ops.codes import LARGEST
from tokenloom_worker.weights.kv_scales import CACHE_TYPES
from tokenloom_worker.weights.linear import LAYER_ROLES, LinearSource

_GROUPS = (128, 64, 32)


@dataclass(frozen=True)
class OutputScheme:
    """Every scheme is symmetric."""

    format: str
    bits: int = 8
    floating: bool = False
    activations: Literal["token", "static"] | None = None
    group: int | None = None
    cache: torch.dtype | None = None

    @property
    def largest(self) -> float:
        return LARGEST[torch.float8_e4m3fn] if self.floating else 2.0 ** (self.bits - 1) - 1

    @property
    def least(self) -> float:
        """Kernels may negate a byte, so -128 is left unused."""
        return -self.largest - (self.bits == 4)

    def tensors(self, levels: Tensor, steps: Tensor) -> dict[str, Tensor]:
        """Of one module."""
        if self.format != "pack-quantized":
            return {"weight": levels.to(torch.float8_e4m3fn if self.floating else torch.int8), "weight_scale": steps}
        codes = (levels + 2 ** (self.bits - 1)).to(torch.uint8)
        packed = codes[:, ::2] | codes[:, 1::2] << 4 if self.bits == 4 else codes
        words = torch.nn.functional.pad(packed, (0, -packed.shape[1] % 4)).view(torch.int32)
        return {"weight_packed": words, "weight_scale": steps, "weight_shape": torch.tensor(levels.shape)}

    def config(self, model: ModelDescription) -> dict[str, Any]:
        names = model.build
        assert isinstance(names, TensorNames)
        weights = _arguments(self.bits, self.floating, "group" if self.group else "channel", self.group)
        strategy = {"token": "token", "static": "tensor", None: None}[self.activations]
        group = {"targets": ["Linear"], "format": self.format, "weights": weights}
        # transformers may give the head its usual name in place of the stored one.
        kept = dict.fromkeys([names.head.module, "lm_head", *(names.projections or ())])
        kept |= dict.fromkeys(names.layer_inputs or ())
        kept |= dict.fromkeys(module for each in layer_matrices(model, ["router"]) for module in each.modules)
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": self.format,
            "config_groups": {
                "group_0": group | {"input_activations": strategy and _arguments(8, self.floating, strategy)}
            },
            "ignore": [rf"re:(.*\.)?{re.escape(module)}$" for module in kept],
            "kv_cache_scheme": self.cache and _arguments(8, self.cache.is_floating_point, "attn_head"),
        }


_SCHEMES = {
    "w8a8": OutputScheme("int-quantized", activations="token"),
    "w8a8-static": OutputScheme("int-quantized", activations="static"),
    "w8a16": OutputScheme("pack-quantized"),
    "w4a16": OutputScheme("pack-quantized", bits=4),
    "fp8": OutputScheme("float-quantized", floating=True, activations="token"),
}


def choose_scheme(options: QuantizeOptions, model: ModelDescription) -> OutputScheme:
    """Refuses what transformers could not load."""
    names, kind = model.build, model.config.values["model_type"]
    assert isinstance(names, TensorNames)
    if names.within:
        raise StartupError(f"{kind} takes images, which a text cannot calibrate; serve it with --quantize instead")
    if any(source.transposed for source in layer_matrices(model)):
        raise StartupError(
            f"{kind} keeps its weights in Conv1D modules, which compressed-tensors cannot hold; "
            "serve it with --quantize instead"
        )
    if options.kv_scales and not names.layer.qkv.modules[-1].endswith(".v_proj"):
        raise StartupError(
            f"--kv-scales cannot be written for {kind}, since transformers reads none beside its fused "
            f"{names.layer.qkv.modules[0]}; leave it out, and serve with --kv-cache-dtype {options.kv_scales}"
        )
    if options.kv_scales and any(each != model.spec.attention for each in model.spec.other_attentions):
        raise StartupError(
            f"--kv-scales cannot be written for {kind}, since its layers differ in their heads; "
            f"leave it out, and serve with --kv-cache-dtype {options.kv_scales}"
        )
    scheme = replace(_SCHEMES[options.scheme], cache=CACHE_TYPES.get(options.kv_scales or ""))
    if scheme.bits == 8:
        if options.group_size:
            raise StartupError(f"--group-size is for --scheme w4a16; {options.scheme} has a scale for each output")
        return scheme
    depths = sorted({source.depth for source in layer_matrices(model)})
    for group in [options.group_size] if options.group_size else _GROUPS:
        if not any(depth % group for depth in depths):
            return replace(scheme, group=group)
    raise StartupError(
        f"the matrices of this model have {' and '.join(map(str, depths))} inputs, which groups of {group} do not "
        "divide; give a --group-size that does, or take an 8-bit --scheme"
    )


def layer_matrices(model: ModelDescription, roles: Collection[str] = LAYER_ROLES) -> list[LinearSource]:
    """By default, those that get quantized."""
    assert isinstance(model.build, TensorNames)
    parameters = (each for layer in model.layers for each in layer.parameters(model.build.layer).values())
    return [each for each in parameters if isinstance(each, LinearSource) and each.role in roles]


def _arguments(bits: int, floating: bool, strategy: str, group: int | None = None) -> dict[str, Any]:
    kind = {"num_bits": bits, "type": "float" if floating else "int", "symmetric": True}
    return kind | {"strategy": strategy, "group_size": group, "dynamic": strategy == "token"}
