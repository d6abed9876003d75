"""Ends this process, with a message, if a block of code outlasts its time.

The timer is a child process, which runs this file. A thread would never get to run: a rank that is
stuck in torch's rendezvous holds the GIL.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def deadline(seconds: int) -> Iterator[Callable[[str], None]]:
    """Yields a function that sets the message."""
    command = [sys.executable, "-I", "-S", __file__, str(seconds), str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as timer:

        def set_message(message: str) -> None:
            assert timer.stdin
            with suppress(BrokenPipeError):
                timer.stdin.write(f"[sglfix] {message}\n".encode(errors="replace"))

        try:
            yield set_message
        finally:
            timer.kill()


def _watch(seconds: int, parent: int) -> None:
    message = b""

    def expire(*_: object) -> None:
        if os.getppid() == parent:
            with suppress(OSError):
                os.write(2, message)
            # No handler could run in that process. SGLang's launcher then stops the other ranks.
            os.kill(parent, signal.SIGKILL)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    for line in sys.stdin.buffer:
        message = line


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
