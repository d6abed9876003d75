"""A file for each plan: its builder's lock, and the list of the libraries that it has made.

They lie in SGLang's kernel cache, so they are kept, archived and lost with it.
"""

import fcntl
import hashlib
import os
from pathlib import Path
from typing import TextIO

from sglfix.caches.folders import cache_folders
from sglfix.caches.manifest import software_of
from sglfix.fixes.early_builds.plan import Kernel
from sglfix.matrix.install import Install

_WHOLE = "whole"


def notes_folder(install: Install) -> Path:
    return cache_folders(install)["tvm-ffi"].path / "sglfix-early-builds"


def claim(kernels: list[Kernel], install: Install) -> TextIO | None:
    """The plan's note, locked and empty. None if it is built, or another process builds it."""
    key = ascii((kernels, install.package, software_of(install))).encode()
    path = notes_folder(install) / hashlib.sha256(key).hexdigest()[:16]
    if path.exists() and _is_built(path):
        return None
    path.parent.mkdir(parents=True, exist_ok=True)
    note = path.open("a")
    try:
        # The kernel drops this lock when its holder dies.
        fcntl.flock(note, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        note.close()
        return None
    note.truncate(0)
    return note


def add_library(note: int, library: Path) -> None:
    os.write(note, f"{library.stat().st_mtime_ns} {library}\n".encode())


def mark_whole(note: int) -> None:
    os.write(note, _WHOLE.encode())


def times_noted(folder: Path, library: Path) -> set[int]:
    """The modification times that builders have seen this library with."""
    return {time for path in folder.glob("*") for time, each in _libraries(path) if each == library}


def _is_built(path: Path) -> bool:
    return path.read_text().endswith(_WHOLE) and all(each.exists() for _, each in _libraries(path))


def _libraries(path: Path) -> list[tuple[int, Path]]:
    lines = (line.partition(" ") for line in path.read_text().splitlines())
    return [(int(time), Path(library)) for time, _, library in lines if time.isdigit()]
