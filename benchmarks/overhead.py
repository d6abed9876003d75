"""What sglfix itself costs, in milliseconds. Needs no GPU."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from tools.releases import source_of
from tools.server import clean_environ

_RUNS = 11
_RELEASES = ("0.4.3", "0.5.12", "1.0.1")
_TIME_THE_DECISION = """
import importlib.metadata, sglfix, time
began = time.perf_counter()
sglfix.status()
print(time.perf_counter() - began)
"""


def measure(folder: Path) -> dict[str, Any]:
    def median_ms(*arguments: str, self_timed: bool = False, **environ: str) -> float:
        seconds = []
        for _ in range(_RUNS):
            began = time.perf_counter()
            output = subprocess.check_output(
                [sys.executable, *arguments], env=clean_environ(**environ), cwd=folder
            )
            seconds.append(float(output) if self_timed else time.perf_counter() - began)
        return round(statistics.median(seconds) * 1000, 1)

    sites = {release: str(source_of(release)) for release in _RELEASES}
    return {
        "python, sglfix off": median_ms("-c", ""),
        "python, SGLFIX_ENABLE=1": median_ms("-c", "", SGLFIX_ENABLE="1"),
        "deciding, in each SGLang process": {
            release: median_ms("-c", _TIME_THE_DECISION, self_timed=True, PYTHONPATH=site)
            for release, site in sites.items()
        },
        "sglfix doctor": {
            release: median_ms("-m", "sglfix", "doctor", "--site", site)
            for release, site in sites.items()
        },
    }
