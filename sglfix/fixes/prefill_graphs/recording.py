"""One forward as CUDA graphs, with the operators that no graph can hold between them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from sglang.srt.compilation.weak_ref_tensor import weak_ref_tensors
from torch._ops import OpOverloadPacket
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class Recording(NamedTuple):
    steps: list[Callable[[], object]]
    output: Any

    def replay(self) -> Any:
        for step in self.steps:
            step()
        return self.output


def record(forward: Callable[[], Any], eager_operators: set[str], pool: object) -> Recording:
    """Runs nothing on the GPU. The eager operators must return nothing, as SGLang's do."""
    with _Recorder(eager_operators, pool) as recorder:
        recorder.begin_graph()
        try:
            output = forward()
        finally:
            recorder.end_graph()
    return Recording(recorder.steps, _unowned(output))


def _unowned(value: Any) -> Any:
    """Views that keep no memory, so that every size shares that of the largest."""
    return tree_map_only(torch.Tensor, weak_ref_tensors, value)


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, eager_operators: set[str], pool: object) -> None:
        super().__init__()
        self.steps: list[Callable[[], object]] = []
        self._eager_operators, self._pool = eager_operators, pool
        self._graph: Any = None

    def begin_graph(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool)
        self._graph = graph

    def end_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph:
            graph.capture_end()
            self.steps.append(graph.replay)

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if type(func) is not OpOverloadPacket or str(func) not in self._eager_operators:
            return func(*args, **kwargs or {})
        self.end_graph()
        self.steps.append(partial(func, *_unowned(args), **_unowned(kwargs or {})))
        self.begin_graph()
        return None
