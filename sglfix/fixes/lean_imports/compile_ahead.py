"""Compiles the bytecode that an image lacks on spare CPUs, ahead of the launcher's imports."""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from sglfix.host.die_with_parent import dying_with_parent
from sglfix.host.environment import child_environ
from sglfix.host.limits import room
from sglfix.settings import ENABLE

_SERVER_MODULE = "sglang.srt.entrypoints.http_server"
_FEWEST_COMPILERS, _MOST_COMPILERS = 3, 8


class Compilers:
    """The launcher's side. They start only once it has had to compile a module itself."""

    def __init__(self, package: Path) -> None:
        self._package = package
        self._has_decided = False
        self._pipe: int | None = None

    def follow(self, module: str) -> None:
        """What that module imports will lack bytecode too."""
        with suppress(OSError):  # They have ended, or are far behind.
            if not self._has_decided:
                self._has_decided = True
                self._start()
            if self._pipe is not None:
                os.write(self._pipe, f"{module}\n".encode())

    def _start(self) -> None:
        count = min(room().compilers // 2, _MOST_COMPILERS)
        # With fewer CPUs they would slow the imports. Later on, few imports are left.
        if count < _FEWEST_COMPILERS or _SERVER_MODULE in sys.modules:
            return
        theirs, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        os.write(self._pipe, f"{_SERVER_MODULE}\n".encode())
        words = "-m", f"{__package__}.compiler_pool", self._package, count
        command = dying_with_parent(sys.executable, *words)
        arguments = command, theirs, child_environ() | {ENABLE: "0"}
        threading.Thread(target=_run, args=arguments, name="sglfix bytecode", daemon=True).start()


def _run(command: list[str], pipe: int, environ: dict[str, str]) -> None:
    with suppress(OSError), os.fdopen(pipe) as names:
        subprocess.run(command, stdin=names, env=environ, stderr=subprocess.DEVNULL, check=False)
