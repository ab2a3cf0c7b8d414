"""A `tokenloom` command on a pseudo-terminal, with a person's keys."""

import fcntl
import os
import pty
import re
import select
import signal
import subprocess
import termios

from tests.support.servers import TOKENLOOM

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")


def _take_ctrl_c():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a run in the background has it ignored, and children inherit that


class Terminal:
    def __init__(self, *arguments, stdout=None):
        self._keys, far = pty.openpty()
        termios.tcsetwinsize(far, (40, 100))
        self.raw, self._seen = b"", 0
        self.process = subprocess.Popen(
            [*TOKENLOOM, *map(str, arguments)],
            stdin=far,
            stdout=stdout or far,
            stderr=far,
            env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
            start_new_session=True,
            preexec_fn=_take_ctrl_c,
        )
        os.close(far)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keys)

    def type(self, keys):
        os.write(self._keys, keys.encode())

    def wait_for(self, pattern):
        """Returns what has appeared since the last wait, up to the match's end, without colours."""
        while True:
            text = _ESCAPES.sub("", self.raw.decode(errors="replace"))[self._seen :]
            if found := re.search(pattern, text):
                self._seen += found.end()
                return text[: found.end()]
            assert self._read(), f"{pattern!r} never came after {text[-1000:]!r}"

    def status(self):
        while self._read():
            pass
        return self.process.wait(60)

    def _read(self):
        try:
            more = select.select([self._keys], [], [], 60)[0] and os.read(self._keys, 65536)
        except OSError:  # Linux's end of file
            return False
        self.raw += more or b""
        return bool(more)
