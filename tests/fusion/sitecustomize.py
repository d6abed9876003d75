"""With this folder on PYTHONPATH, real SGLang and FlashInfer run on simulated peer GPUs."""

import importlib
import runpy
from pathlib import Path

import wrapt

runpy.run_path(str(Path(__file__).parents[1] / "inside" / "sitecustomize.py"))


@wrapt.when_imported("sglang")
def simulate_peers(sglang):
    importlib.import_module("simulated_peers").install()
