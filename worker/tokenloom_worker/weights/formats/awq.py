"""AWQ checkpoints in the `gemm` layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import Codes
from tokenloom_worker.weights.checkpoint import Shapes, TensorInfo
from tokenloom_worker.weights.formats.overrides import Dynamic
from tokenloom_worker.weights.formats.storage import (
    Inputs,
    Module,
    Opened,
    Settings,
    Storage,
    packed_words,
    read_scales,
    unpack,
)

_ACTIVATIONS = ("act", "gelu_impl")


@spelled("_Packed(coding={coding}, scattered={scattered})")
@dataclass(frozen=True)
class _Packed(Storage):
    def shapes(self, module: Module) -> Shapes:
        groups, words = self.coding.groups(module.depth), packed_words(module.width, 4)
        return {
            "qweight": TensorInfo((module.depth, words), "int32"),
            "qzeros": TensorInfo((groups, words), "int32"),
            "scales": (groups, module.width),
        }

    def open(self, module: Module) -> Opened:
        scales, zeros = module.scales("scales").t(), _by_output(module.read("qzeros"))

        def read(rows: slice) -> Codes:
            words = slice(rows.start // 8, packed_words(rows.stop, 4))
            codes = _by_output(module.read("qweight", slice(None), words))[rows.start % 8 :][: rows.stop - rows.start]
            return Codes(self.coding, codes, scales[rows], zeros[rows])

        return Opened(read, Inputs(factor=_input_factor(module)))


class Awq:
    name = "awq 4-bit"

    def __init__(self, settings: Settings) -> None:
        self._group, self._dynamic = _read_group(settings), Dynamic.read(settings, _read_group)
        self._skipped = settings.names("modules_to_not_convert")

    def storage(self, module: Module) -> Storage | None:
        group = self._dynamic.find(module, self._group) if module.holds("qweight", self._skipped) else None
        return awq_storage(module, module.depth if group == -1 else group) if group else None


def awq_storage(module: Module, group: int | None) -> Storage:
    return _Packed(module.coding(4, group, zeros=True))


def _read_group(settings: Settings) -> int:
    """-1 for all inputs."""
    settings.choice("w_bit" if settings.get("w_bit") else "bits", [4], 4)
    settings.choice("version" if settings.get("version") else "format", ["gemm"], "gemm")
    settings.choice("zero_point", [True], True)
    return settings.group("q_group_size" if settings.get("q_group_size") else "group_size", 128) or -1


def _by_output(words: Tensor) -> Tensor:
    """A word holds four even outputs, then the four odd ones."""
    nibbles = unpack(words, 4, 8 * words.shape[1])
    return torch.unflatten(nibbles, 1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)


def _input_factor(module: Module) -> Tensor | None:
    """Where no matrix before it can take up its scales, the activation's output is divided by them."""
    for activation in _ACTIVATIONS if module.source.role == "block_output" else ():
        if stored := module.checkpoint.info(name := f"{module.name.rpartition('.')[0]}.{activation}.scales"):
            if stored.shape != (module.depth,):
                raise module.refusal("qweight", f"has {module.depth} inputs, but {name} is {list(stored.shape)}")
            return 1 / read_scales(module.checkpoint, name, positive=True)
    return None
