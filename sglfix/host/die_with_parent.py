"""Runs a command that the kernel kills when its caller dies.

SGLang's workers end by SIGKILL, so no clean-up of theirs could stop a child that holds the GPU.
This file runs first in the child: a `preexec_fn` is not safe in a process with threads.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def dying_with_parent(*command: object) -> list[str]:
    """The thread that starts it must also wait for it: the end of that thread kills it too."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *map(str, command)]


def outlive_parent() -> None:
    """Takes that back, in the command."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 0)


def stop_group_with_parent() -> None:
    """In the command: has its descendants end with it, by a SIGTERM that they can pass on."""

    def stop_group(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.killpg(0, signal.SIGTERM)

    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, stop_group)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _become(caller: int, command: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != caller:
        sys.exit("its caller has died")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would too.
    try:
        os.execv(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    _become(int(sys.argv[1]), sys.argv[2:])
