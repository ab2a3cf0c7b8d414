"""Builds a vision tower without weights, and then gives it the checkpoint's."""

import importlib.util
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils import parametrize

from tokenloom.errors import StartupError
from tokenloom_worker.inputs.contracts import ImageProcessor, Tower
from tokenloom_worker.models.views import subset
from tokenloom_worker.ops.device import Device
from tokenloom_worker.weights.containers.weight_file import WeightFile
from tokenloom_worker.weights.stored import StoredCheckpoint

_QUANTIZED = (".absmax", ".SCB", ".qweight", ".weight_scale", ".weight_scale_inv")


class WeightHooks(Protocol):
    """They change a parameter, which they are given with its name."""

    def on_load(self, key: str, weight: Tensor) -> Tensor: ...

    def on_use(self, key: str, weight: Tensor) -> Tensor: ...


def outline_tower(processor: ImageProcessor) -> Tower:
    """Its parameters have shapes and no memory. Buffers are real, since a checkpoint has only some."""
    packages = {"PIL": "pillow", "transformers": "transformers"}
    if missing := [package for module, package in packages.items() if not importlib.util.find_spec(module)]:
        raise StartupError(f"images need {' and '.join(missing)}; install that, or give --limit-images-per-request 0")
    with register_module_parameter_registration_hook(_hollow):
        try:
            return processor.build_tower()
        except StartupError:
            raise
        except Exception as error:  # transformers has no one type for this
            raise StartupError(f"the vision tower cannot be built from config.json: {error!r}") from None


def load_tower(
    tower: Tower, name: str, files: Sequence[WeightFile], dtype: torch.dtype, device: Device, hooks: WeightHooks
) -> Mapping[str, int]:
    """Returns the checksums of what it read. With no files, the weights are random."""
    if not files:
        _fill(tower.module, _random, dtype, device, hooks)
        return {}
    checkpoint = StoredCheckpoint(f"the vision tower of {name}", subset(files, tower.prefixes), "")
    if not any(checkpoint):
        raise StartupError(
            f"{name} has no weights of its vision tower; serve text alone with --limit-images-per-request 0"
        )
    if packed := next((key for key in checkpoint if key.endswith(_QUANTIZED)), None):
        raise StartupError(
            f"the vision tower of {name} is quantized (it has {packed}), and only the language model may be; "
            "take a checkpoint that skips the tower, or serve text alone with --limit-images-per-request 0"
        )
    stored = tower.module.state_dict()
    checkpoint.expect({key: tuple(tensor.shape) for key, tensor in stored.items()})
    for key, buffer in tower.module.named_buffers():
        if key in stored:
            buffer.copy_(checkpoint.read(key)[0])
    _fill(tower.module, lambda key, _: checkpoint.read(key)[0], dtype, device, hooks)
    return checkpoint.checksums


def _hollow(module: nn.Module, name: str, weight: Tensor) -> Any:
    return nn.Parameter(weight.to("meta"), requires_grad=False)


def _random(key: str, shape: torch.Size) -> Tensor:
    return 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))


def _fill(
    module: nn.Module, read: Callable[[str, torch.Size], Tensor], dtype: torch.dtype, device: Device, hooks: WeightHooks
) -> None:
    for key, outline in list(module.named_parameters()):
        path, _, own = key.rpartition(".")
        owner = module.get_submodule(path)
        weight = hooks.on_load(key, read(key, outline.shape)).to(device.place, dtype, copy=True)
        setattr(owner, own, nn.Parameter(weight, requires_grad=False))
        used = _Widened(device.activation_dtype, partial(hooks.on_use, key))
        parametrize.register_parametrization(owner, own, used, unsafe=True)
    module.to(device.place).eval()


class _Widened(nn.Module):
    """Widens a weight for each use. On most CPUs that is several times faster than computing in 16 bits."""

    def __init__(self, dtype: torch.dtype, hook: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._dtype, self._hook = dtype, hook

    def forward(self, weight: Tensor) -> Tensor:
        return self._hook(weight.to(self._dtype))
