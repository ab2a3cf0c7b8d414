"""Random blocks of GGUF's types, with the values that the `gguf` package gives them."""

import gguf
import numpy as np
import torch

# Where a block has float16 factors, in bytes.
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,)}
_HALVES |= {"Q6_K": (208,), "MXFP4": (), "NVFP4": ()}


def random_blocks(name, outputs, depth, seed=0):
    """Returns [outputs, bytes] and the weights. Every bit is random, but for the exponents of the outermost scales."""
    kind, generator = gguf.GGMLQuantizationType[name], np.random.default_rng(seed)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (outputs * depth // size, block_bytes), np.uint8)
    for place in _HALVES.get(name, (0,)):
        blocks[:, place : place + 2] = generator.normal(0, 1e-3, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = generator.integers(116, 123, len(blocks))
    if name == "NVFP4":
        blocks[:, :4] &= 63
    rows = blocks.reshape(outputs, -1)
    return torch.from_numpy(rows), torch.from_numpy(gguf.quants.dequantize(rows, kind))
