"""Joins two engines in this process, in place of the network between workers."""

import itertools
from dataclasses import replace

from tests.support.engines import Answer
from tokenloom.protocol.tokens import BlockSource
from tokenloom_worker.kv_cache.connectors.remote import Export

SOURCE = BlockSource("sender", "", "", "", min_tokens=32)
_keys = itertools.count(1 << 40)


def run_split(sender, receiver, *requests, carry=lambda transfer, piece: transfer.add(piece)):
    """As `run` on the receiver. The two take turns, and `carry` passes each piece on."""
    assert sender.mover.layout("", "") == receiver.mover.layout("", "")
    pulls, answers = {}, {}

    def pull(transfer):
        pulls[key := next(_keys)] = transfer, (export := Export(transfer.span, lambda: None))
        sender.add(key, replace(transfer.request, source=None), export)

    receiver.scheduler.transfers.pull = pull
    for each in requests:
        receiver.add(key := next(_keys), replace(each, source=SOURCE))
        answers |= {(key, choice): Answer() for choice in each.choices}
    for _ in range(10_000):
        if (events := receiver.step()) is None and not pulls and not receiver.scheduler.transfers.imports:
            assert sender.step() is None
            return list(answers.values())
        for event in events or ():
            answers[event.key, event.choice].add(event)
        sender.step()
        for key, (transfer, export) in list(pulls.items()):
            while export.pieces:
                carry(transfer, export.pieces.popleft())
            transfer.has_failed |= bool(export.failure)
            if export.is_read or transfer.has_failed or transfer.is_closed:
                sender.abort(key)
                del pulls[key]
    raise AssertionError("it never ended")
