"""The server's side: starts a builder, and tells of its progress."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from sglfix.caches.folders import cache_folders
from sglfix.fixes.early_builds.notes import claim
from sglfix.fixes.early_builds.plan import Kernel
from sglfix.host.die_with_parent import dying_with_parent
from sglfix.host.environment import child_environ
from sglfix.matrix.install import Install
from sglfix.messages import counted, say
from sglfix.settings import ENABLE


def start_builder(kernels: list[Kernel], install: Install) -> None:
    if kernels and (note := claim(kernels, install)):
        # `import sglang` may move this cache, and the builder skips that import.
        flashinfer = cache_folders(install)["FlashInfer"]
        settings = {ENABLE: "0", flashinfer.variable: str(flashinfer.path.parents[1])}
        arguments = kernels, note, child_environ() | settings
        threading.Thread(target=_run, args=arguments, name="sglfix builds", daemon=True).start()


def _run(kernels: list[Kernel], note: TextIO, environ: dict[str, str]) -> None:
    words = "-m", f"{__package__}.builder", note.fileno(), json.dumps(kernels)
    with suppress(OSError):
        with note:
            builder = subprocess.Popen(
                dying_with_parent(sys.executable, *words),
                env=environ,
                pass_fds=[note.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
        threading.Thread(target=_tell, args=[builder.stdout], daemon=True).start()
        if builder.wait():  # If it was killed, its compilers are left.
            os.killpg(builder.pid, signal.SIGTERM)


def _tell(reports: Iterable[str]) -> None:
    began = time.monotonic()
    started: list[str] = []
    failed: list[str] = []
    for kind, name, cause in map(json.loads, reports):
        if kind == "compiling":
            if not started:
                say("compiling this server's kernels in the background.", "INFO")
            started.append(name)
        elif kind == "failed":
            if not failed:
                say(f"leaving {name} for SGLang to compile, after {cause}", "INFO")
            failed.append(name)
        elif built := [each for each in started if each not in failed]:
            count, seconds = counted(len(built), "kernel", "kernels"), time.monotonic() - began
            say(f"compiled {count} in {seconds:.0f} s: {', '.join(built)}.", "INFO")
