"""The cosines and sines that the rotary op reads: one table for all steps, or where prompts matter, one for each."""

import torch
from torch import Tensor

from tokenloom_worker.models.spec import COLUMN_BITS, MASK_BITS, ModelSpec, RotarySpec
from tokenloom_worker.ops.batch import ForwardBatch
from tokenloom_worker.ops.interface import Ops


class Rotation:
    def __init__(self, spec: ModelSpec, rotary: RotarySpec, context: int, place: torch.device) -> None:
        self._rotary, self._open = rotary, spec.open_prompt is not None
        levels = _frequencies(rotary, rotary.stretch.level(context) if rotary.stretch else 0)
        self._levels, self._table = levels.to(place), None
        if len(levels) == 1 and not self._open:
            table = torch.empty(context, rotary.size)
            for rows in torch.arange(context).split(4096):  # the temporaries are several times the size of their result
                table[rows] = self._turn(torch.outer(rows.float(), levels[0]))
            self._table = table.to(place)
        self._axes = torch.tensor([*spec.images.axes] * 2, device=place) if spec.images.axes else None

    def prepare(self, ops: Ops, batch: ForwardBatch) -> tuple[Tensor | None, Tensor]:
        """The positions and the table for `Ops.rotary`."""
        if self._table is not None and self._axes is None:
            return batch.positions, self._table
        rows = self._rows if self._axes is None else self._rows_by_axis
        return None, ops.call(rows, self._rotary.size, batch.positions, batch.rope_lengths)

    def _rows_by_axis(self, positions: Tensor, places: Tensor) -> Tensor:
        """Each pair's entries come from the table's row for its own axis. In text the three are the same."""
        assert self._table is not None and self._axes is not None  # noqa: PT018
        by_axis = [positions, positions + (places >> COLUMN_BITS), positions + (places & ((1 << COLUMN_BITS) - 1))]
        return self._table.gather(0, torch.stack(by_axis, 1).long().index_select(1, self._axes))

    def _rows(self, positions: Tensor, rope_lengths: Tensor) -> Tensor:
        if not self._open:
            return self._turn(positions[:, None] * self._levels.index_select(0, rope_lengths))
        length, mask = rope_lengths >> MASK_BITS, rope_lengths & ((1 << MASK_BITS) - 1)
        both = torch.stack([torch.where(positions < length, positions, mask), (positions - length + 1).clamp(min=0)], 1)
        return self._turn((both[:, :, None] * self._levels.view(2, -1)).flatten(1))

    def _turn(self, angles: Tensor) -> Tensor:
        # Through float64, so that no entry depends on the table's length or on how threads divided it.
        angles = angles.double()
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * self._rotary.amplitude).float()


def _frequencies(rotary: RotarySpec, top_level: int) -> Tensor:  # [levels, pairs]
    plain, stretch = torch.tensor(rotary.frequencies), rotary.stretch
    if not stretch or not top_level:
        return plain[None]
    if stretch.rule == "switch":
        return torch.stack([plain, torch.tensor(stretch.frequencies)])
    # Raising the base by ratio^(size / (size - 2)) divides the last frequency by that ratio, and the first by 1.
    levels = torch.arange(top_level + 1).double()[:, None]
    ratios = 1 + stretch.factor * levels / stretch.trained if stretch.rule == "gradual" else 2 ** (levels + 1) - 1
    return (plain / ratios ** torch.linspace(0, 1, len(plain), dtype=torch.float64)).float()
