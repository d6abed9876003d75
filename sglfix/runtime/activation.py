"""Waits for SGLang's import, then decides each fix and hands it to a binding."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from sglfix.matrix.catalog import load_catalog
from sglfix.runtime.descendants import enable_in_descendants, not_yet_reported
from sglfix.runtime.messages import refuse, say
from sglfix.settings import Settings, read_settings

if TYPE_CHECKING:
    from sglfix.runtime.process import Process

_process: "Process | None" = None
_sglang_came_first = "sglang" in sys.modules


def activate() -> None:
    """Registers a hook and no more: this also runs from a `.pth` file, where errors are lost."""
    settings = _settings()
    if settings.enabled:
        enable_in_descendants()
    if not settings.enabled and not settings.strict:
        return
    if "sglang" in sys.modules:
        _start_after_sglang()
    else:
        sys.meta_path.insert(0, _FirstLookAtSGLang())


def status() -> dict[str, Any]:
    """What is bound in this process, and why. Before SGLang is imported, what would be."""
    from sglfix.runtime.process import Process

    return (_process or Process(_settings())).snapshot()


class _FirstLookAtSGLang:
    """Puts off importing wrapt, whose folder may not be on the path yet when a `.pth` runs."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "sglang":
            return None
        sys.meta_path.remove(self)
        _start_after_sglang()
        return importlib.util.find_spec(name)


def _start_after_sglang() -> None:
    import wrapt

    wrapt.register_post_import_hook(_start, "sglang")


def _start(_sglang: ModuleType) -> None:
    global _process
    # Read again: a program may set toggles between importing sglfix and importing SGLang.
    settings = _settings()
    if settings.strict and settings.mistakes:
        refuse(settings.mistakes[0])
    if settings.enabled and _process is None:
        from sglfix.runtime.process import Process

        _process = Process(settings)
        _process.start(after_sglang=_sglang_came_first)


def _settings() -> Settings:
    settings = read_settings(os.environ, load_catalog())
    for mistake in not_yet_reported(settings.mistakes):
        say(mistake)
    return settings
