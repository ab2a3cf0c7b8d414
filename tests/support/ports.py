"""Ports for servers that take seconds to bind them. The kernel would hand its own to another process meanwhile."""

import itertools
import os
import socket

_EACH = 2500  # for each process of a test run; all lie below the kernel's range
_FIRST = 12_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8 * _EACH
_numbers = itertools.count(os.getpid() * 97)  # two runs on one machine start apart


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def free_ports(count):
    return list(itertools.islice(filter(_is_free, (_FIRST + number % _EACH for number in _numbers)), count))
