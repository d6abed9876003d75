"""Stands in for the CUDA driver, NVML, torch's symmetric memory and FlashInfer's kernels.

FlashInfer's own code makes the workspace on top of that, and passes real descriptors between ranks.
FUSION_FAULTS says what is wrong with each rank's machine, as JSON: {"1": "no-memory"}.
"""

import ctypes
import itertools
import json
import os
import sys
from collections import Counter
from types import SimpleNamespace
from unittest.mock import MagicMock

import pynvml
import simulated_gpu
import torch
import torch.distributed as dist
import wrapt
from cuda.bindings import driver, runtime

MIB = 1 << 20
OK = driver.CUresult.CUDA_SUCCESS
FABRIC = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC
_TORCH_SIGNAL_PAD = 9216
_ERRORS = {
    ("no-memory", "cuMemCreate"): "CUDA_ERROR_OUT_OF_MEMORY",
    ("no-multicast", "cuMulticastGetGranularity"): "CUDA_ERROR_NOT_SUPPORTED",
    ("no-export", "cuMemExportToShareableHandle"): "CUDA_ERROR_OPERATING_SYSTEM",
    ("no-access", "cuMemSetAccess"): "CUDA_ERROR_INVALID_DEVICE",
    ("no-import", "cuMemImportFromShareableHandle"): "CUDA_ERROR_INVALID_VALUE",
}
calls = Counter()
allocations = []
"""The size of each allocation, and the package that asked for it."""
_handles = itertools.count(1)


def fault():
    rank = str(dist.get_rank()) if dist.is_initialized() else None
    return json.loads(os.environ.get("FUSION_FAULTS", "{}")).get(rank)


def _attribute(attribute, device):
    if attribute.name.endswith("FABRIC_SUPPORTED"):
        return int(fault() in ("fabric", "no-imex", "no-nvml"))
    return int(fault() != "no-multicast")


def _create(size, memory, flags):
    frame = sys._getframe(2)
    allocations.append((frame.f_globals["__name__"].split(".")[0], size))
    return next(_handles)


def _export(handle, kind, flags):
    return SimpleNamespace(data=b"fabric") if kind == FABRIC else os.open(os.devnull, os.O_RDONLY)


def _import(shared, kind):
    if fault() == "frozen":
        ctypes.PyDLL(None).sleep(600)  # Holds the GIL, as a rank in torch's rendezvous does.
    return next(_handles)


_RESULTS = {
    "cuDeviceGetAttribute": _attribute,
    "cuMemCreate": _create,
    "cuMemExportToShareableHandle": _export,
    "cuMemImportFromShareableHandle": _import,
    "cuMemGetAllocationGranularity": lambda *_: 2 * MIB,
    "cuMulticastGetGranularity": lambda *_: 32 * MIB,
    "cuMemAddressReserve": lambda *_: 1 << 40,
    "cuCtxGetDevice": lambda: 0,
    "cuGetErrorName": lambda error: error.name.encode(),
}


def _driver_function(name):
    def function(*arguments):
        error = _ERRORS.get((fault(), name))
        if name == "cuMemCreate" and fault() == "no-imex":
            wants_fabric = arguments[1].requestedHandleTypes == FABRIC
            error = "CUDA_ERROR_NOT_PERMITTED" if wants_fabric else None
        if error:
            return getattr(driver.CUresult, error), None
        calls[name] += 1
        return OK, _RESULTS.get(name, lambda *_: next(_handles))(*arguments)

    return function


def _set_device(device):
    errors = runtime.cudaError_t
    return (errors.cudaErrorInsufficientDriver if fault() == "old-driver" else errors.cudaSuccess,)


def _fabric_info(handle, reference):
    if fault() == "no-nvml":
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    info = reference._obj
    info.state = pynvml.NVML_GPU_FABRIC_STATE_COMPLETED
    ctypes.memset(ctypes.addressof(info) + type(info).clusterUuid.offset, 1, 1)


def _checked(name, *arguments):
    status, value = getattr(driver, name)(*arguments)
    if status != OK:
        raise RuntimeError(f"CUDA driver error: {status.name}")
    return value


def _symmetric_empty(count, dtype, device):
    size = count * dtype.itemsize + _TORCH_SIGNAL_PAD
    _checked("cuMemCreate", size + -size % (2 * MIB), driver.CUmemAllocationProp(), 0)
    return torch.zeros(count, dtype=dtype)


def _rendezvous(tensor, group):
    os.close(_checked("cuMemExportToShareableHandle", 1, None, 0))
    dist.barrier(dist.distributed_c10d._resolve_process_group(group))
    _checked("cuMemImportFromShareableHandle", 1, None)
    return MagicMock(get_buffer=lambda *args, **kwargs: tensor, buffer_size=tensor.nbytes)


def _stand_in_for_kernels(comm):
    create = comm.create_allreduce_fusion_workspace
    groups = {}

    @wrapt.decorator
    def noting_group(create, instance, args, request):
        with simulated_gpu.CudaIsCpu():  # torch suspends it inside an op.
            workspace = create(*args, **request)
        groups[id(workspace)] = getattr(request.get("comm_backend"), "_group", None)
        return workspace

    def fused(input, workspace, residual_in, rms_gamma, rms_eps, residual_out, norm_out, **_):
        calls["fused kernel"] += 1
        total = input.clone()
        dist.all_reduce(total, group=groups[id(workspace)])
        residual_out.copy_(total + residual_in)
        norm_out.copy_(torch.rms_norm(residual_out, rms_gamma.shape, rms_gamma, rms_eps))

    comm.create_allreduce_fusion_workspace = noting_group(create)
    comm.allreduce_fusion = fused
    comm.trtllm_ar.trtllm_lamport_initialize = lambda *args: None
    comm.trtllm_ar.cudart = MagicMock(cudaMalloc=lambda size: ctypes.c_void_p(1 << 30))


def _register_on_cpu(impl):
    def register(library, name, function, key="", **options):
        is_fused_op = key == "CUDA" and "flashinfer_allreduce" in str(name)
        return impl(library, name, function, "CPU" if is_fused_op else key, **options)

    return register


def _claim_flashinfer(utils):
    """SGLang asks for a GPU too. Only the fusion code is told yes: the rest has no kernels."""
    askers = ("flashinfer_comm_fusion", "layers.communicator")
    utils.is_flashinfer_available = lambda: sys._getframe(1).f_globals["__name__"].endswith(askers)
    utils.is_shm_available = lambda *args: False  # A check of the CPU, which Dynamo cannot trace.
    # It would otherwise replace its norms with vLLM's.
    if sys.modules["sglang"].__version__ == "0.5.7":
        utils.is_cuda = lambda: sys._getframe(1).f_globals["__name__"].endswith("layers.layernorm")


def _claim_hopper(communicator):
    communicator._is_sm90_supported = True


def install():
    prefixes = ("cuMem", "cuMulticast", "cuCtx", "cuDevice", "cuGetErrorName")
    for name in dir(driver):
        if name.startswith(prefixes):
            setattr(driver, name, _driver_function(name))
    torch.cuda.device_count = lambda: 4
    runtime.cudaSetDevice = _set_device
    runtime.cudaGetErrorName = lambda error: (0, error.name.encode())
    pynvml.nvmlDeviceGetGpuFabricInfoV = _fabric_info
    torch.library.Library.impl = _register_on_cpu(torch.library.Library.impl)

    @wrapt.when_imported("flashinfer.comm.mnnvl")
    def stand_in_for_nvml(mnnvl):
        idle = dict.fromkeys(
            ("nvmlInit", "nvmlShutdown", "nvmlDeviceGetHandleByIndex"), MagicMock()
        )
        mnnvl.pynvml = SimpleNamespace(**vars(pynvml) | idle)

    @wrapt.when_imported("flashinfer.comm.torch_symmetric_memory")
    def stand_in_for_torch(module):
        module.symm_mem = SimpleNamespace(empty=_symmetric_empty, rendezvous=_rendezvous)

    wrapt.register_post_import_hook(_stand_in_for_kernels, "flashinfer.comm")
    wrapt.register_post_import_hook(_claim_flashinfer, "sglang.srt.utils")
    wrapt.register_post_import_hook(_claim_hopper, "sglang.srt.layers.communicator")
