"""Stands in for the GPU kernel libraries that SGLang imports even on a CPU. A call raises."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

_MODULES = {"sgl_kernel", "sgl_kernel.kvcacheio"}


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*args: object, **kwargs: object) -> NoReturn:
            raise RuntimeError(f"{self.__name__}.{name} needs a GPU")

        return kernel


class _Importer:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


sys.meta_path.append(_Importer())
