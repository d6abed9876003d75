"""When builds start, and the count of those that SGLang then asks for."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from sglfix.fixes._shared.around_calls import Call, Steps
from sglfix.fixes._shared.launch_command import launch_command
from sglfix.fixes.early_builds.notes import notes_folder, times_noted
from sglfix.fixes.early_builds.plan import foresee, options_of
from sglfix.fixes.early_builds.supervision import start_builder
from sglfix.host.files import read_small_file
from sglfix.matrix.install import Install
from sglfix.matrix.locate import find_install
from sglfix.patching.site import Function, Site


def before_import(install: Install, targets: Mapping[str, str]) -> None:
    if not (command := launch_command()):
        return
    config = {}
    with suppress(OSError, ValueError, TypeError):
        config = {**json.loads(read_small_file(Path(command.model, "config.json")))}
    with suppress(Exception):  # SGLang says what is wrong with the model or the cache.
        kernels = foresee(config | config.get("text_config", {}), options_of(command))
        start_builder(kernels, install)


def build_before_the_weights(call: Call) -> Steps:
    """For a model that the launcher could not read. With the same plan, this starts nothing."""
    with suppress(Exception):
        runner = call.args[0]
        config = vars(runner.model_config.hf_text_config)
        start_builder(foresee(config, runner.server_args), find_install())
    yield


def count_loads(site: Site) -> None:
    def wrap(load: Function) -> Function:
        def count_and_load(path: Any, *args: Any, **kwargs: Any) -> Any:
            with suppress(Exception):
                library = Path(path).resolve()
                if library.name.startswith("sgl_kernel_jit") or "cached_ops" in library.parts:
                    site.acted(_origin(library))
            return load(path, *args, **kwargs)

        return count_and_load

    site.wrap(wrap)


def _origin(library: Path) -> str:
    times = times_noted(_own_notes(), library)
    if library.stat().st_mtime_ns in times:
        return "kernels foreseen"
    return f"{'built again' if times else 'not foreseen'}: {library.stem}"


@cache
def _own_notes() -> Path:
    return notes_folder(find_install())
