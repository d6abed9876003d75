"""Copies weights to the GPU through pinned buffers that several threads fill."""

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from sglfix.host.limits import room
from sglfix.patching.site import Function, Patch, Site

_BUFFER_BYTES = 64 << 20
_BYTES_A_THREAD = 1 << 20
# Pinning the buffers takes longer than a smaller model saves.
_SMALLEST_MODEL_BYTES = 4 << 30
_MOST_THREADS = 8
_MOST_RANKS_A_NODE = 8


def copy_through_pinned_buffers(site: Site) -> None:
    torch = site.module.torch

    def wrap(load: Function) -> Function:
        def load_pinned(*args: Any, **kwargs: Any) -> Any:
            ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
            threads = min(room().cpus // min(ranks, _MOST_RANKS_A_NODE), _MOST_THREADS)
            if threads < 2 or "copy_" in vars(torch.Tensor):
                return load(*args, **kwargs)
            with _staged_copies(torch, threads, lambda: site.acted("loads staged")):
                return load(*args, **kwargs)

        return load_pinned

    site.wrap(wrap)


@contextmanager
def _staged_copies(torch: Any, threads: int, acted: Callable[[], None]) -> Iterator[None]:
    """Every model's and layer's loader ends in `copy_`, with the slice that its rank needs."""
    plain_copy, loader = torch.Tensor.copy_, threading.get_ident()
    with ThreadPoolExecutor(threads, "sglfix weights") as pool:
        stage = _Stage(torch, pool, threads)

        def copy_(target: Any, *args: Any, **kwargs: Any) -> Any:
            is_plain_call = len(args) == 1 and not kwargs and threading.get_ident() == loader
            if is_plain_call and stage.copy(target, *args):
                return target
            return plain_copy(target, *args, **kwargs)

        torch.Tensor.copy_ = copy_
        try:
            yield
        finally:
            del torch.Tensor.copy_
            if stage.finish():
                acted()


class _Stage:
    """While the GPU reads one buffer, the threads fill the other."""

    def __init__(self, torch: Any, pool: ThreadPoolExecutor, threads: int) -> None:
        self._torch, self._pool, self._threads = torch, pool, threads
        self._copy = torch.Tensor.copy_
        self._slots: list[tuple[Any, Any]] = []
        self._turns = itertools.cycle((0, 1))

    def copy(self, target: Any, source: Any) -> bool:
        """False for a copy that is small, or more than a move of bytes to this rank's GPU."""
        if not self._suits(target, source):
            return False
        shape = (-1, 1) if source.is_contiguous() else (len(source), -1)
        target, source = (each.view(shape).view(self._torch.uint8) for each in (target, source))
        if not (rows := _BUFFER_BYTES // source.shape[1]) or not self._has_buffers():
            return False
        for to, piece in zip(target.split(rows), source.split(rows), strict=True):
            buffer, was_read = self._slots[next(self._turns)]
            staged = buffer[: piece.numel()].view(piece.shape)
            was_read.synchronize()
            self._fill(staged.numpy(), piece.numpy())
            self._copy(to, staged, non_blocking=True)
            was_read.record()
        return True

    def finish(self) -> bool:
        """Whether it copied anything."""
        for _, was_read in self._slots:
            was_read.synchronize()
        return bool(self._slots)

    def _suits(self, target: Any, source: Any) -> bool:
        torch = self._torch
        return bool(
            type(target) is type(source) is torch.Tensor
            and source.layout == torch.strided
            and source.nbytes >= 2 * _BYTES_A_THREAD
            and target.is_cuda
            and source.is_cpu
            and (target.dtype, target.shape) == (source.dtype, source.shape)
            and not (target.requires_grad or source.requires_grad or source.is_complex())
            and target.is_contiguous()
            and (source.is_contiguous() or source.stride()[1:] == (1,))
            and target.get_device() == torch.cuda.current_device()
            and not source.is_pinned()
        )

    def _has_buffers(self) -> bool:
        torch = self._torch
        if not self._slots and torch.cuda.memory_allocated() < _SMALLEST_MODEL_BYTES:
            return False
        try:
            while len(self._slots) < 2:
                buffer = torch.empty(
                    _BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True
                )
                self._slots.append((buffer, torch.cuda.Event()))
        except RuntimeError:  # The host allows no more pinned memory.
            return False
        return True

    def _fill(self, staged: Any, piece: Any) -> None:
        """NumPy copies without Python's lock, and leaves torch's thread settings alone."""
        parts = min(self._threads, max(1, piece.nbytes // _BYTES_A_THREAD))
        step = -(-len(piece) // parts)

        def fill_from(row: int) -> None:
            staged[row : row + step] = piece[row : row + step]

        list(self._pool.map(fill_from, range(0, len(piece), step)))


PATCHES: dict[str, Patch] = {"pageable-copies": copy_through_pinned_buffers}
