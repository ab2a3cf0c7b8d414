"""The definition of sampling: mask, penalties, temperature, top-k, top-p, min-p, then one uniform number."""

import numpy as np
import torch
from torch import Tensor

from tokenloom_worker.ops.batch import SamplingBatch


def sample_row(
    logits: Tensor,  # [vocabulary]
    batch: SamplingBatch,
    row: int,
) -> Tensor:
    temperature, top_k, top_p, min_p, penalty, uniform = batch.settings[row].tolist()
    logits = logits.to(torch.float32, copy=True)
    if batch.masks is not None:
        allowed = np.unpackbits(batch.masks[row].view(np.uint8), count=len(logits), bitorder="little")
        logits += torch.from_numpy(allowed).to(logits).log()
    edits = slice(*batch.edit_starts[row : row + 2])
    if edits.stop > edits.start:
        ids, offsets, repeated = (
            torch.from_numpy(column[edits]).to(logits.device)
            for column in (batch.edit_ids, batch.edit_offsets, batch.edit_repeated)
        )
        old = logits[ids]
        logits[ids] = torch.where(repeated, torch.where(old > 0, old / penalty, old * penalty), old) + offsets

    peak = logits.max()
    if temperature == 0:
        return torch.where(peak.isfinite(), logits.argmax(), -1)

    # Tokens tied with the last one that a filter keeps stay too.
    weights = ((logits - peak) / temperature).exp()
    if 0 < top_k < len(logits):
        weights = weights * (logits >= logits.topk(int(top_k)).values[-1])
    if top_p < 1:
        ordered, order = logits.sort(descending=True)
        mass = weights[order].cumsum(0)
        weights = weights * (logits >= ordered[(mass < top_p * mass[-1]).sum()])
    weights = weights * (weights >= min_p)

    mass = weights.cumsum(0)
    passed = (mass > uniform * mass[-1]) | (mass == mass[-1])
    return torch.where(peak.isfinite(), (passed & (weights > 0)).int().argmax(), -1)
