"""A step's way between hosts: from rank 0 to all, its sampling to the last stage, and its results back."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_worker.ops.adapters import BASE, LINE
from tokenloom_worker.ops.batch import SamplingBatch
from tokenloom_worker.runner.adapters import Write
from tokenloom_worker.runner.batch import Extent, Step, Wanted
from tokenloom_worker.runner.stage import Stage
from tokenloom_worker.scheduling.adapter_queue import Upload

_STEP, _WRITE, _MEASURE_BLOCKS, _READ_BLOCKS, _WRITE_BLOCKS = range(5)  # what a message to the other ranks is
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


def block_widths(stage: Stage) -> list[list[int]]:
    """The bytes that each rank has of a block, and those of a state. Like the next two, it needs idle ranks."""
    by_rank = [_own_widths(stage).tolist()]
    for rank in range(1, stage.split.ranks):
        _command(stage, rank, _MEASURE_BLOCKS)
        by_rank.append(_answer(stage, rank, torch.empty(2, dtype=torch.int64)).tolist())
    return [list(widths) for widths in zip(*by_rank, strict=True)]


def read_blocks(stage: Stage, is_state: bool, places: Sequence[int], widths: Sequence[int]) -> Tensor:
    """A row for each place, with every rank's bytes."""
    others = [rank for rank in range(1, stage.split.ranks) if widths[rank]]
    for rank in others:
        _command(stage, rank, _READ_BLOCKS, is_state, places)
    own = stage.copies.read(is_state, places)
    rest = [_answer(stage, rank, own.new_empty(len(places), widths[rank])) for rank in others]
    return torch.cat([own, *rest], 1) if rest else own


def write_blocks(
    stage: Stage, is_state: bool, places: Sequence[int], shares: Sequence[Tensor], swaps: NDArray[np.int32]
) -> None:
    """`shares` are by rank. The `swaps` go first."""
    for rank in range(1, stage.split.ranks):
        _command(stage, rank, _WRITE_BLOCKS, is_state, places, swaps, shares[rank].numpy())
    _write_own(stage, is_state, places, swaps, shares[0])


def _command(
    stage: Stage,
    rank: int,
    kind: int,
    is_state: bool = False,
    places: Sequence[int] = (),
    swaps: NDArray[np.int32] = _NONE,
    data: NDArray[Any] = _NONE,
) -> None:
    assert stage.links.control
    words = np.frombuffer(data.tobytes() + bytes(-data.nbytes % 4), np.int32)
    header = np.array([kind, is_state], np.int64)
    stage.links.control.send_arrays([header, np.array(places, np.int32), swaps, words, _NONE], [rank])


def _answer(stage: Stage, rank: int, into: Tensor) -> Tensor:
    assert stage.links.control
    return stage.links.control.receive(into, rank)()


def _obey(stage: Stage, kind: int, is_state: bool, arrays: Sequence[NDArray[np.int32]]) -> None:
    """A `_command`, on another rank."""
    assert stage.links.control
    places, swaps, words = arrays[0].tolist(), *arrays[1:3]
    if kind == _MEASURE_BLOCKS:
        stage.links.control.send(_own_widths(stage), 0)
    elif kind == _READ_BLOCKS:
        stage.links.control.send(stage.copies.read(is_state, places), 0)
    else:
        width = sum(stage.copies.widths(is_state))
        rows = torch.from_numpy(words.view(np.uint8)[: len(places) * width]).view(len(places), width)
        _write_own(stage, is_state, places, swaps, rows)


def _own_widths(stage: Stage) -> Tensor:
    return torch.tensor([sum(stage.copies.widths(is_state)) for is_state in (False, True)])


def _write_own(stage: Stage, is_state: bool, places: Sequence[int], swaps: NDArray[np.int32], rows: Tensor) -> None:
    if stage.swap:
        stage.swap.move(swaps)
    stage.copies.write(is_state, places, rows)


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
        if header[0] != _STEP:
            _obey(stage, int(header[0]), bool(header[1]), arrays)
            continue
        _, number, names_tokens, *sizes = header.tolist()
        extent, wanted = Extent(*sizes[: len(Extent._fields)]), Wanted(*sizes[len(Extent._fields) :])
        step = Step(number, bool(names_tokens), extent, wanted, *arrays)
        outputs = stage.forward(step)
        if stage.last:
            results = stage.finish(step, *outputs, _sampling(*control.receive_arrays(_SAMPLING, 0)))
            if split.stage and split.shard == 0:
                sender.submit(send, stage.device.queue.download(results))
