"""A model's forward that captures each prefill size once, and then replays it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.compilation import piecewise_context_manager as piecewise

from sglfix.fixes.prefill_graphs.recording import Recording, record
from sglfix.patching.site import Function


@dataclass(eq=False)
class GraphedForward:
    forward: Function
    eager_operators: set[str]
    pool: object
    warms_each_size: bool
    on_capture: Callable[[], None]
    _recordings: dict[Hashable, Recording] = field(default_factory=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not piecewise.is_in_piecewise_cuda_graph():
            return self.forward(*args, **kwargs)
        inputs = _identity_of(*args, *kwargs.values())
        if piecewise.get_pcg_capture_stream() is None:
            recording = self._recordings.get(inputs)
            return recording.replay() if recording else self.forward(*args, **kwargs)
        if inputs not in self._recordings:
            self._recordings[inputs] = self._capture(lambda: self.forward(*args, **kwargs))
        return self._recordings[inputs].output

    def _capture(self, forward: Callable[[], Any]) -> Recording:
        if self.warms_each_size or not self._recordings:
            forward()
            torch.cuda.empty_cache()
        self.on_capture()
        return record(forward, self.eager_operators, self.pool)


def _identity_of(*values: object) -> Hashable:
    """A graph reads the addresses that it was captured with."""
    return tuple((each.data_ptr(), each.shape) for each in values if isinstance(each, torch.Tensor))
