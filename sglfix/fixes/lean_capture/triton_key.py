"""Triton hashes its own 400 MB before it launches a first kernel. That can pass with the load."""

import sys
import threading
from contextlib import suppress

from sglfix.fixes._shared.around_calls import Call, Steps

_MODULES = ("triton.runtime.cache", "triton.compiler.compiler")


def hash_meanwhile(call: Call) -> Steps:
    if call.site.module.torch.cuda.is_initialized():
        threading.Thread(target=_hash, name="sglfix triton key", daemon=True).start()
    yield


def _hash() -> None:
    for name in _MODULES:
        with suppress(Exception):  # Triton meets the same error itself, if it matters.
            sys.modules[name].triton_key()
