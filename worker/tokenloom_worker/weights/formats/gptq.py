"""GPTQ checkpoints, MOSS's among them."""

from dataclasses import dataclass

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import Codes
from tokenloom_worker.weights.checkpoint import Outline, Shapes
from tokenloom_worker.weights.formats.storage import Inputs, Module, Opened, Settings, Storage, packed_words, unpack

_BITS = (2, 3, 4, 8)


@spelled("_Packed(coding={coding}, scattered={scattered}, bits={bits}, zero_offset={zero_offset}, wraps={wraps})")
@dataclass(frozen=True)
class _Packed(Storage):
    bits: int  # as stored
    zero_offset: int
    wraps: bool  # whether a zero of 0, less the offset, was stored as all ones

    def shapes(self, module: Module) -> Shapes:
        groups = self.coding.groups(module.depth)
        shapes: Shapes = {
            "qweight": Outline((packed_words(module.depth, self.bits), module.width), "int32"),
            "qzeros": Outline((groups, packed_words(module.width, self.bits)), "int32"),
            "scales": (groups, module.width),
        }
        return {**shapes, "g_idx": module.integers("g_idx", module.depth)} if module.outline("g_idx") else shapes

    def open(self, module: Module) -> Opened:
        scales = module.scales("scales").t()
        zeros = unpack(module.read("qzeros"), self.bits, module.width).t().short() + self.zero_offset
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

    @property
    def name(self) -> str:
        return f"gptq {self.bits}-bit"

    def storage(self, module: Module) -> Storage | None:
        if not module.holds("qweight", head=self.head):
            return None
        coding = module.coding(self.bits, self.group, zeros=True)
        return _Packed(coding, self.bits, self.zero_offset, self.wraps, scattered=self.reordered and bool(coding.group))


def gptq(settings: Settings) -> Gptq:
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    first = settings.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq"
    settings.choice("is_marlin_format", [False], False)
    reordered = settings.flag("desc_act") and not settings.flag("static_groups")
    bits, group = settings.choice("bits", _BITS), settings.group("group_size", -1)
    return Gptq(bits, group, reordered, zero_offset=int(first), head=settings.flag("lm_head"))


def moss(config: Settings) -> Gptq:
    """Its config does not say whether the inputs are reordered, so they may be."""
    return Gptq(config.choice("wbits", _BITS), config.group("groupsize", 128), reordered=True, wraps=False)
