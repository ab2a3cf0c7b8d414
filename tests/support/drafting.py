"""Makes an engine speculate whatever its clock says, so that a test's steps are always the same."""

from tokenloom_worker.scheduling.pace import Pace

_NO_TIME = property(lambda self: 0, lambda self, seconds: None)


class SteadyPace(Pace):
    """A machine on which a step takes a second, and a further row `row` seconds."""

    is_known = True

    def __init__(self, row=0.01):
        super().__init__()
        self._row = row

    def plain(self, streams):
        return 1 + self._row * streams

    def draft_row(self, streams):
        return self._row


def eager(engine):
    speculator = engine.scheduler.speculation
    speculator._pace = SteadyPace()
    speculator.proposer.__class__ = type("Free", (type(speculator.proposer),), {"seconds": _NO_TIME})
    return engine
