"""What a workspace needs of a GPU, read from the code of the installed FlashInfer."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

_SIGNAL_PAD = 2048
_LAMPORT_BUFFERS = 3
_LARGEST_LAMPORT_BUFFER = (1 << 31) - (1 << 21)


class Needs(NamedTuple):
    sizes: list[int]
    """Never more than is really allocated."""
    sets_device: bool = False
    """It calls the CUDA runtime's bindings, which may be newer than the driver."""
    picks_handles: bool = False
    """Each rank picks fabric handles or file descriptors alone, and has no second choice."""
    multicast: bool = False
    pads_for_multicast: bool = False


def of_flashinfer(comm: Any, request: Mapping[str, Any]) -> Needs | None:
    """None for code that is not recognised: a guess could refuse a healthy machine."""
    try:
        if request["backend"] == "trtllm":
            return _of_trtllm(comm, _trtllm_sizes(request))
        if request["backend"] == "mnnvl":
            return _of_mnnvl(comm, _mnnvl_sizes(request))
    except (AttributeError, KeyError):
        pass
    return None


def of_sglang_preflight(request: Mapping[str, Any]) -> Needs:
    """From 0.5.11, SGLang asks for this much, whatever the backend and the FlashInfer."""
    return Needs(_trtllm_sizes(request), picks_handles=True, pads_for_multicast=True)


def _of_trtllm(comm: Any, sizes: list[int]) -> Needs | None:
    names = _names(comm.trtllm_ar.trtllm_create_ipc_workspace_for_all_reduce_fusion)
    is_confidential = getattr(comm.allreduce, "is_confidential_compute", bool)()
    if "SymmDeviceMemory" in names and not is_confidential:
        # Before 0.6.15 it insists on multicast, although this backend does not use it.
        insists = "_enable_multicast" not in _names(comm.mnnvl.SymmDeviceMemory.__init__)
        return _of_own_allocator(comm, sizes, multicast=insists)
    return Needs(sizes) if "_alloc_symm_buffer_bytes" in names else None


def _of_mnnvl(comm: Any, sizes: list[int]) -> Needs | None:
    names = _names(comm.trtllm_mnnvl_ar.MNNVLAllReduceFusionWorkspace.__init__)
    if "McastGPUBuffer" in names:
        return _of_own_allocator(comm, sizes, multicast=True)
    # torch's allocator does without multicast, but this backend's kernel cannot.
    return Needs(sizes, multicast=True) if "_alloc_symm_buffer_bytes" in names else None


def _of_own_allocator(comm: Any, sizes: list[int], multicast: bool) -> Needs:
    ranks_agree_on_handles = hasattr(comm.mnnvl, "allocate_mnnvl_handles")
    return Needs(
        sizes,
        sets_device=True,
        picks_handles=not ranks_agree_on_handles,
        multicast=multicast,
        pads_for_multicast=multicast,
    )


def _names(function: Any) -> tuple[str, ...]:
    return tuple(inspect.unwrap(function).__code__.co_names)


def _trtllm_sizes(request: Mapping[str, Any]) -> list[int]:
    ranks = request["world_size"]
    elements = ranks * request["max_token_num"] * request["hidden_dim"]
    lamport = min(elements * _element_size(request), _LARGEST_LAMPORT_BUFFER)
    return [size + _SIGNAL_PAD for size in (2 * elements, 1024 * ranks, _LAMPORT_BUFFERS * lamport)]


def _mnnvl_sizes(request: Mapping[str, Any]) -> list[int]:
    two_shots = 2 * request["max_token_num"] * request["hidden_dim"] * _element_size(request)
    return [_LAMPORT_BUFFERS * two_shots + _SIGNAL_PAD]


def _element_size(request: Mapping[str, Any]) -> int:
    return getattr(request.get("dtype"), "itemsize", 2)
