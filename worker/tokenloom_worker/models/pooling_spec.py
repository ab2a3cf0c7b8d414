"""The head of a model that embeds or reranks, as data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tokenloom.identity import spelled
from tokenloom_worker.ops.interface import Activation
from tokenloom_worker.ops.pooling import PoolingMode


@spelled("Dense(module={module}, width={width}, bias={bias}, activation={activation}, residual={residual})")
@dataclass(frozen=True)
class Dense:
    module: str
    width: int
    bias: bool = True
    activation: Activation | Literal["tanh"] = "none"
    residual: bool = False  # the input is added, through a matrix of its own if it has another width


@spelled("LayerNorm(module={module}, eps={eps}, bias={bias})")
@dataclass(frozen=True)
class LayerNorm:
    module: str
    eps: float = 1e-5
    bias: bool = True


@spelled("Normalize()")
@dataclass(frozen=True)
class Normalize:
    """To length 1."""


@spelled("TokenLogits(tokens={tokens})")
@dataclass(frozen=True)
class TokenLogits:
    """Of the language model's head. The score is that of "yes", less that of any "no"."""

    tokens: tuple[int, ...]


Stage = Dense | LayerNorm | Normalize | TokenLogits


@spelled("PoolingSpec(modes={modes}, stages={stages}, include_prompt={include_prompt}, sigmoid={sigmoid})")
@dataclass(frozen=True)
class PoolingSpec:
    modes: Sequence[PoolingMode]  # their results are joined
    stages: Sequence[Stage] = ()
    include_prompt: bool = True
    sigmoid: bool = False  # of a reranker's score

    @property
    def normalizes(self) -> bool:
        return bool(self.stages) and isinstance(self.stages[-1], Normalize)

    def widths(self, hidden_size: int) -> list[int]:
        """Of the pooled vector, and after each stage."""
        widths = [hidden_size * len(self.modes)]
        for stage in self.stages:
            if isinstance(stage, TokenLogits):
                widths.append(len(stage.tokens))
            else:
                widths.append(stage.width if isinstance(stage, Dense) else widths[-1])
        return widths
