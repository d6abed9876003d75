"""Who holds each GPU's memory, and how the GPU is shared. Asks NVML, so it takes none itself."""

import importlib
from collections.abc import Container
from typing import Any, NamedTuple


class Gpu(NamedTuple):
    uuid: str
    held: int
    """The bytes that the processes in question hold."""
    free: int
    """The bytes that they could take besides."""
    mig: bool
    mps: bool


class Nvml:
    def __init__(self) -> None:
        # The image's own, like the driver's bindings.
        self._nvml = importlib.import_module("pynvml")
        self._nvml.nvmlInit()

    def driver_version(self) -> str:
        return _text(self._nvml.nvmlSystemGetDriverVersion())

    def gpus(self, pids: Container[int]) -> list[Gpu]:
        indices = range(self._nvml.nvmlDeviceGetCount())
        handles = (self._ask("HandleByIndex", index) for index in indices)
        return [self._describe(handle, pids) for handle in handles if handle is not None]

    def _describe(self, handle: Any, pids: Container[int]) -> Gpu:
        users = self._ask("ComputeRunningProcesses", handle) or []
        memory = self._ask("MemoryInfo", handle)
        exclusive = (
            self._ask("ComputeMode", handle) == self._nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
        )
        taken = exclusive and any(user.pid not in pids for user in users)
        mig_now, _mig_after_reset = self._ask("MigMode", handle) or (0, 0)
        return Gpu(
            uuid=_text(self._ask("UUID", handle)),
            held=sum(user.usedGpuMemory or 0 for user in users if user.pid in pids),
            free=0 if taken or memory is None else memory.free,
            mig=bool(mig_now),
            mps=bool(self._ask("MPSComputeRunningProcesses", handle)),
        )

    def _ask(self, question: str, argument: Any) -> Any:
        """None where the GPU lacks the feature, or hides it as one in MIG mode does."""
        try:
            return getattr(self._nvml, f"nvmlDeviceGet{question}")(argument)
        except (self._nvml.NVMLError_NotSupported, self._nvml.NVMLError_NoPermission):
            return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
