"""A call into DeepGEMM, written down so that another process can repeat it for any M."""

from collections.abc import Callable
from typing import Any, NamedTuple

# Primes that no layer has as a width, so they can be told apart from the call's other numbers.
_M, _MAX_M = 251, 509


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    device: Any


class Call(NamedTuple):
    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def template_of(run: Callable[[object, int, int], None]) -> Call:
    """`run(library, max_m, m)` must make one call into the library."""
    calls = []

    class Spy:
        def __getattr__(self, function: str) -> Callable[..., None]:
            return lambda *args, **kwargs: calls.append((function, args, kwargs))

    run(Spy(), _MAX_M, _M)
    ((function, args, kwargs),) = calls
    return Call(function, _described(args), {key: _described(each) for key, each in kwargs.items()})


def bind(call: Call, torch: Any, library: Any, max_m: int) -> Callable[[int], None]:
    """Allocates the call's tensors, and returns a function that makes the call for one M."""

    def maker(value: Any) -> Callable[[int], Any]:
        if isinstance(value, Tensor):
            shape = [max_m if size in (_M, _MAX_M) else size for size in value.shape]
            tensor = torch.zeros(shape, dtype=value.dtype, device=value.device)
            return (lambda m: tensor[:m]) if value.shape[0] == _M else (lambda m: tensor)
        if isinstance(value, tuple):
            parts = [maker(part) for part in value]
            return lambda m: tuple([part(m) for part in parts])
        return (lambda m: m) if value == _M else (lambda m: value)

    function, args = getattr(library, call.function), maker(call.args)
    kwargs = {key: maker(value) for key, value in call.kwargs.items()}

    def make_call(m: int) -> None:
        function(*args(m), **{key: make(m) for key, make in kwargs.items()})

    return make_call


def _described(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if not hasattr(value, "dtype"):
        return value
    if not value.is_contiguous() or _M in value.shape[1:]:
        raise ValueError("SGLang's warm-up passes DeepGEMM a tensor of an unknown layout")
    return Tensor(tuple(value.shape), value.dtype, value.device)
