"""The simulated GPU, on which a kernel fails in a capture with CAPTURE_FAILS_WITH."""

import os
import runpy
from pathlib import Path

import wrapt

runpy.run_path(str(Path(__file__).parents[1] / "inside" / "sitecustomize.py"))


@wrapt.when_imported("simulated_gpu")
def fail_in_captures(gpu):
    run_kernel, end_capture = gpu.CudaIsCpu.__torch_function__, gpu.CUDAGraph.capture_end

    def kernel(mode, function, *args, **kwargs):
        if gpu.driver.capturing and function is gpu.torch.nn.functional.linear:
            raise RuntimeError(os.environ["CAPTURE_FAILS_WITH"])
        return run_kernel(mode, function, *args, **kwargs)

    def capture_end(graph):
        end_capture(graph)
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    gpu.CudaIsCpu.__torch_function__, gpu.CUDAGraph.capture_end = kernel, capture_end
