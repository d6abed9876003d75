"""The driver's checkpoint calls, with its state machine and its error codes."""

import enum
import json
import os
import signal
import time

import psutil
import stand_in_gpu as gpu


class CUresult(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NOT_INITIALIZED = 3
    CUDA_ERROR_OPERATING_SYSTEM = 304
    CUDA_ERROR_ILLEGAL_STATE = 401
    CUDA_ERROR_NOT_READY = 600


class CUcheckpointLockArgs:
    timeoutMs = 0


def cuInit(flags):
    return (CUresult.CUDA_SUCCESS,)


def cuCheckpointProcessGetState(pid):
    try:
        if gpu.setting("unreachable") == pid:
            raise psutil.AccessDenied(pid)
        if not gpu.uses_cuda(psutil.Process(pid)):
            return CUresult.CUDA_ERROR_NOT_INITIALIZED, None
    except psutil.Error:
        return CUresult.CUDA_ERROR_OPERATING_SYSTEM, None
    return CUresult.CUDA_SUCCESS, gpu.state(pid)


def cuCheckpointProcessLock(pid, arguments):
    assert arguments.timeoutMs > 0, "a lock without a timeout waits forever"
    return _move("lock", pid, gpu.RUNNING, gpu.LOCKED)


def cuCheckpointProcessCheckpoint(pid, arguments):
    return _move("checkpoint", pid, gpu.LOCKED, gpu.CHECKPOINTED)


def cuCheckpointProcessRestore(pid, arguments):
    return _move("restore", pid, gpu.CHECKPOINTED, gpu.LOCKED)


def cuCheckpointProcessUnlock(pid, arguments):
    return _move("unlock", pid, gpu.LOCKED, gpu.RUNNING)


def _move(action, pid, before, after):
    with (gpu.FOLDER / "calls.jsonl").open("a") as calls:
        print(json.dumps([action, pid]), file=calls)
    if gpu.state(pid) != before:
        return (CUresult.CUDA_ERROR_ILLEGAL_STATE,)
    process = psutil.Process(pid)
    # Faults strike at the scheduler, so that the main process has moved already.
    if gpu.is_scheduler(process):
        fault = gpu.setting(action)
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hang":
            time.sleep(600)
        elif fault == "freeze":  # As a scheduler does at its next CUDA call.
            process.suspend()
        elif fault == "give up":
            gpu.set_state(pid, gpu.FAILED)
            return (CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
        elif fault:
            return (CUresult[fault],)
        if after == gpu.RUNNING:
            process.resume()
    gpu.set_state(pid, after)
    return (CUresult.CUDA_SUCCESS,)
