"""Does the work of `sglfix.pth` where Python does not read it, as after `pip install --target`.

This folder goes first on PYTHONPATH, so any Python on the machine may run this file.
"""

import importlib.machinery
import importlib.util
import os
import site
import sys
from pathlib import Path


def _run_the_sitecustomize_that_this_one_hides() -> None:
    # Dropping the folder for good also keeps two copies of this file from calling each other.
    here = Path(__file__).resolve().parent
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _run_the_pth_file() -> None:
    root = str(Path(__file__).resolve().parents[3])
    if sys.version_info < (3, 10) or not os.environ.get("SGLFIX_ENABLE"):
        return
    if importlib.util.find_spec("sglfix") is None:
        sys.path.append(root)
    site.addpackage(root, "sglfix.pth", None)


try:
    _run_the_sitecustomize_that_this_one_hides()
finally:
    _run_the_pth_file()
