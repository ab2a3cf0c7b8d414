"""What `quantize(bits)` of ChatGLM and of Baichuan-13B saves: signed levels, and a scale for each output."""

from dataclasses import dataclass

import torch

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import Codes
from tokenloom_worker.weights.checkpoint import Shapes, TensorInfo
from tokenloom_worker.weights.formats.storage import Module, Opened, Settings, Storage, packed_words, unpack


@spelled("_Signed(coding={coding}, scattered={scattered}, scale={scale}, in_words={in_words})")
@dataclass(frozen=True)
class _Signed(Storage):
    scale: str  # that tensor's kind
    in_words: bool  # Baichuan's nibbles: eight in an int32, the lowest first. ChatGLM's: the first is the high one.

    def shapes(self, module: Module) -> Shapes:
        bits, depth = self.coding.bits, module.depth
        length, dtype = (packed_words(depth, bits), "int32") if self.in_words else (-(-depth * bits // 8), "int8")
        shape = (length, module.width) if self._turned else (module.width, length)
        return {"weight": TensorInfo(shape, dtype), self.scale: (module.width,)}

    def open(self, module: Module) -> Opened:
        scales, bits = module.scales(self.scale)[:, None], self.coding.bits

        def read(rows: slice) -> Codes:
            stored = module.read("weight", slice(None), rows).t() if self._turned else module.read("weight", rows)
            stored = stored.view(torch.uint8)
            stored = stored >> 4 | stored << 4 if bits == 4 and not self.in_words else stored
            return Codes(self.coding, unpack(stored, bits, module.depth) ^ 2 ** (bits - 1), scales[rows])

        return Opened(read)

    @property
    def _turned(self) -> bool:
        """Baichuan keeps 8 bits as [inputs, outputs]."""
        return self.scale == "scale" and self.coding.bits == 8


class ChatGlm:
    def __init__(self, config: Settings) -> None:
        self._bits = config.choice("quantization_bit", [4, 8])
        self.name = f"chatglm {self._bits}-bit"

    def storage(self, module: Module) -> Storage | None:
        scale, stored = "scale" if module.info("scale") else "weight_scale", module.info("weight")
        if not module.holds(scale) and (not stored or stored.is_float):
            return None
        return _Signed(module.coding(self._bits), scale, in_words=stored is not None and stored.dtype == "int32")
