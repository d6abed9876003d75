"""How long `sglfix doctor` takes on a real install, in milliseconds. Needs no GPU."""

import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

from tools.environments import NEWEST, python_for
from tools.server import clean_environ

_RUNS = 11
_USUAL = [
    *("--model-path", "org/name", "--tp", "8", "--host", "127.0.0.1", "--port", "30000"),
    *("--trust-remote-code", "--mem-fraction-static", "0.8", "--attention-backend", "triton"),
    *("--enable-metrics", "--chunked-prefill-size", "8192", "--max-running-requests", "128"),
]


def measure(folder: Path) -> dict[str, Any]:
    def median_ms(release: str, words: list[str], **environ: str) -> int:
        command = [str(python_for(release)), "-m", "sglfix", "doctor", "--", *words]
        seconds = []
        for _ in range(_RUNS):
            began = time.perf_counter()
            result = subprocess.run(
                command, env=clean_environ(**environ), cwd=folder, capture_output=True
            )
            seconds.append(time.perf_counter() - began)
            if result.stderr:
                raise RuntimeError(result.stderr.decode())
        return round(statistics.median(seconds) * 1000)

    return {
        release: {
            "no arguments": median_ms(release, []),
            "10 flags": median_ms(release, _USUAL),
            "100 flags": median_ms(release, _USUAL * 10),
            "10 flags and an unknown variable": median_ms(release, _USUAL, SGLANG_UNKNOWN="1"),
        }
        for release in ("0.4.6.post4", "0.5.12", NEWEST)
    }
