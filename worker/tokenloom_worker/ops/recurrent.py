"""The weights and rules of the ops that carry a state from token to token."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

MOST_TAPS, LARGEST_HEAD = 16, 512  # that the kernels take


class ConvolutionShape(NamedTuple):
    channels: int
    taps: int
    gated: bool = False  # x then has three parts: the first times the third is convolved, and the second gates that

    @property
    def state(self) -> tuple[int, ...]:
        return self.taps - 1, self.channels


@dataclass(frozen=True)
class Convolution:
    """Of each channel alone, over a token and those before it."""

    shape: ConvolutionShape
    weight: Tensor  # [taps, channels] float32, the oldest token's tap first
    bias: Tensor | None  # [channels] float32
    silu: bool  # whether the sum is activated


class ScanShape(NamedTuple):
    heads: int
    key_heads: int  # consecutive heads share a query and a key
    key_size: int
    value_size: int
    delta: bool  # a gated delta net, not Mamba-2

    @property
    def state(self) -> tuple[int, ...]:
        return self.heads, self.key_size, self.value_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.heads * self.value_size

    @property
    def input_width(self) -> int:
        """Of the queries, the keys and the values."""
        return 2 * self.key_width + self.value_width

    @property
    def control_width(self) -> int:
        """Of each head's b, in a delta net, and then of each head's a."""
        return self.heads * (1 + self.delta)


@dataclass(frozen=True)
class Scan:
    """Each head has a state S, [key size, value size], which a token with query q, key k and value v changes.

    First S fades: S *= exp(-rate * step), where step = softplus(a + step_bias), within `step_limit`. Then,
    - in a gated delta net, with q and k at unit length: S += k (v - k S) sigmoid(b), giving q S / sqrt(key size);
    - in Mamba-2, whose names for q, k and v are C, B and x: S += k v step, giving q S + skip v.
    """

    shape: ScanShape
    rates: Tensor  # [heads] float32, as are the next two
    step_bias: Tensor
    skip: Tensor | None = None  # Mamba-2 alone has it
    step_limit: tuple[float, float] = (0.0, math.inf)

    @staticmethod
    def of(
        shape: ScanShape,
        log_rates: Tensor,
        step_bias: Tensor,
        skip: Tensor | None = None,
        step_limit: tuple[float, float] = (0.0, math.inf),
    ) -> "Scan":
        """From a checkpoint's tensors. Powers are taken in float64, since torch's last bit differs by CPU."""
        return Scan(shape, log_rates.double().exp().float(), step_bias, skip, step_limit)
