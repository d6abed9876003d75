"""Tries out GPU memory that other processes could map, and gives all of it back."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from sglfix.gpu.driver import bindings, call


def has_multicast(device: int) -> bool:
    attribute = bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED
    return bool(call("cuDeviceGetAttribute", attribute, device))


def try_out(
    device: int, sizes: Sequence[int], *, fabric: bool, rdma: bool, multicast_peers: int
) -> None:
    """Creates, exports and maps all the buffers at once, or raises `DriverError`.

    With `multicast_peers`, each is padded as a multicast object over that many GPUs requires.
    """
    cuda = bindings()
    kinds = cuda.CUmemAllocationHandleType
    kind = (
        kinds.CU_MEM_HANDLE_TYPE_FABRIC
        if fabric
        else kinds.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    )
    memory, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    for each in (memory, access):
        each.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        each.location.id = device
    memory.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    memory.requestedHandleTypes = kind
    memory.allocFlags.gpuDirectRDMACapable = int(rdma)
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    with ExitStack() as undo:
        for wanted in sizes:
            size = _padded(wanted, memory, kind, multicast_peers)
            handle = call("cuMemCreate", size, memory, 0)
            undo.callback(call, "cuMemRelease", handle)
            exported = call("cuMemExportToShareableHandle", handle, kind, 0)
            if not fabric:
                os.close(int(exported))
            address = call("cuMemAddressReserve", size, 0, 0, 0)
            undo.callback(call, "cuMemAddressFree", address, size)
            call("cuMemMap", address, size, 0, handle, 0)
            undo.callback(call, "cuMemUnmap", address, size)
            call("cuMemSetAccess", address, size, [access], 1)


def _padded(size: int, memory: Any, kind: Any, multicast_peers: int) -> int:
    cuda = bindings()
    flag = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    size += -size % int(call("cuMemGetAllocationGranularity", memory, flag))
    if multicast_peers:
        team = cuda.CUmulticastObjectProp()
        team.numDevices, team.size, team.handleTypes = multicast_peers, size, kind
        flag = cuda.CUmulticastGranularity_flags.CU_MULTICAST_GRANULARITY_RECOMMENDED
        size += -size % int(call("cuMulticastGetGranularity", team, flag))
    return size
