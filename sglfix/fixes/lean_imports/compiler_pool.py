"""A process that reads module names, and compiles those modules and all that they import."""

import multiprocessing
import os
import select
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path

from sglfix.fixes.lean_imports.bytecode import is_kept, keep_compiled_modules
from sglfix.fixes.lean_imports.likely_imports import likely_imports
from sglfix.host.die_with_parent import stop_group_with_parent

_IDLE_SECONDS = 5
_PIPE_BYTES = 1 << 16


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
