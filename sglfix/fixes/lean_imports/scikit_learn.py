"""transformers imports scikit-learn, and with it SciPy and pandas, for one function.

Only its own assisted generation calls that, and SGLang runs without any of the three imports.
"""

import builtins
import importlib
from importlib.machinery import SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

IMPORTER = "transformers.generation.candidate_generator"


class PuttingOffLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


def _import(name: str, *args: Any) -> Any:
    if name == "sklearn.metrics" and ("roc_curve",) in args[2:3]:
        return SimpleNamespace(roc_curve=_roc_curve)
    return builtins.__import__(name, *args)


def _roc_curve(*args: Any, **kwargs: Any) -> Any:
    return importlib.import_module("sklearn.metrics").roc_curve(*args, **kwargs)
