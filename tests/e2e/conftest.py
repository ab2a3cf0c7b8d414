import sys

import pytest

from tests.support.fleets import fleet
from tests.support.fuzz_rounds import TOTALS
from tests.support.kserve import triton_process
from tests.support.scripted_worker import scripted
from tests.support.servers import Server


def pytest_terminal_summary(terminalreporter):
    for protocol, counts in TOTALS.items():
        terminalreporter.line(f"fuzzed {protocol}: " + ", ".join(f"{count} {name}" for name, count in counts.items()))


@pytest.fixture(scope="session")
def served(tiny):
    """`tokenloom serve` on the tiny model. Tests leave it idle and unharmed."""
    with Server("serve", tiny, "--served-model-name=tiny", "--device=cpu", "--max-batch-size=4") as server:
        yield server.ready()


@pytest.fixture(scope="session")
def actor():
    """A router in front of a scripted model `m`. Its keep-alives come every 0.3 s."""
    code = "from tokenloom_router.frontends.http import blocks; blocks.KEEP_ALIVE_SECONDS = 0.3"
    program = (sys.executable, "-c", f"{code}; from tokenloom.cli.main import main; main()")
    with fleet(scripted("--max-model-len=8192"), flags=["--model-alias=claude-*=m"], program=program) as (router, _):
        yield router


@pytest.fixture(scope="session")
def triton():
    with triton_process() as call:
        yield call
