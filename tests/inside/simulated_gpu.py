"""Stands in for the GPU, under unmodified SGLang and torch.

"cuda" tensors live on the CPU and Triton kernels do nothing. Streams, graphs and memory pools only
keep books, in the journal file that SIMULATED_GPU_JOURNAL names. A replay runs only
what went through `launch`.
"""

import functools
import itertools
import json
import os
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import sgl_kernel
import torch
import torch._dynamo
import torch.distributed
import triton
from torch.overrides import TorchFunctionMode

GIB = 1 << 30
live_graphs = weakref.WeakSet()
driver = SimpleNamespace(capturing=False, claims_tensors=False)
_pool_ids = itertools.count(1)
_used_pools = set()


def note(event, **details):
    with Path(os.environ["SIMULATED_GPU_JOURNAL"]).open("a") as journal:
        print(json.dumps({"event": event, **details}), file=journal)


class Stream:
    ids = itertools.count()

    def __init__(self, *args, **kwargs):
        self.cuda_stream = next(self.ids)

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        pass

    def synchronize(self):
        pass


class Event:
    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass


_streams = [Stream()]


class OnStream:
    """The overlap scheduler enters the same one at every step."""

    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        _streams.append(self._stream)

    def __exit__(self, *exception):
        _streams.pop()


def new_pool():
    return (0, next(_pool_ids))


class CUDAGraph:
    _pool = None

    def capture_begin(self, pool=None, **options):
        self._pool = pool or new_pool()
        pool_is_live = any(graph._pool == self._pool for graph in live_graphs)
        note(
            "capture",
            stream=_streams[-1].cuda_stream,
            pool=self._pool[1],
            graphs_alive=len(live_graphs),
            pool_was_dead=self._pool in _used_pools and not pool_is_live,
        )
        _used_pools.add(self._pool)
        live_graphs.add(self)
        driver.capturing, driver.captured = True, []
        self._kernels = driver.captured

    def capture_end(self):
        driver.capturing = False

    def pool(self):
        if self._pool is None:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    def reset(self):
        self._pool = None
        live_graphs.discard(self)

    def raw_cuda_graph_exec(self):
        return 0

    def replay(self):
        if os.environ.get("SIMULATED_GPU_HAS_PREFILL_GRAPHS"):
            note("replay")
        for kernel in self._kernels:
            kernel()


def launch(kernel):
    """For a stand-in kernel that computes."""
    if driver.capturing:
        driver.captured.append(kernel)
    else:
        kernel()


def _to_cpu(value):
    is_cuda = (isinstance(value, str) and value.startswith("cuda")) or (
        isinstance(value, torch.device) and value.type == "cuda"
    )
    return "cpu" if is_cuda else value


def _note_scatter(tensor, index, values):
    """A KV cache is [slot, head, dimension], and nothing else here is written so in a capture."""
    if driver.capturing and tensor.dim() == 3 and isinstance(index, torch.Tensor):
        note("kv-write-in-capture", slots=index.tolist())


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func == torch.Tensor.is_cuda.__get__ and driver.claims_tensors:
            return True
        if func is torch.Tensor.get_device and driver.claims_tensors:
            return 0
        if kwargs.get("non_blocking") and func.__name__ == "copy_":
            note("async-copy", bytes=args[0].nbytes)
        if func is torch.empty:
            func = torch.zeros  # No kernel will fill it, and it may be used as an index.
        if func is torch.Tensor.to:
            args = [_to_cpu(each) for each in args]
        if "device" in kwargs:
            kwargs["device"] = _to_cpu(kwargs["device"])
        if func is torch.Tensor.__setitem__ and not torch.compiler.is_compiling():
            _note_scatter(*args)
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


def _note_graph(graph, example_inputs):
    calls = [node.target for node in graph.graph.nodes if node.op == "call_method"]
    note("graph", calls=calls, in_capture=driver.capturing)
    return graph.forward


def _compile(function=None, *, mode=None, dynamic=None, disable=False, real=torch.compile, **more):
    """Dynamo is real. Inductor, which would write the GPU kernels, is left out."""
    cuts_prefill_graphs = callable(more.get("backend"))
    backend = more["backend"] if cuts_prefill_graphs else _note_graph
    compiled = real(function, backend=backend, dynamic=dynamic, disable=disable)
    if mode is None and not cuts_prefill_graphs:
        return compiled

    # Only a whole model is given a mode. Dynamo should see it without the simulator's frames.
    @functools.wraps(compiled)
    def model(*args, **kwargs):
        with torch.overrides._pop_mode_temporarily():
            return compiled(*args, **kwargs)

    return model


def _returns(value):
    return lambda *args, **kwargs: value


def install():
    """Call before importing SGLang."""
    properties = SimpleNamespace(
        total_memory=80 * GIB, multi_processor_count=132, major=9, minor=0, is_integrated=False
    )
    properties.uuid = os.environ.get("SIMULATED_GPU_UUID", "GPU-0")
    stand_ins = {
        "CUDAGraph": CUDAGraph,
        "Stream": Stream,
        "Event": Event,
        "stream": OnStream,
        "current_stream": lambda *args: _streams[-1],
        "graph_pool_handle": new_pool,
        "current_device": _returns(0),
        "device_count": _returns(1),
        "get_device_capability": _returns((9, 0)),
        "get_device_name": _returns("simulated"),
        "get_device_properties": _returns(properties),
        "mem_get_info": _returns((80 * GIB, 80 * GIB)),
        **{name: _returns(None) for name in ("set_device", "synchronize", "empty_cache")},
    }
    for name, stand_in in stand_ins.items():
        setattr(torch.cuda, name, stand_in)
    for name in ("Stream", "stream", "current_stream", "empty_cache"):
        setattr(torch.cpu, name, stand_ins[name])
    # torch's own Python function stays, so Dynamo treats it as it does on a GPU.
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: driver.capturing
    torch.cpu.is_current_stream_capturing = torch.cuda.is_current_stream_capturing
    torch._C._host_emptyCache = _returns(None)
    triton.runtime.JITFunction.run = _returns(None)

    for name in ("init_process_group", "new_group"):
        setattr(torch.distributed, name, _over_gloo(getattr(torch.distributed, name)))

    torch.compile = _compile
    trace = torch._dynamo.convert_frame._compile

    def counted(code, *args, **kwargs):
        note("compile", function=code.co_name, in_capture=driver.capturing)
        return trace(code, *args, **kwargs)

    torch._dynamo.convert_frame._compile = counted
    CudaIsCpu().__enter__()


def install_kernel_libraries():
    """SGLang 0.4 has no path without CUDA, so it is told of a GPU and gets kernels that idle."""
    torch.cuda.is_available = lambda: sys._getframe(1).f_globals["__name__"].startswith("sglang")
    os.environ["PATH"] = f"{Path(__file__).parent}{os.pathsep}{os.environ['PATH']}"  # nvidia-smi
    os.environ.update(SGLANG_IS_FLASHINFER_AVAILABLE="false", SGL_ENABLE_JIT_DEEPGEMM="0")
    for name in (
        "",
        ".jit_kernels",
        ".jit.compiler",
        *(f".jit_kernels.{x}" for x in ("gemm", "runtime", "tuner")),
    ):
        sys.modules[f"deep_gemm{name}"] = MagicMock()
    sgl_kernel.rmsnorm = lambda values, *args: values.clone()
    for name in ("fused_add_rmsnorm", "silu_and_mul", "apply_rope_with_cos_sin_cache_inplace"):
        setattr(sgl_kernel, name, _returns(None))


def _over_gloo(function):
    def call(*args, **kwargs):
        return function(*args, **{**kwargs, "backend": "gloo", "pg_options": None})

    return call
