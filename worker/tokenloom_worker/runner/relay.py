"""A step's way between hosts: from rank 0 to all, its sampling to the last stage, and its results back."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_worker.ops.adapters import BASE, LINE
from tokenloom_worker.ops.batch import SamplingBatch
from tokenloom_worker.runner.adapters import Write
from tokenloom_worker.runner.batch import Extent, Step, Wanted
from tokenloom_worker.runner.stage import Stage
from tokenloom_worker.scheduling.adapter_queue import Upload

_STEP, _WRITE = range(2)  # what a message to the other ranks is
_SAMPLING = [np.float64, np.int32, np.int32, np.float32, np.bool_, np.int32]  # the types of its arrays
_NONE = np.empty(0, np.int32)


def lead(stage: Stage, step: Step, sampling: Callable[[], SamplingBatch]) -> Callable[[], NDArray[np.int32]]:
    """Starts a step on every rank, and returns a function that waits for its results.

    `sampling` is called once the forward pass is under way, so it may wait for the step before.
    """
    split, control = stage.split, stage.links.control
    last = split.members(split.stages - 1)
    if control:
        header = np.array([_STEP, step.number, step.names_tokens, *step.extent, *step.wanted], np.int64)
        control.send_arrays([header, step.indices, step.features, step.transfers, step.adapters], range(1, split.ranks))
    outputs, batch = stage.forward(step), sampling()
    if control:
        arrays = (batch.settings, batch.edit_starts, batch.edit_ids, batch.edit_offsets, batch.edit_repeated)
        control.send_arrays(
            [*arrays, _NONE if batch.masks is None else batch.masks.ravel()], [rank for rank in last if rank]
        )
        if not stage.last:
            received = control.receive(torch.empty(step.wanted.result_size, dtype=torch.int32), last[0])
            return lambda: received().numpy()
    return stage.device.queue.download(stage.finish(step, *outputs, batch))


def send_adapter(stage: Stage, upload: Upload) -> None:
    """Each rank gets its own share. Only rank 0 reads an adapter's files, so the ranks cannot differ on them."""
    packed, lines = upload.packed, upload.lines
    for rank, (words, stored) in enumerate(packed.ranks):
        entries = _NONE
        if lines.stop == packed.lines:
            entries = np.append(stored, np.int32(packed.traits.vocab_size))
            entries[:-1].reshape(stored.shape)[:, BASE] = upload.base
        piece = Write(upload.slot, upload.base + lines.start, words[lines.start * LINE : lines.stop * LINE], entries)
        if rank and stage.links.control:
            header = np.array([_WRITE, piece.slot, piece.line], np.int64)
            stage.links.control.send_arrays([header, piece.words, piece.entries, _NONE, _NONE], [rank])
        elif stage.adapters:
            stage.adapters.write(piece)


def _sampling(*arrays: NDArray[Any]) -> SamplingBatch:
    settings, starts, ids, offsets, repeated, masks = arrays
    rows = masks.reshape(len(starts) - 1, -1) if len(masks) else None
    return SamplingBatch(settings.reshape(-1, 6), starts, ids, offsets, repeated, rows)


def follow(stage: Stage, failed: Callable[[Exception], None]) -> NoReturn:
    """The life of every rank but 0. Another thread calls `failed` if a result cannot be had or sent."""
    split, control = stage.split, stage.links.control
    assert control
    # A thread waits for each result, so that the next step is launched meanwhile.
    sender = ThreadPoolExecutor(1)

    def send(collect: Callable[[], NDArray[np.int32]]) -> None:
        try:
            control.send(torch.from_numpy(collect()), 0)
        except Exception as error:
            failed(error)

    while True:
        header, *arrays = control.receive_arrays([np.int64, *[np.int32] * 4], 0)
        if header[0] == _WRITE and stage.adapters:
            stage.adapters.write(Write(int(header[1]), int(header[2]), *arrays[:2]))
            continue
        _, number, names_tokens, *sizes = header.tolist()
        extent, wanted = Extent(*sizes[: len(Extent._fields)]), Wanted(*sizes[len(Extent._fields) :])
        step = Step(number, bool(names_tokens), extent, wanted, *arrays)
        outputs = stage.forward(step)
        if stage.last:
            results = stage.finish(step, *outputs, _sampling(*control.receive_arrays(_SAMPLING, 0)))
            if split.stage and split.shard == 0:
                sender.submit(send, stage.device.queue.download(results))
