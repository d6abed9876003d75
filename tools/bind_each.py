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
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import sglfix
from sglfix.matrix.decide import decide_all
from sglfix.matrix.locate import find_install
from sglfix.runtime.activation import activate, current_settings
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


def locations() -> list[str]:
    decisions = decide_all(find_install(), current_settings()).values()
    return [location for decision in decisions for location in decision.targets.values()]


def bind(source: str) -> dict[str, Any]:
    sys.path.insert(0, source)
    try:
        importlib.import_module("sglang")
        for location in locations():
            # First, as in a worker: some modules cannot be the first of their import cycle.
            importlib.import_module("sglang.srt.managers.scheduler")
            module = location.split(":")[0]
            if find_spec(module.partition(".")[0]):  # A forced fix may hook an absent library.
                importlib.import_module(module)
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1].filename.removeprefix(f"{source}/")
        return {"error": " ".join(f"{type(error).__name__} in {where}: {error}".split())}
    return sglfix.status()


def main(report_on: Callable[[str], dict[str, Any]] = bind) -> None:
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print too.
    for library in _LIBRARIES:
        with contextlib.suppress(ImportError):
            importlib.import_module(library)
    import_stand_ins.install()
    activate()
    gc.disable()
    for source in sys.argv[1:]:
        if not (child := os.fork()):
            print(json.dumps(report_on(source)), file=reports, flush=True)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            print(json.dumps({"error": f"it exited with {status}"}), file=reports, flush=True)


if __name__ == "__main__":
    main()
