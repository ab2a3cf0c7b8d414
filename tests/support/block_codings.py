"""The codings of files whose weights come in small blocks."""

import torch

from tokenloom_worker.ops.codes import MXFP4, NVFP4, Coding, Rounding
from tokenloom_worker.weights.formats import ggml_blocks

BLOCK_CODINGS = {name: coding for name, coding in ggml_blocks.CODINGS.items() if coding.blocked and coding != MXFP4} | {
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
    "fp8 in blocks": Coding(8, "e4m3", 128, rounding=Rounding(torch.float8_e4m3fn)),
}
