"""Joins a loaded engine to the other workers."""

from __future__ import annotations

import logging
import secrets
from typing import TYPE_CHECKING

from tokenloom.config.process import ProcessOptions
from tokenloom.config.worker import WorkerOptions
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom_worker.server.access import peer_tls
from tokenloom_worker.server.step_loop import StepLoop
from tokenloom_worker.server.transfers.nixl import Nixl
from tokenloom_worker.server.transfers.receiver import BlockReceiver
from tokenloom_worker.server.transfers.sender import BlockSender, Guests

if TYPE_CHECKING:
    from tokenloom_worker.engine import Engine

log = logging.getLogger(__name__)


def open_transfers(
    engine: Engine, steps: StepLoop, guests: Guests, process: ProcessOptions, worker: WorkerOptions
) -> BlockSender | None:
    if not (mover := engine.mover):
        return None
    layout = mover.layout(engine.card.fingerprint, engine.card.kernels)
    identity = pb.TransferIdentity(worker=secrets.token_hex(8), layout=layout)
    nixl, tls = Nixl.open(identity.worker, mover.largest_piece, process, worker), peer_tls(process, worker)
    if worker.role != "both":
        log.info("this is a %s worker, and blocks travel over %s", worker.role, "NIXL" if nixl else "gRPC")
    # A prefill worker never waits for another, so no two workers can wait for each other.
    if worker.role != "prefill" and (tls is None or tls.ca):
        engine.scheduler.transfers.pull = BlockReceiver(process, worker, mover.most_pieces, steps.wake, nixl).pull
    return BlockSender(guests, identity, steps.wake, nixl)
