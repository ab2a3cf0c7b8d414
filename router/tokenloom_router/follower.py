"""The program of each process that `--processes` adds to a router. `processes/followers.py` starts it."""

import os
import pickle
import signal
import socket
import sys


def main(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C during the imports would print a traceback
    from tokenloom.errors import TokenloomError
    from tokenloom.serving.lifecycle import report_error
    from tokenloom.serving.logs import configure_logging
    from tokenloom_router import event_loop
    from tokenloom_router.server import follow

    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # closes the pipe on which the leader waits
    if not (settings := sys.stdin.buffer.read()):
        return  # the leader could not start
    number, workers, process, options = pickle.loads(settings)
    configure_logging("router", process.log_level, process.log_format)
    try:
        event_loop.run(follow(number, socket.socket(fileno=descriptor), workers, process, options))
    except TokenloomError as error:
        sys.exit(report_error(error))


if __name__ == "__main__":
    main(int(sys.argv[1]))
