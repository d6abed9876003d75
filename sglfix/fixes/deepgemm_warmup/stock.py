"""Learns what SGLang's own warm-up would do by running it dry, so that every release is matched."""

import os
import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

from sglfix.fixes.deepgemm_warmup.calls import Call, template_of
from sglfix.fixes.site import Function

# DeepGEMM's process-wide settings that steer its choice of kernel, each with a getter and a setter.
_SETTINGS = ("num_sms", "tc_util", "pdl", "mk_alignment_for_contiguous_layout")


class Shape(NamedTuple):
    kernel_type: Any
    n: int
    k: int
    num_groups: int


class Stock:
    """SGLang's `compile_utils` module, and its unpatched sweep."""

    def __init__(self, module: ModuleType, sweep: Function) -> None:
        self.module, self._sweep = module, sweep

    def m_list(self) -> list[int]:
        return list(self.module._BUILTIN_M_LIST)

    def dense_shapes(self, model: Any) -> list[Shape]:
        """The model's linear layers that will run on DeepGEMM."""
        shapes: dict[Shape, None] = {}
        for layer in model.modules():
            kernel = getattr(getattr(layer, "quant_method", None), "w8a8_block_fp8_linear", None)
            name = getattr(getattr(kernel, "func", kernel), "__name__", "")
            if name.startswith("deepgemm_") and getattr(layer.quant_method, "block_quant", False):
                n, k = layer.weight.shape
                if n % 64 == 0 and k % 128 == 0:  # SGLang sends other sizes to Triton.
                    shapes[Shape(self.module.DeepGemmKernelType.GEMM_NT_F8F8BF16, n, k, 1)] = None
        return list(shapes)

    def still_to_warm(self, shapes: list[Shape]) -> list[Shape]:
        if not (self.module._ENABLE_JIT_DEEPGEMM_PRECOMPILE and self.module._DO_COMPILE_ALL):
            return []
        return [shape for shape in shapes if shape not in self.module._INITIALIZATION_DICT]

    def sizes(self, shape: Shape, m_list: list[int]) -> list[int]:
        """The Ms that SGLang would run, after it has dropped those unaligned or too large."""
        sizes: list[int] = []
        counter = SimpleNamespace(execute=lambda m: sizes.append(m))
        with (
            patch.object(self.module._BaseWarmupExecutor, "create", lambda *_, **__: counter),
            self._without_progress_bar(),
        ):
            self._sweep(*shape, m_list)
        return sizes

    def call(self, shape: Shape) -> Call:
        """The call that SGLang would make into DeepGEMM for each M."""

        def run(spy: object, max_m: int, m: int) -> None:
            kernel_type, n, k, num_groups = shape
            executor = self.module._BaseWarmupExecutor.create(
                kernel_type, max_m=max_m, n=n, k=k, num_groups=num_groups
            )
            with patch.object(self.module, "deep_gemm", spy):
                executor.execute(m=m)

        return template_of(run)

    def run(self, shape: Shape, sizes: list[int]) -> None:
        with self._without_progress_bar():
            self._sweep(*shape, sizes)

    def mark_warm(self, shape: Shape) -> None:
        self.module._INITIALIZATION_DICT[shape] = True

    def settings(self) -> dict[str, object]:
        library = self.module.deep_gemm
        return {
            name: getattr(library, f"get_{name}")()
            for name in _SETTINGS
            if hasattr(library, f"get_{name}") and hasattr(library, f"set_{name}")
        }

    def nvcc(self) -> Path:
        """The compiler that DeepGEMM picks."""
        if os.environ.get("DG_JIT_USE_NVRTC", "0") != "0":
            raise RuntimeError("DeepGEMM is set to compile with NVRTC")
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        in_toolkit = f"{home}/bin/nvcc" if home else shutil.which("nvcc")
        chosen = os.environ.get("DG_JIT_NVCC_COMPILER") or in_toolkit or "/usr/local/cuda/bin/nvcc"
        return Path(chosen).absolute()

    def capability(self) -> tuple[int, int]:
        major, minor = self.module.torch.cuda.get_device_capability()
        return major, minor

    def identity(self) -> list[object]:
        """What else decides the kernels. If it misses something, `Batch.finish` notices."""
        library = Path(self.module.deep_gemm.__file__).parent
        files = [Path(self.module.__file__ or ""), *sorted(library.glob("*.*")), self.nvcc()]
        variables = {name: value for name, value in os.environ.items() if name.startswith("DG_")}
        del variables["DG_JIT_CACHE_DIR"]
        stamps = [(path, path.stat().st_size, path.stat().st_mtime) for path in files]
        return [stamps, sorted(variables.items()), self.capability(), self.settings()]

    def _without_progress_bar(self) -> AbstractContextManager[object]:
        return patch.object(self.module, "tqdm", lambda sizes, **_: sizes)
