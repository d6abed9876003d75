"""Keeps what a load overwrites, so that the load can be undone. The load itself runs unchanged."""

import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from sglfix.fixes.rl_control.attributes import replaced

torch: Any = import_module("torch")
_DispatchMode: Any = import_module("torch.utils._python_dispatch").TorchDispatchMode


class UndoLog:
    """The copies are in host memory, since the load may need all that the GPU has left."""

    def __init__(self, model: Any, most_bytes: int) -> None:
        self._model, self._places = model, _places_of(model)
        self._bytes_left = most_bytes
        self._entries: list[tuple[Any, tuple[Any, ...], Any]] = []
        self._gap = ""
        self._lock = threading.Lock()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A mode holds for one thread, and DeepSeek's loader hands tensors to a pool."""
        submit: Callable[..., Any] = ThreadPoolExecutor.submit
        loader = threading.current_thread()

        def recorded(task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with _BeforeWrites(self._keep):
                return task(*args, **kwargs)

        def submit_recorded(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is loader:
                args = (recorded, *args)
            return submit(pool, *args, **kwargs)

        with replaced(ThreadPoolExecutor, "submit", submit_recorded), _BeforeWrites(self._keep):
            yield

    def undo(self) -> str:
        """Returns why the weights could not be put back, if they could not."""
        if self._gap:
            return self._gap
        if _places_of(self._model) != self._places:
            return "the load has replaced some of the model's tensors"
        with torch.inference_mode():
            for reference, place, old in reversed(self._entries):
                if (storage := reference()) is not None:
                    old.new_empty(0, device=storage.device).set_(storage, *place).copy_(old)
        return ""

    def _keep(self, tensor: Any) -> None:
        with self._lock:
            if self._gap or tensor.is_meta:
                return
            try:
                self._bytes_left -= tensor.nbytes
                if self._bytes_left < 0:
                    raise MemoryError("too little host memory is free")
                # Weakly, so that the load's own temporaries are freed when they were before.
                storage = weakref.ref(tensor.untyped_storage())
                place = (tensor.storage_offset(), tensor.shape, tensor.stride())
                self._entries.append((storage, place, tensor.detach().to("cpu", copy=True)))
            except Exception as error:  # A good update must go through all the same.
                self._gap = f"the old weights were not kept: {error}"
                self._entries.clear()


class _BeforeWrites(_DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, keep: Callable[[Any], None]) -> None:
        super().__init__()
        self._keep = keep

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch would skip a compiled function, or refuse to run it."""
        return True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        schema = getattr(operator, "_schema", None)
        if schema is not None and schema.is_mutable:
            for index, parameter in enumerate(schema.arguments):
                if parameter.alias_info and parameter.alias_info.is_write:
                    value = args[index] if index < len(args) else kwargs.get(parameter.name)
                    for each in value if isinstance(value, list | tuple) else [value]:
                        if isinstance(each, torch.Tensor):
                            self._keep(each)
        return operator(*args, **kwargs)


def _places_of(model: Any) -> dict[tuple[int, str], tuple[Any, ...]]:
    """Where each tensor of the model lies. A load can rebind one without a write."""
    return {
        (id(module), name): _place_of(value)
        for module in model.modules()
        for attributes in (module._parameters, module._buffers, vars(module))
        for name, value in attributes.items()
        if isinstance(value, torch.Tensor)
    }


def _place_of(tensor: Any) -> tuple[Any, ...]:
    try:
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    except Exception:  # It is sparse, lazy, or a wrapper with no storage of its own.
        return (id(tensor),)
