"""Times a whole command, as its user waits for it."""

import statistics
import subprocess
import timeit
from pathlib import Path

from tools.server import clean_environ

_RUNS = 11


def median_ms(*command: str | Path, status: int = 0, **environ: str) -> int:
    def run() -> None:
        result = subprocess.run(command, env=clean_environ(**environ), capture_output=True)
        if result.returncode != status:
            raise RuntimeError(f"{command} exited with {result.returncode}: {result.stderr!r}")

    return round(statistics.median(timeit.repeat(run, number=1, repeat=_RUNS)) * 1000)
