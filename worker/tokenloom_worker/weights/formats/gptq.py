"""GPTQ checkpoints, MOSS's among them."""

import re
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import Codes
from tokenloom_worker.weights.checkpoint import Shapes, TensorInfo
from tokenloom_worker.weights.formats.overrides import Dynamic
from tokenloom_worker.weights.formats.storage import Inputs, Module, Opened, Settings, Storage, packed_words, unpack

_BITS = (2, 3, 4, 8)
# GPTQModel took the first format's offset off whole words of zero points, so a zero point of 0 borrowed from the next.
# By bit width: what it took off each word in turn, and the first version that is taken to offset each field instead.
_WORD_OFFSETS = {2: (0x55555555,), 3: (0x24924924, 0x92492492, 0x49249249), 4: (0x11111111,), 8: (0x01010101,)}
_BY_FIELD_SINCE = {2: (7, 8), 3: (7, 0), 4: (7, 8), 8: (7, 8)}


@spelled(
    "_Packed(coding={coding}, scattered={scattered}, bits={bits}, zero_offset={zero_offset}, wraps={wraps})",
    optional={"by_word": "by_word"},
)
@dataclass(frozen=True)
class _Packed(Storage):
    bits: int  # as stored
    zero_offset: int
    wraps: bool  # whether a zero of 0, less the offset, was stored as all ones
    by_word: bool = False  # whether the offset is GPTQModel's

    def shapes(self, module: Module) -> Shapes:
        groups = self.coding.groups(module.depth)
        shapes: Shapes = {
            "qweight": TensorInfo((packed_words(module.depth, self.bits), module.width), "int32"),
            "qzeros": TensorInfo((groups, packed_words(module.width, self.bits)), "int32"),
            "scales": (groups, module.width),
        }
        return {**shapes, "g_idx": module.integers("g_idx", module.depth)} if module.info("g_idx") else shapes

    def open(self, module: Module) -> Opened:
        scales = module.scales("scales").t()
        words, offset = module.read("qzeros"), self.zero_offset
        if self.by_word:
            words, offset = _add_word_offsets(words, self.bits), 0
        zeros = unpack(words, self.bits, module.width).t().short() + offset
        zeros = zeros % 2**self.bits if self.wraps else zeros
        if zeros.max() > 255:
            raise module.refusal("qzeros", "holds a zero point of 256, which does not fit a byte")

        def read(rows: slice) -> Codes:
            codes = unpack(module.read("qweight", slice(None), rows).t(), self.bits, module.depth)
            return Codes(self.coding, codes, scales[rows], zeros[rows].byte())

        return Opened(read, Inputs(module.groups("g_idx", scales.shape[1])))


@dataclass(frozen=True)
class Gptq:
    bits: int
    group: int | None
    reordered: bool
    zero_offset: int = 1
    wraps: bool = True
    head: bool = False
    by_word: bool = False
    dynamic: Dynamic["Gptq"] = field(default_factory=Dynamic)

    @property
    def name(self) -> str:
        return f"gptq {self.bits}-bit"

    def storage(self, module: Module) -> Storage | None:
        own = self.dynamic.find(module, self) if module.holds("qweight", head=self.head) else None
        return own.packed(module) if own else None

    def packed(self, module: Module) -> Storage:
        coding = module.coding(self.bits, self.group, zeros=True)
        scattered = self.reordered and bool(coding.group)
        return _Packed(coding, self.bits, self.zero_offset, self.wraps, self.by_word, scattered=scattered)


def gptq(settings: Settings) -> Gptq:
    return replace(_read_settings(settings), dynamic=Dynamic.read(settings, _read_settings))


def _read_settings(settings: Settings) -> Gptq:
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    first = settings.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq"
    settings.choice("is_marlin_format", [False], False)
    settings.choice("pack_dtype", ["int32"], "int32")
    for key in ("rotation", "adapter"):  # GPTQModel applies these as it runs
        if settings.get(key):
            raise settings.error(key, "absent, since tokenloom does not implement it")
    reordered = settings.flag("desc_act") and not settings.flag("static_groups")
    bits, group = settings.choice("bits", _BITS), settings.group("group_size", -1)
    by_word = first and _offset_by_word(settings, bits)
    return Gptq(bits, group, reordered, zero_offset=int(first), head=settings.flag("lm_head"), by_word=by_word)


def moss(config: Settings) -> Gptq:
    """Its config does not say whether the inputs are reordered, so they may be."""
    return Gptq(config.choice("wbits", _BITS), config.group("groupsize", 128), reordered=True, wraps=False)


def _offset_by_word(settings: Settings, bits: int) -> bool:
    writer = re.search(r"\bgptqmodel:(\d{1,4})\.(\d{1,4})", str(settings.section("meta").get("quantizer")).lower())
    if not writer or (int(writer[1]), int(writer[2])) >= _BY_FIELD_SINCE[bits]:
        return False
    # Symmetric weights have no zero point of 0, so both ways agree; but the offsets for 3 bits are not all ones.
    return bits == 3 or not settings.flag("sym", True) or bool(settings.get("dynamic"))


def _add_word_offsets(words: Tensor, bits: int) -> Tensor:  # [groups, words] int32
    offsets = torch.tensor(_WORD_OFFSETS[bits])
    return (words.long() + offsets[torch.arange(words.shape[1]) % len(offsets)]).int()
