"""A process without a GPU that calls the libraries' own build functions, side by side.

The server calls the same functions later. It finds their work done, or waits on their locks, so on
a busy host a lower priority would hold it up.
"""

import inspect
import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

from sglfix.fixes.early_builds import notes, stand_ins
from sglfix.fixes.early_builds.plan import Kernel
from sglfix.gpu.driver_facts import ask_driver
from sglfix.host.die_with_parent import stop_group_with_parent
from sglfix.host.environment import restore_search_path
from sglfix.host.limits import Room, room

_COMPILERS_A_KERNEL = 2
_LONGEST_CAUSE = 200
# What the libraries print must not mix with the reports.
_REPORTS = os.dup(1)


def main(note: int, kernels: list[Kernel]) -> None:
    os.dup2(2, 1)
    stop_group_with_parent()
    restore_search_path()
    capabilities = {*(ask_driver(start=True).gpus or [])}
    if len(capabilities) != 1:
        return
    cpus, memory = room()
    # The server, which is still growing, keeps the other half.
    compilers = Room(cpus, memory // 2).compilers
    each_takes = min(compilers, _COMPILERS_A_KERNEL)
    os.environ.setdefault("MAX_JOBS", str(each_takes))
    stand_ins.install(*divmod(capabilities.pop(), 10))
    # Processes, since the build functions change the environment and keep unguarded caches.
    workers = min(len(kernels), compilers // each_takes)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        if all(list(pool.map(_try_to_build, kernels, [note] * len(kernels)))):
            notes.mark_whole(note)


def _try_to_build(kernel: Kernel, note: int) -> bool:
    try:
        with patch("subprocess.run", _reporting_compiles(kernel.name)):
            for library in _build(kernel):
                notes.add_library(note, library)
    except Exception as error:
        _report_failure(kernel.name, error)
        return False
    return True


def _build(kernel: Kernel) -> list[Path]:
    function = next(filter(None, map(stand_ins.find_function, kernel.places)), None)
    if not function:
        return []
    torch, parameters = sys.modules["torch"], inspect.signature(function).parameters
    arguments = {
        name: getattr(torch, value) if name.endswith("dtype") else value
        for name, value in kernel.arguments.items()
        if name in parameters
    }
    with stand_ins.no_loading() as libraries:
        result = function(**arguments)
        if hasattr(result, "build_and_load"):
            with stand_ins.flashinfer_target():
                result.build_and_load()
    # The newest releases load a library from a staging folder, which they then rename.
    moved = (each.parent.parent.glob(f"*/{each.name}") for each in libraries if not each.exists())
    return [*filter(Path.exists, libraries), *(each for found in moved for each in found)]


def _reporting_compiles(name: str) -> Any:
    run = subprocess.run

    def report_and_run(args: Any, **kwargs: Any) -> Any:
        if Path(args[0]).name == "ninja" and "-t" not in args:
            trial = run([*args, "-n"], cwd=kwargs.get("cwd"), capture_output=True)
            if b"no work to do" not in trial.stdout:
                _report("compiling", name)
        return run(args, **kwargs)

    return report_and_run


def _report_failure(name: str, error: Exception) -> None:
    lines = str(error).splitlines() or [""]
    # A compiler's complaint comes after pages of its command.
    cause = next((each for each in lines if "error" in each), lines[0])
    _report("failed", name, f"{type(error).__name__}: {cause[-_LONGEST_CAUSE:]}")


def _report(kind: str, name: str = "", detail: str = "") -> None:
    os.write(_REPORTS, f"{json.dumps([kind, name, detail])}\n".encode())


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), [Kernel(*each) for each in json.loads(sys.argv[2])])
    except Exception as error:
        _report_failure("the kernels", error)
        raise
    _report("ended")
