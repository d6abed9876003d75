"""Logs how long DeepGEMM's warm-up holds a server up, in the same way with or without sglfix."""

import functools
import os
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

_LOADER = "sglang.srt.model_loader.loader"


def timed(module: ModuleType, name: str, sign: int = 1) -> None:
    function = getattr(module, name)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = function(*args, **kwargs)
        if (seconds := time.perf_counter() - began) > 0.001:
            with Path(os.environ["WARMUP_TIMES"]).open("a") as log:
                print(sign * seconds, file=log)
        return result

    setattr(module, name, call)


def time_from_outside(_: ModuleType) -> None:
    timed(sys.modules[_LOADER], "_initialize_model")
    warmup = sys.modules["sglang.srt.layers.deep_gemm_wrapper.compile_utils"]
    timed(warmup, "_maybe_compile_deep_gemm_one_type_all")


# Building the model is timed inside sglfix's wrapper and outside it. The difference is warm-up.
wrapt.register_post_import_hook(lambda loader: timed(loader, "_initialize_model", -1), _LOADER)
wrapt.register_post_import_hook(time_from_outside, "sglang.srt.model_executor.model_runner")
