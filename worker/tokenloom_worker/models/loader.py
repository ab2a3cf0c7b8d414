"""Builds a rank's share of the decoder from a checkpoint, following a family's spec and tensor names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tokenloom_worker.models.decoder import Decoder, Layer
from tokenloom_worker.models.rotary import rotary_table
from tokenloom_worker.models.share import Share
from tokenloom_worker.models.spec import ModelSpec, Projection, TensorNames
from tokenloom_worker.ops.interface import Device, Norm
from tokenloom_worker.parallel.peers import Peers
from tokenloom_worker.weights.checkpoint import Checkpoint, Shapes
from tokenloom_worker.weights.linear import LinearSource, WeightFormat

Progress = Callable[[int, int], None]  # bytes loaded, and bytes to load
# By field of `Decoder` or `Layer`: where a matrix comes from, or a norm's module name.
_Parts = dict[str, LinearSource | str]


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    names: TensorNames
    share: Share
    checkpoint: Checkpoint
    format: WeightFormat
    device: Device

    def shapes(self) -> Shapes:
        """Every tensor of the whole model."""
        shapes: dict[str, tuple[int, ...]] = {}
        for parts in (self._first_parts(), self._last_parts(), *map(self._layer_parts, range(self.spec.layers))):
            for part in parts.values():
                if isinstance(part, str):
                    shapes |= dict.fromkeys(self._norm_tensors(part), (self.spec.hidden_size,))
                else:
                    shapes |= self.format.shapes(part)
        return shapes

    def nbytes(self) -> int:
        """Of the matrices in this share, at most."""
        return sum(map(self._nbytes, (self._outer_parts(), *map(self._layer_parts, self.share.layers))))

    def load(self, positions: int, peers: Peers | None, progress: Progress) -> Decoder:
        """`positions` is the longest context that will be served."""
        spec, outer, total = self.spec, self._outer_parts(), self.nbytes()
        done = self._nbytes(outer)
        if self.names.tied_head and {"embedding", "head"} <= outer.keys() and self._head_is_a_copy():
            del outer["head"]
        loaded = self._load(outer)  # the largest tensors first, while there is most room for their temporary copies
        if "final_norm" in loaded and "head" not in loaded:
            loaded["head"] = loaded["embedding"]
        layers = {}
        for index in self.share.layers:
            progress(done, total)
            parts = self._layer_parts(index)
            layers[index], done = Layer(**self._load(parts)), done + self._nbytes(parts)
        progress(done, total)
        table = rotary_table(spec.rotary, positions).to(self.device.place) if spec.rotary else None
        return Decoder(spec, self.share, self.device.ops, peers, table, layers, **loaded)

    def _head_is_a_copy(self) -> bool:
        """A head that is declared tied but stored too often is. If it differs, it was trained apart."""
        names, hidden = self.names, slice(0, self.spec.hidden_size)
        own = [
            (rows, hidden) for _, rows in self._table(names.head, self.spec.vocab_size, self.share.vocabulary).runs()
        ]
        heads, embeddings = (self.checkpoint.read(f"{module}.weight", own) for module in (names.head, names.embedding))
        return all(map(torch.equal, heads, embeddings))

    def _nbytes(self, parts: _Parts) -> int:
        return sum(self.format.nbytes(part) for part in parts.values() if not isinstance(part, str))

    def _load(self, parts: _Parts) -> dict[str, Any]:
        return {
            field: self._load_norm(part) if isinstance(part, str) else self.format.load(part, self.checkpoint)
            for field, part in parts.items()
        }

    def _norm_tensors(self, module: str) -> list[str]:
        return [f"{module}.weight", f"{module}.bias"] if self.spec.norm.bias else [f"{module}.weight"]

    def _load_norm(self, module: str) -> Norm:
        weight, *bias = (
            self.checkpoint.read(name)[0].to(self.device.place, torch.float32, copy=True)
            for name in self._norm_tensors(module)
        )
        return Norm(weight, bias[0] if bias else None, self.spec.norm.eps, self.spec.norm.center)

    def _outer_parts(self) -> _Parts:
        parts = self._first_parts() if self.share.layers.start == 0 else {}
        if self.share.layers.stop == self.spec.layers:
            last = self._last_parts()
            if last["head"] == parts.get("embedding"):
                del last["head"]
            parts |= last
        return parts

    def _table(self, module: str, entries: int, own: range) -> LinearSource:
        return LinearSource({module: entries}, self.spec.hidden_size, [own], range(self.spec.hidden_size))

    def _first_parts(self) -> _Parts:
        spec, names = self.spec, self.names
        parts: _Parts = {"embedding": self._table(names.embedding, spec.vocab_size, self.share.vocabulary)}
        if names.learned_positions:
            positions = spec.max_positions
            parts["learned_positions"] = self._table(names.learned_positions, positions, range(positions))
        return parts

    def _last_parts(self) -> _Parts:
        names = self.names
        head = names.head if not names.tied_head or f"{names.head}.weight" in self.checkpoint else names.embedding
        return {"final_norm": names.final_norm, "head": self._table(head, self.spec.vocab_size, self.share.vocabulary)}

    def _layer_parts(self, index: int) -> _Parts:
        spec, names, share, layer = self.spec, self.names, self.share, self.names.layer.format(index)
        attention, mlp, hidden, size = spec.attention, spec.mlp, spec.hidden_size, spec.attention.head_size
        queries, keys, whole = attention.heads * size, attention.kv_heads * size, range(hidden)

        def source(
            stored: Projection, widths: list[int], depth: int, outputs: list[range], inputs: range, gated: bool = False
        ) -> LinearSource:
            widths = [sum(widths)] if len(stored.modules) == 1 else widths
            modules = {f"{layer}.{module}": width for module, width in zip(stored.modules, widths, strict=True)}
            return LinearSource(modules, depth, outputs, inputs, stored.bias, gated, stored.transposed)

        qkv = [_scaled(heads, size) for heads in self._stored_heads()]
        mlp_in = [_moved(share.mlp, part * mlp.width) for part in range(2 if mlp.gated else 1)]
        return {
            "attention_norm": f"{layer}.{names.attention_norm}",
            "qkv": source(names.qkv, [queries, keys, keys], hidden, qkv, whole),
            "attention_out": source(names.attention_out, [hidden], queries, [whole], _scaled(share.heads, size)),
            "mlp_norm": f"{layer}.{names.mlp_norm}",
            "mlp_in": source(names.mlp_in, [mlp.width] * len(mlp_in), hidden, mlp_in, whole, gated=mlp.gated),
            "mlp_out": source(names.mlp_out, [hidden], mlp.width, [whole], share.mlp),
        }

    def _stored_heads(self) -> list[range]:
        """Where this share's query heads are among the stored heads, then its keys, then its values."""
        attention, share = self.spec.attention, self.share
        if self.names.qkv_layout == "stacked":
            offsets = (attention.heads, attention.heads + attention.kv_heads)
            return [share.heads, *(_moved(share.kv_heads, offset) for offset in offsets)]
        group = attention.heads // attention.kv_heads
        stored = [head + 2 * (head // group) for head in share.heads]
        stored += [kv_head * (group + 2) + group + part for part in (0, 1) for kv_head in share.kv_heads]
        return [range(head, head + 1) for head in stored]


def _scaled(items: range, size: int) -> range:
    return range(items.start * size, items.stop * size)


def _moved(items: range, offset: int) -> range:
    return range(items.start + offset, items.stop + offset)
