"""Lets the ranks notice that one of them is dead or frozen, while they are idle or blocked in a collective."""

import contextlib
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from tokenloom_worker.parallel.split import Split

STOP = "stop"  # from rank 0: it is ending in good order; to rank 0: please drain and end

_INTERVAL = 0.2  # seconds
_SILENCE = 20.0  # after which rank 0 gives a rank up; the others wait twice as long for rank 0
_NOTE_BYTES = 1024


class Heartbeat:
    """Rank 0 swaps a note with every other rank, on a thread and sockets that nothing else uses.

    A note is empty, `STOP`, or the reason why the worker cannot go on. `heard` gets all but the empty ones.
    """

    def __init__(self, split: Split, heard: Callable[[str], None]) -> None:
        self._peers = [0] if split.rank else list(range(1, split.ranks))
        self._leads = split.rank == 0
        self._heard = heard
        self._note = ""
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._thread.start()

    def say(self, note: str) -> None:
        self._note = note

    def say_last(self, note: str) -> None:
        """Returns once it is delivered, or is not going to be."""
        self.say(note)
        self._thread.join(2.0)

    def _run(self) -> None:
        while True:
            said = self._note
            notes = self._swap(said)
            if said and (self._leads or said != STOP):
                return None
            # A rank that has died comes first: the failures of the others follow from it.
            reasons = [f"rank {peer} has ended or does not answer" for peer in self._peers if peer not in notes]
            reasons += [note for note in notes.values() if note not in ("", STOP)]
            if reasons:
                return self._heard(reasons[0])
            if STOP in notes.values():
                self._heard(STOP)
            if self._leads:
                time.sleep(_INTERVAL)

    def _swap(self, note: str) -> dict[int, str]:
        """Has no entry for a peer that did not answer."""
        ours = torch.frombuffer(bytearray(note.encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES)), dtype=torch.uint8)
        started: list[tuple[int, Tensor, list[dist.Work | None]]] = []
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                theirs = torch.empty_like(ours)
                started.append((peer, theirs, [dist.irecv(theirs, peer), dist.isend(ours, peer)]))
        notes = {}
        for peer, theirs, works in started:
            try:
                for work in filter(None, works):
                    work.wait(timedelta(seconds=_SILENCE if self._leads else 2 * _SILENCE))
            except RuntimeError:
                break  # a timeout closes every connection, so the later peers cannot be judged
            notes[peer] = theirs.numpy().tobytes().decode(errors="replace").strip()
        return notes
