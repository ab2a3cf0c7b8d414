"""Builds the decoder from a checkpoint, following a family's spec and tensor names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom_worker.models.decoder import Decoder, Layer
from tokenloom_worker.models.rotary import rotary_table
from tokenloom_worker.models.spec import AttentionSpec, ModelSpec, Projection, TensorNames
from tokenloom_worker.ops.interface import Device, Norm
from tokenloom_worker.weights.checkpoint import Checkpoint, Shapes
from tokenloom_worker.weights.linear import LinearSource, WeightFormat

# By field of `Decoder` or `Layer`: where a matrix comes from, or a norm's module name.
_Parts = dict[str, LinearSource | str]


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    names: TensorNames
    checkpoint: Checkpoint
    format: WeightFormat
    device: Device

    def shapes(self) -> Shapes:
        """Every tensor that `load` reads."""
        shapes: dict[str, tuple[int, ...]] = {}
        for parts in (self._outer_parts(), *map(self._layer_parts, range(self.spec.layers))):
            for part in parts.values():
                if isinstance(part, str):
                    shapes |= dict.fromkeys(self._norm_tensors(part), (self.spec.hidden_size,))
                else:
                    shapes |= self.format.shapes(part)
        return shapes

    def load(self, positions: int) -> Decoder:
        """`positions` is the longest context that will be served."""
        spec, names, outer = self.spec, self.names, self._outer_parts()
        # A head that is declared tied but stored too is often a copy. If it differs, it was trained apart.
        if names.tied_head and "head" in outer:
            read = self.checkpoint.read
            if torch.equal(read(f"{names.head}.weight"), read(f"{names.embedding}.weight")):
                del outer["head"]
        loaded = self._load(outer)  # the largest tensors first, while there is most room for their temporary copies
        layers = {index: Layer(**self._load(self._layer_parts(index))) for index in range(spec.layers)}
        loaded.setdefault("head", loaded["embedding"])
        loaded.setdefault("learned_positions", None)
        table = rotary_table(spec.rotary, positions).to(self.device.place) if spec.rotary else None
        return Decoder(spec=spec, ops=self.device.ops, rotary_table=table, layers=layers, **loaded)

    def _load(self, parts: _Parts) -> dict[str, Any]:
        return {
            field: self._load_norm(part) if isinstance(part, str) else self.format.load(part, self.checkpoint)
            for field, part in parts.items()
        }

    def _norm_tensors(self, module: str) -> list[str]:
        return [f"{module}.weight", f"{module}.bias"] if self.spec.norm.bias else [f"{module}.weight"]

    def _load_norm(self, module: str) -> Norm:
        weight, *bias = (
            self.checkpoint.read(name).to(self.device.place, torch.float32, copy=True)
            for name in self._norm_tensors(module)
        )
        return Norm(weight, bias[0] if bias else None, self.spec.norm.eps, self.spec.norm.center)

    def _outer_parts(self) -> _Parts:
        spec, names = self.spec, self.names
        parts: _Parts = {
            "embedding": LinearSource({names.embedding: spec.vocab_size}, spec.hidden_size),
            "final_norm": names.final_norm,
        }
        if not names.tied_head or f"{names.head}.weight" in self.checkpoint:
            parts["head"] = LinearSource({names.head: spec.vocab_size}, spec.hidden_size)
        if names.learned_positions:
            parts["learned_positions"] = LinearSource({names.learned_positions: spec.max_positions}, spec.hidden_size)
        return parts

    def _layer_parts(self, index: int) -> _Parts:
        spec, names, layer = self.spec, self.names, self.names.layer.format(index)
        attention, mlp, hidden = spec.attention, spec.mlp, spec.hidden_size
        queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size

        def source(stored: Projection, widths: Sequence[int], depth: int, **layout: Any) -> LinearSource:
            widths = [sum(widths)] if len(stored.modules) == 1 else widths
            modules = {f"{layer}.{module}": width for module, width in zip(stored.modules, widths, strict=True)}
            return LinearSource(modules, depth, stored.bias, transposed=stored.transposed, **layout)

        order = _ungroup(attention) if names.qkv_layout == "grouped" else None
        return {
            "attention_norm": f"{layer}.{names.attention_norm}",
            "qkv": source(names.qkv, [queries, keys, keys], hidden, order=order),
            "attention_out": source(names.attention_out, [hidden], queries),
            "mlp_norm": f"{layer}.{names.mlp_norm}",
            "mlp_in": source(names.mlp_in, [mlp.width] * (2 if mlp.gated else 1), hidden, gated=mlp.gated),
            "mlp_out": source(names.mlp_out, [hidden], mlp.width),
        }


def _ungroup(attention: AttentionSpec) -> Tensor:
    """The stored rows of all queries, then all keys, then all values."""
    rows = torch.arange((attention.heads + 2 * attention.kv_heads) * attention.head_size)
    groups = rows.view(attention.kv_heads, -1, attention.head_size)
    return torch.cat([groups[:, :-2].flatten(), groups[:, -2].flatten(), groups[:, -1].flatten()])
