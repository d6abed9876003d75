"""Imports less of SGLang, and imports the rest sooner."""

from collections.abc import Mapping

from sglfix.fixes._shared.launch_command import launch_command
from sglfix.fixes.lean_imports import bytecode, loading, registry
from sglfix.fixes.lean_imports.compile_ahead import Compilers
from sglfix.matrix.install import Install
from sglfix.patching.site import Patch


def before_import(install: Install, targets: Mapping[str, str]) -> None:
    on_compile = Compilers(install.package).follow if launch_command() else None
    bytecode.keep_compiled_modules(install.package, on_compile)
    loading.speed_up_imports()


PATCHES: dict[str, Patch] = {
    "list-modules": registry.list_only_wanted_models,
    "every-model": registry.import_models_on_demand,
}
