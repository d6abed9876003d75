"""Compiles the kernels that a server will ask for side by side, while SGLang is imported."""

from sglfix.fixes._shared.around_calls import around_calls
from sglfix.fixes.early_builds.hooks import before_import, build_before_the_weights, count_loads
from sglfix.patching.site import Patch

__all__ = ["PATCHES", "before_import"]

PATCHES: dict[str, Patch] = {
    "load-model": around_calls(build_before_the_weights),
    "load-library": count_loads,
}
