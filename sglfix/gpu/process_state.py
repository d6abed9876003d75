"""Moves other processes between the driver's states: running, locked and checkpointed."""

import enum
from collections.abc import Iterable

import psutil

from sglfix.gpu.driver import DriverError, bindings, call

_LOCK_TIMEOUT_MS = 10_000


class State(enum.IntEnum):
    """The values of the driver's `CUprocessState`."""

    RUNNING = 0
    LOCKED = 1
    CHECKPOINTED = 2
    FAILED = 3


def bindings_can_checkpoint() -> bool:
    return hasattr(bindings(), "cuCheckpointProcessGetState")


def initialize() -> None:
    """A restore needs this unless the GPU is in persistence mode. It makes no context."""
    call("cuInit", 0)


def states_of(processes: Iterable[psutil.Process]) -> dict[int, State]:
    """By process id, leaving out those that have exited or do not use CUDA."""
    states = {process.pid: _state_of(process) for process in processes}
    return {pid: state for pid, state in states.items() if state is not None}


def lock(pid: int) -> None:
    """Waits for the process's GPU work to end, and blocks its further CUDA calls."""
    arguments = bindings().CUcheckpointLockArgs()
    arguments.timeoutMs = _LOCK_TIMEOUT_MS
    call("cuCheckpointProcessLock", pid, arguments)


def checkpoint(pid: int) -> None:
    call("cuCheckpointProcessCheckpoint", pid, None)


def restore(pid: int) -> None:
    call("cuCheckpointProcessRestore", pid, None)


def unlock(pid: int) -> None:
    call("cuCheckpointProcessUnlock", pid, None)


def has_exited(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _state_of(process: psutil.Process) -> State | None:
    try:
        return State(call("cuCheckpointProcessGetState", process.pid))
    except DriverError as error:
        if error.code == "CUDA_ERROR_NOT_INITIALIZED" or has_exited(process):
            return None
        # The driver gives one code for a process that is gone and for one that it may not reach.
        if error.code in ("CUDA_ERROR_OPERATING_SYSTEM", "CUDA_ERROR_NOT_PERMITTED"):
            raise psutil.AccessDenied(process.pid) from error
        raise
