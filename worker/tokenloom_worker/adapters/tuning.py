"""What an adapter does to its base, whatever its files looked like."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Edit:
    """One module's weight becomes `weight + scale * left @ right`. Rows are those of `Shape`."""

    weight: Tensor | None = None  # [rows, depth] in place of the base's; [rows] in a norm
    bias: Tensor | None = None  # in place of the base's
    left: Tensor | None = None  # [rows, rank]
    right: Tensor | None = None  # [rank, depth]
    scale: float = 1.0
    extra_bias: Tensor | None = None  # it is scaled too
    magnitude: Tensor | None = None  # DoRA: the length that each output's weights are then given

    @property
    def rows(self) -> int | None:
        return next((len(each) for each in (self.weight, self.left) if each is not None), None)


@dataclass(frozen=True)
class Tuning:
    edits: Mapping[str, Edit] = field(default_factory=dict)  # by module
    vocab_size: int | None = None  # if its own tensors have a row for each token
    prompt: Tensor | None = None  # [virtual tokens, embedding size]
    prefix: Tensor | None = None  # [virtual tokens, layers, keys and values, KV heads, head size]
    prefix_has_positions: bool = True
    trained_on: str = ""  # the base that its config names
    tower: Mapping[str, Edit] = field(default_factory=dict)  # by the name of a vision tower's parameter

    @property
    def kind(self) -> str:
        return "prompt" if self.prompt is not None else "lora" if self.prefix is None else "prefix"

    @property
    def virtual_tokens(self) -> int:
        return next((len(each) for each in (self.prompt, self.prefix) if each is not None), 0)
