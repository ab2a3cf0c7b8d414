"""The collectives of the ranks that divide one stage's tensors."""

from dataclasses import dataclass
from functools import reduce

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Peers:
    group: dist.ProcessGroup
    count: int
    ordered: bool  # whether sums must not depend on the batch

    def sum(self, x: Tensor) -> Tensor:
        """May overwrite x."""
        if not len(x):
            return x
        # An all-reduce adds in an order that depends on a value's place in the message. Two terms have no order.
        if self.ordered and self.count > 2:
            return reduce(Tensor.add, self._collect(x).unbind())
        x = x.contiguous()
        dist.all_reduce(x, group=self.group)
        return x

    def all_gather(self, x: Tensor) -> Tensor:  # [rows, width] -> [rows, count * width]
        return self._collect(x).transpose(0, 1).reshape(len(x), self.count * x.shape[1])

    def broadcast(self, x: Tensor) -> None:
        """Overwrites x with that of the first of them."""
        dist.broadcast(x, group=self.group, group_src=0)

    def _collect(self, x: Tensor) -> Tensor:  # [count, rows, width]
        every = x.new_empty((self.count * len(x), x.shape[1]))
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13
        gather(every, x.contiguous(), group=self.group)
        return every.view(self.count, *x.shape)
