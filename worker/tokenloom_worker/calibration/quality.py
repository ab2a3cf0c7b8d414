"""How far a model's predictions are from those of its original."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quality:
    original_perplexity: float
    perplexity: float
    error: float  # the standard error of `change`, with tokens taken as independent
    divergence: float  # Kullback-Leibler, from the original, in nats for each token
    agreement: float  # how often both have the same best token

    @property
    def change(self) -> float:
        return self.perplexity / self.original_perplexity - 1


def compare(original: Iterable[Tensor], changed: Iterable[Tensor], targets: Tensor) -> Quality:
    """Both give logits in the same pieces, with a row for each target."""
    pieces, done = [], 0
    for pair in zip(original, changed, strict=True):
        before, after = (logits.float().log_softmax(1) for logits in pair)
        wanted = targets[done : (done := done + len(before)), None].to(before.device)
        losses = (-each.gather(1, wanted)[:, 0] for each in (before, after))
        divergence, same = (before.exp() * (before - after)).sum(1), before.argmax(1) == after.argmax(1)
        pieces.append(torch.stack([*losses, divergence, same.float()]).cpu())
    rows = torch.cat(pieces, 1).double()
    first, second = rows[:2].mean(1).exp().tolist()
    error = second / first * float((rows[1] - rows[0]).std(correction=0)) / math.sqrt(done)
    return Quality(first, second, error, *rows[2:].mean(1).tolist())
