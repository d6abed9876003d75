"""Chooses loaders that import sooner. SGLang's own pause the garbage collector."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from sglfix.fixes.lean_imports import scikit_learn

_OBJECTS_OF_A_LARGE_IMPORT = 50_000
# From 3.12, Python freezes a few hundred objects of its own.
_FROZEN_BY_PYTHON = 2_000


def speed_up_imports() -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_importer = name == scikit_learn.IMPORTER
        if not is_importer and (name.partition(".")[0] != "sglang" or not gc.isenabled()):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            loader = scikit_learn.PuttingOffLoader if is_importer else _Loader
            spec.loader = loader(name, spec.origin)
            return spec
        return None


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _collector_paused():
            super().exec_module(module)


@contextmanager
def _collector_paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        is_large = gc.get_count()[0] > _OBJECTS_OF_A_LARGE_IMPORT
        if is_large and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            # Moves the new objects to the oldest generation, which saves two passes over them.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
