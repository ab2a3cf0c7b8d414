"""A process that compiles grammars and checks answers, so that a job which takes too long or crashes harms no other.

It reads a line of JSON for each job, and writes one with the result and the CPU time that it took.
"""

import contextlib
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec

from tokenloom_router.text.grammars.compiler import compile_constraint
from tokenloom_router.text.grammars.constraint import Check, Compiled, Constraint
from tokenloom_router.text.grammars.validation import fault_in

_STACK = 1 << 20  # well below a worker's, so that what gets through here cannot overflow there


def _run(job: Constraint | Check) -> Compiled | str:
    try:
        return compile_constraint(job) if isinstance(job, Constraint) else fault_in(job.answer, job.schema)
    except RecursionError:
        fault = "it is nested too deeply"
        return Compiled(fault=fault) if isinstance(job, Constraint) else fault


def main(memory: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    threading.stack_size(_STACK)
    thread, decoder = ThreadPoolExecutor(1), msgspec.json.Decoder(tuple[Constraint | Check, float])
    for line in sys.stdin.buffer:
        (job, seconds), began = decoder.decode(line), time.process_time()
        # The timer counts CPU time, so that load refuses nothing. Its signal ends the process, also inside a library.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        result = thread.submit(_run, job).result()
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(msgspec.json.encode((result, time.process_time() - began)) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]))
