"""Compiles the bytecode that an image lacks on spare CPUs, ahead of the launcher's imports."""

import multiprocessing
import os
import select
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path

from sglfix.fixes.lean_imports.bytecode import is_kept, keep_compiled_modules
from sglfix.fixes.lean_imports.likely_imports import likely_imports
from sglfix.host.die_with_parent import dying_with_parent, stop_group_with_parent
from sglfix.host.environment import child_environ
from sglfix.host.limits import room
from sglfix.settings import ENABLE

_SERVER_MODULE = "sglang.srt.entrypoints.http_server"
_FEWEST_COMPILERS, _MOST_COMPILERS = 3, 8
_IDLE_SECONDS = 5
_PIPE_BYTES = 1 << 16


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
        command = dying_with_parent(sys.executable, "-m", __name__, self._package, count)
        arguments = command, theirs, child_environ() | {ENABLE: "0"}
        threading.Thread(target=_run, args=arguments, name="sglfix bytecode", daemon=True).start()


def _run(command: list[str], pipe: int, environ: dict[str, str]) -> None:
    with suppress(OSError), os.fdopen(pipe) as names:
        subprocess.run(command, stdin=names, env=environ, stderr=subprocess.DEVNULL, check=False)


def _main(package: Path, count: int) -> None:
    stop_group_with_parent()
    keep_compiled_modules(package)
    with multiprocessing.get_context("fork").Pool(count) as pool:
        list(pool.imap_unordered(_compile, _files_without_bytecode(package)))


def _files_without_bytecode(package: Path) -> Iterator[str]:
    seen: set[str] = set()
    while select.select([0], [], [], _IDLE_SECONDS)[0] and (names := os.read(0, _PIPE_BYTES)):
        for name in names.decode().split():
            for spec in likely_imports(name, seen):
                if is_kept(str(spec.origin), package) and not Path(str(spec.cached)).exists():
                    yield str(spec.origin)


def _compile(path: str) -> None:
    with suppress(OSError, SyntaxError):  # The real import reports it, if there is one.
        SourceFileLoader("", path).source_to_code(Path(path).read_bytes(), path)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
