"""Lets the builder reach the build functions in seconds, and without a GPU."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

from sglfix.gpu.visibility import MASK

# Each takes seconds to import, for one name that no build depends on.
_SLOW_MODULES: dict[str, dict[str, Any]] = {
    "sglang.utils": {"is_in_ci": lambda: False},
    "sglang.srt.utils.custom_op": {
        "register_custom_op": lambda function=None, **_: function or (lambda each: each)
    },
}


def install(major: int, minor: int) -> None:
    """Hides the GPUs, so that nothing can make a context, and has torch describe one."""
    os.environ.update({MASK: "", "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1"})
    vars(importlib.import_module("torch.cuda")).update(
        is_available=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_device_capability=lambda device=None: (major, minor),
        get_device_properties=lambda device=None: SimpleNamespace(major=major, minor=minor),
        get_device_name=lambda device=None: "NVIDIA",
    )
    for name, contents in _SLOW_MODULES.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents)


def find_function(place: str) -> Any:
    """Imports its module, but skips the packages' own code, which imports everything."""
    module, name = place.split(":")
    parts = module.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            if not (spec := find_spec(package)):
                return None
            sys.modules[package] = module_from_spec(spec)
    return find_spec(module) and getattr(importlib.import_module(module), name, None)


@contextmanager
def no_loading() -> Iterator[list[Path]]:
    """Lists the libraries that would have been loaded."""
    libraries: list[Path] = []

    def add(path: str, **_: object) -> None:
        libraries.append(Path(path).resolve())

    with patch("tvm_ffi.load_module", add), patch("tvm_ffi.cpp.extension.load_module", add):
        yield libraries


def flashinfer_target() -> AbstractContextManager[object]:
    """A scheduler names its GPU to FlashInfer so, between the import and the builds."""
    major, minor = sys.modules["torch.cuda"].get_device_capability()
    return patch.dict(os.environ, FLASHINFER_CUDA_ARCH_LIST=f"{major}.{minor}{'a' * (major >= 9)}")
