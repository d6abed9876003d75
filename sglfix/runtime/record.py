"""Shares a process's status with `sglfix status`.

The status sits in a deleted file that the process holds open and others read through /proc. So it
cannot outlive the process, even after SIGKILL, and only the same user or root can read it.
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from sglfix.runtime.messages import say

_PREFIX = "sglfix-status-"
_READ_ATTEMPTS = 3
_LARGEST_RECORD = 1 << 20


class Record:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._length = 0
        try:
            self._descriptor, path = tempfile.mkstemp(prefix=_PREFIX)
            Path(path).unlink()
        except OSError as error:
            say(f"`sglfix status` will not see process {os.getpid()}: {error}")

    def write(self, status: dict[str, Any]) -> None:
        # Padded, never truncated, so that an update is a single write.
        text = json.dumps(status).encode().ljust(self._length)
        self._length = len(text)
        if self._descriptor is not None:
            with contextlib.suppress(OSError):  # A full disk must not stop a server.
                os.pwrite(self._descriptor, text, 0)


def read_record(pid: int) -> dict[str, Any] | None:
    """A process's own status. Raises PermissionError for another user's process."""
    try:
        descriptors = list(Path(f"/proc/{pid}/fd").iterdir())
    except (FileNotFoundError, ProcessLookupError):
        return None
    for descriptor in descriptors:
        status = _read(descriptor)
        # A forked child holds its parent's record too.
        if status and status.get("pid") == _pid_in_own_namespace(pid):
            return status
    return None


def _read(descriptor: Path) -> dict[str, Any] | None:
    for _ in range(_READ_ATTEMPTS):
        try:
            if not (descriptor.readlink().name.startswith(_PREFIX) and descriptor.is_file()):
                return None
            with descriptor.open("rb") as file:
                status = json.loads(file.read(_LARGEST_RECORD))
        except (FileNotFoundError, ProcessLookupError):
            return None
        except ValueError:  # Caught in the middle of a write.
            continue
        return status if isinstance(status, dict) and "fixes" in status else None
    return None


def _pid_in_own_namespace(pid: int) -> int:
    """A process in a container knows itself by another number than its host does."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
            if line.startswith(b"NSpid:"):
                return int(line.split()[-1])
    return pid
