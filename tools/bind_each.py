"""The part of `tools.bind_all` that runs in an SGLang environment, with sglfix on.

Each argument is a folder that holds a release, and gets one line of JSON on standard output.
"""

import contextlib
import gc
import importlib
import json
import os
import sys
import traceback
from typing import Any

import sglfix
from sglfix.matrix.catalog import load_catalog
from sglfix.matrix.decide import decide_all
from sglfix.matrix.install import find_install
from sglfix.settings import read_settings
from tools import import_stand_ins

# Most of a release's import time, so they are imported once and each release gets a fork.
_LIBRARIES = (
    "aiohttp",
    "compressed_tensors",
    "fastapi",
    "IPython",
    "openai.types.responses",
    "torch._inductor.compile_fx",
    "torchvision",
    "transformers.modeling_utils",
    "transformers.models.auto.processing_auto",
    "xgrammar",
)


def bind(source: str) -> dict[str, Any]:
    sys.path.insert(0, source)
    try:
        importlib.import_module("sglang")
        decisions = decide_all(find_install(), read_settings(os.environ, load_catalog()))
        for decision in decisions.values():
            for location in decision.targets.values():
                # First, as in a worker: some modules cannot be the first of their import cycle.
                importlib.import_module("sglang.srt.managers.scheduler")
                importlib.import_module(location.split(":")[0])
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1].filename.removeprefix(f"{source}/")
        return {"error": " ".join(f"{type(error).__name__} in {where}: {error}".split())}
    return sglfix.status()


def main() -> None:
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print too.
    for library in _LIBRARIES:
        with contextlib.suppress(ImportError):
            importlib.import_module(library)
    import_stand_ins.install()
    gc.disable()
    for source in sys.argv[1:]:
        if not (child := os.fork()):
            print(json.dumps(bind(source)), file=reports, flush=True)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            print(json.dumps({"error": f"it exited with {status}"}), file=reports, flush=True)


if __name__ == "__main__":
    main()
