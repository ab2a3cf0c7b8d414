"""Runs a step of whole texts: packs them into one batch, and turns its rows into each request's vectors or scores."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.protocol.pooling import Task
from tokenloom_worker.models.decoder import Decoder
from tokenloom_worker.models.heads.pooling import PoolingHead
from tokenloom_worker.models.runtime import ForwardPass
from tokenloom_worker.ops.batch import ForwardBatch, Sequences
from tokenloom_worker.ops.device import Device
from tokenloom_worker.ops.pooling import PackedTexts, PooledRows
from tokenloom_worker.scheduling.texts import Piece

Array = NDArray[np.int32]
_COLUMNS = 10  # the arguments of `_batch`


class _Batch(NamedTuple):
    forward: ForwardBatch  # its `logit_rows` are those that are pooled
    pooled: PooledRows


class PoolingRunner:
    """Steps of short requests have memory of their own, so that one can run while another step is under way."""

    def __init__(self, decoder: Decoder, device: Device, task: Task, short_tokens: int, most_tokens: int) -> None:
        assert decoder.spec.pooling
        self.device = device
        self._decoder, self._pooling, self._task = decoder, decoder.spec.pooling, task
        self._head = PoolingHead(decoder.spec, self._pooling).build(decoder.weights, decoder.runtime)
        self._between_layers: Callable[[], None] | None = None
        self._short, self._long = (
            device.ops.record(partial(self._forward, pauses), self._largest(tokens))
            for pauses, tokens in ((False, short_tokens), (device.on_host, most_tokens))
        )

    def run(self, pieces: Sequence[Piece], between_layers: Callable[[], None] | None = None) -> list[bytes]:
        """The results of each piece. Without `between_layers`, the step is one of short requests."""
        if between_layers:
            self._between_layers = between_layers
        result = (self._long if between_layers else self._short)(self._pack(pieces))
        rows, ends = result.float().cpu().numpy(), np.cumsum([len(piece.texts) for piece in pieces])
        return [self._finish(piece, own) for piece, own in zip(pieces, np.split(rows, ends[:-1]), strict=True)]

    def _forward(self, pauses: bool, batch: _Batch) -> Tensor:
        decoder, ops = self._decoder, self.device.ops
        step = ForwardPass(batch.forward, {}, (), [each.prepare(ops, batch.forward) for each in decoder.rotations])
        x, update = decoder.embed(batch.forward), None
        for layer in decoder.layers.values():
            if pauses:
                ops.call(self._pause, 0, x)
            x, update = layer.forward(x, update, step)
        return self._head(x if update is None else ops.add(x, update), batch.pooled)

    def _pause(self, x: Tensor) -> Tensor:
        if self._between_layers:
            self._between_layers()
        return x[:, :0]

    def _largest(self, tokens: int) -> _Batch:
        return self._batch(*torch.zeros(_COLUMNS, tokens, dtype=torch.int32, device=self.device.place))

    def _pack(self, pieces: Sequence[Piece]) -> _Batch:
        spec, modes = self._decoder.spec, set(self._pooling.modes)
        ids, types, listed, skips = [], [], list[int](), list[int]()
        for piece in pieces:
            request, texts, tokens = piece.job.request, piece.texts, piece.tokens
            ids.append(request.token_ids[4 * tokens.start : 4 * tokens.stop])
            given = request.token_types[tokens.start : tokens.stop] if spec.token_types > 1 else b""
            types.append(given or bytes(len(tokens)))
            listed += request.lengths[texts.start : texts.stop]
            skips += [0 if self._pooling.include_prompt else request.prompt_tokens] * len(texts)
        lengths = np.array(listed)
        starts, firsts = _starts(lengths), np.minimum(skips, lengths - 1)
        counts = lengths - firsts
        if modes in ({"cls"}, {"lasttoken"}):  # the last layer then computes only that row
            counts = np.ones_like(counts)
            firsts = firsts if "cls" in modes else lengths - 1
        stretch = spec.rotary and spec.rotary.stretch
        levels = np.repeat([stretch.level(length) if stretch else 0 for length in listed], lengths)
        by_token = (np.frombuffer(b"".join(ids), "<i4"), np.frombuffer(b"".join(types), np.uint8), levels)
        rows = np.repeat(starts + firsts, counts) + _counting(counts)
        columns = (*by_token, _counting(lengths), starts, lengths, rows, _starts(counts), counts, firsts)
        joined = torch.from_numpy(np.concatenate(columns, dtype=np.int32, casting="unsafe")).to(self.device.place)
        return self._batch(*joined.split_with_sizes([len(column) for column in columns]))

    def _batch(self, *columns: Tensor) -> _Batch:
        ids, types, rope_lengths, positions, starts, lengths, rows, *pooled = columns
        texts, nothing = PackedTexts(starts, lengths, types if self._decoder.spec.token_types else None), ids[:0]
        uncached = Sequences(nothing, nothing, nothing, nothing)
        return _Batch(
            ForwardBatch(ids, positions, nothing, uncached, rows, rope_lengths, texts=texts), PooledRows(*pooled)
        )

    def _finish(self, piece: Piece, rows: NDArray[np.float32]) -> bytes:
        """In float64, where the routine that numpy picks for a batch does not show."""
        dimensions = piece.job.request.dimensions
        if self._task is Task.RERANK:
            scores = rows[:, 0].astype(np.float64) - rows[:, 1:].sum(1)  # "yes" less any "no"
            return np.asarray(np.exp(-np.logaddexp(0, -scores)) if self._pooling.sigmoid else scores, "<f4").tobytes()
        vectors = rows[:, : dimensions or None].astype(np.float64)
        if self._pooling.normalizes:  # again, since it may have been shortened, or rounded to 16 bits
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors.astype("<f4").tobytes()


def _starts(counts: Array) -> Array:
    starts: Array = counts.cumsum() - counts
    return starts


def _counting(counts: Array) -> Array:
    """From 0 up to each of them."""
    numbers: Array = np.arange(counts.sum()) - np.repeat(_starts(counts), counts)
    return numbers
