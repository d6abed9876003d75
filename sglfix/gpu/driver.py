"""Checked calls into the CUDA driver, through NVIDIA's Python bindings."""

import importlib
from types import ModuleType
from typing import Any


class DriverError(Exception):
    def __init__(self, function: str, code: str) -> None:
        super().__init__(function, code)
        self.function = function
        self.code = code
        """The driver's name for it, such as `CUDA_ERROR_OUT_OF_MEMORY`."""

    def __str__(self) -> str:
        return f"{self.function} failed with {self.code}"


def bindings() -> ModuleType:
    """The image's own. They are no requirement of sglfix, since SGLang pins them."""
    return importlib.import_module("cuda.bindings.driver")


def call(function: str, *arguments: object) -> Any:
    """The function's result: None, its one value, or a tuple of several."""
    status, *values = getattr(bindings(), function)(*arguments)
    if status.value:
        raise DriverError(function, status.name)
    return tuple(values) if len(values) > 1 else next(iter(values), None)
